"""The three products that end a step of the backward pass, and add to the gradients of the values, keys and queries.

Each warp has the scores' gradient for its own keys, and the queries' gradient sums over all of them, so it passes
through shared memory. If the warps sync for that, both warpgroups work on exponentials at the same time, and leave the
tensor cores idle. So where MMAs are asynchronous, the queries' gradient lags a step behind, and the warpgroups drift
apart until each multiplies while the other does not.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.scores import precision_for
from tilewright.kernels.common.powers_of_two import floor_power_of_two
from tilewright.kernels.common.types import Index

Place = tuple[Index, Index, Index]  # of a tile of queries, in their sums

_WIDEST_QUERY_GRADIENT = 128  # that fits in registers beside the other two


class BackwardTiling(NamedTuple):
    m: int  # queries
    n: int  # keys
    depth: int  # of queries and keys
    width: int  # of values
    key_split: tuple[int, int]  # how the warps divide the tiles that have a row for each key
    query_split: tuple[int, int]  # and the queries' gradient
    stages: int = 2
    exchanges: int = 2  # tiles for the scores' gradient; one will do where each take syncs the block
    overlaps: bool = False  # the exponentials with the second product, which takes a few more registers
    lags: bool = False  # the queries' gradient, by a step
    parts: int = 1  # of a step's queries: the weights' gradient is in registers for one at a time


def _columns(size: int, widest: int) -> list[tuple[int, int]]:
    """Where each part starts, and its width."""
    return [(start, min(widest, size - start)) for start in range(0, size, widest)]


class InColumns(NamedTuple):
    """An accumulator whose width need not be a power of two: wgmma can share only such a one among warpgroups."""

    parts: tuple[tuple[int, tw.Accumulator], ...]  # each with its first column

    @classmethod
    def of(cls, rows: int, size: int, warps: tuple[int, int]) -> "InColumns":
        columns = _columns(size, size if warps[1] == 1 else floor_power_of_two(size))
        return cls(tuple((start, tw.accumulator((rows, side), warps=warps)) for start, side in columns))

    def add(self, a: tw.Value | tw.SharedTile, b: tw.SharedTile) -> None:
        for start, total in self.parts:
            tw.mma(total, a, b[:, start : start + total.shape[1]], precision=precision_for(b.dtype))

    def times(self, factor: tw.Value | int) -> list[tuple[int, tw.Value]]:
        """Each part with its index among tiles of its own width."""
        return [(start // total.shape[1], total * factor) for start, total in self.parts]


class Exchanges(NamedTuple):
    """A ring of shared tiles for the scores' gradient. Its turns count on from one task to the next."""

    tiles: tw.SharedTiles
    written: Any  # with a lag: a barrier, with a phase for each turn
    read: Any  # and one for each tile, if there are two. Of three, a warp that writes one has read the next

    @classmethod
    def of(cls, tiling: BackwardTiling, dtype: tw.DType) -> "Exchanges":
        written = tw.barrier(tw.warp_count()) if tiling.lags else None
        read = tw.barrier(tw.warp_count(), count=2) if tiling.lags and tiling.exchanges == 2 else None
        return cls(tw.shared((tiling.n, tiling.m), dtype, count=tiling.exchanges), written, read)

    def await_turn_before(self, turn: "Turn") -> None:
        self.written.wait(turn.lap * len(self.tiles) + turn.slot - 1)


class Turn(NamedTuple):
    slot: Index = 0
    lap: Index = 0  # only its parity

    def moved(self, by: int, count: int) -> "Turn":
        """One on, or one back."""
        wraps = self.slot == (count - 1 if by > 0 else 0)
        return Turn(self.slot + tw.where(wraps, by - by * count, by), self.lap ^ wraps)


class Step(NamedTuple):
    query: tw.SharedTile
    d_output: tw.SharedTile
    weights: tw.Value
    d_scores: tw.Value


@dataclass(frozen=True)
class GradientSums:
    """For one tile of keys."""

    tiling: BackwardTiling
    exchanges: Exchanges
    key: tw.SharedTile
    q_sums: tw.Tensor
    d_key: InColumns
    d_value: InColumns

    def add(self, step: Step, turn: Turn, place: Place) -> None:
        exchange = self.exchanges.tiles[turn.slot]
        self.d_value.add(step.weights.T, step.d_output)
        tw.store(exchange, step.d_scores.T)
        tw.sync()
        for_keys = step.d_scores.T if self.tiling.key_split[1] == 1 else exchange
        self._add_for_queries(exchange, place, meanwhile=lambda: self.d_key.add(for_keys, step.query))

    def add_lagging(self, step: Step, turn: Turn, owed: Place, is_owed: tw.Value | bool) -> None:
        """The queries that get their gradient are those of the step before, if there was one."""
        exchanges = self.exchanges
        exchanges.await_turn_before(turn)
        if exchanges.read:
            exchanges.read[turn.slot].wait(turn.lap - 1)
        tw.store(exchanges.tiles[turn.slot], step.d_scores.T)
        exchanges.written.arrive()

        def add_own() -> None:
            self.d_value.add(step.weights.T, step.d_output)
            self.d_key.add(step.d_scores.T, step.query)

        if is_owed:
            self._add_owed(turn, owed, meanwhile=add_own)
            tw.mma_wait()
        else:
            add_own()
            tw.mma_wait()

    def catch_up(self, turn: Turn, owed: Place) -> None:
        """With the turn before this one."""
        self.exchanges.await_turn_before(turn)
        self._add_owed(turn, owed, lambda: None)

    def _add_owed(self, turn: Turn, owed: Place, meanwhile: Callable[[], None]) -> None:
        (tiles, _, read), slot = self.exchanges, turn.moved(-1, self.tiling.exchanges).slot
        self._add_for_queries(tiles[slot], owed, meanwhile, once_read=read[slot].arrive if read else lambda: None)

    def _add_for_queries(
        self,
        exchange: tw.SharedTile,
        place: Place,
        meanwhile: Callable[[], None],
        once_read: Callable[[], None] = lambda: None,
    ) -> None:
        """What is started `meanwhile` runs under the first store. A narrow part comes first, to leave it registers."""
        parts = _columns(self.tiling.depth, _WIDEST_QUERY_GRADIENT)[::-1]
        for number, (column, side) in enumerate(parts):
            columns = self.key[:, column : column + side]
            d_query = tw.dot(exchange.T, columns, warps=self.tiling.query_split, precision=precision_for(columns.dtype))
            if number == 0:
                meanwhile()
            if column == 0:
                once_read()
            tw.store(self.q_sums.tile(d_query.shape, (*place, column // side)), d_query, reduce="add", once=True)
            if column:
                tw.mma_wait()
