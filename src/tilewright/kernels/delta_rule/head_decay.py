"""A decay for each head: what it leaves of the state between any two places in a chunk.

A short kernel sums the logarithms, so that the scan need not. The sums are kept as a whole part, which is exact, and a
small fraction: a decay between two tokens comes from a difference of sums, and a reset then costs it no precision.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.common.types import LOG2_E, Index
from tilewright.kernels.delta_rule.chunks import Chunk, Tiling
from tilewright.kernels.delta_rule.inverse import Inverse
from tilewright.kernels.delta_rule.sequences import Place, owner_of

GATE_ROWS = 5
_RESET = -65536  # an exponent that leaves nothing; float32 holds the sum of 256 of them exactly


@tw.kernel(blocks_per_sm=4)
def sum_gates(
    log_decay: tw.Tensor, beta: tw.Tensor, offsets: tw.Tensor | None, gates: tw.Tensor, *, n: int, heads: int = 16
) -> None:
    """`gates` is `[batch, heads, slots, GATE_ROWS, n]`."""
    shape = heads, n
    for row, slot, i in tw.tasks((gates.shape[0], gates.shape[2], tw.cdiv(gates.shape[1], heads)), band=1):
        sequence, like = owner_of(offsets, row, slot, log_decay.shape[2], n), tw.zeros(shape)
        logs, betas = (
            tw.load(sequence.of(x, slice(None)).tile(shape, (i, slot - sequence.first_slot)), like=like)
            for x in (log_decay, beta)
        )
        exponents = tw.clamp(logs.astype(tw.float32) * LOG2_E, _RESET, -_RESET)
        whole = tw.rint(exponents)
        fraction = exponents - whole
        wholes, fractions = tw.cumsum(whole, 1), tw.cumsum(fraction, 1)
        rest = (whole.sum(1, keepdims=True) - wholes) + (fraction.sum(1, keepdims=True) - fractions)
        rows = betas.astype(tw.float32), wholes, fractions, tw.exp2(wholes + fractions), tw.exp2(rest)
        for number, each in enumerate(rows):
            tw.store(gates[row, :, slot, number].tile(shape, (i, 0)), each)


@dataclass(frozen=True)
class Gates:
    """One chunk's, in shared memory. Each method gives factors that broadcast against its argument."""

    rows: tw.SharedTile

    def beta(self, tile: tw.Value) -> tw.Value:
        return down(self.rows[0], tile)

    def beta_of_columns(self, pairs: tw.Value) -> tw.Value:
        row: tw.Value = tw.load(self.rows[0], like=pairs)
        return row

    def from_start(self, tile: tw.Value) -> tw.Value:
        return down(self.rows[3], tile)

    def to_end(self, tile: tw.Value) -> tw.Value:
        return down(self.rows[4], tile)

    def across(self, state: tw.Value) -> tw.Value:
        """From the chunk's start to its end."""
        last: tw.Value = self.rows[3, -1]
        return last

    def between(self, pairs: tw.Value) -> tw.Value:
        """From each column's token to each row's. Above the diagonal it may be infinite."""
        wholes, fractions = (down(self.rows[i], pairs) - tw.load(self.rows[i], like=pairs) for i in (1, 2))
        return tw.exp2(wholes + fractions, fast=True)


class Gated(NamedTuple):
    q: tw.Tensor | None
    k: tw.Tensor
    gates: tw.Tensor
    group: tw.Value  # the heads that share a head of queries and keys

    def tiles(self, place: Place, shape: tuple[int, int], part: Index) -> list[tw.GlobalTile]:
        keys = [place.of_keys(self.group).tokens(x, shape, part) for x in (self.k, self.q) if x]
        return [place.scratch(self.gates, (GATE_ROWS, shape[0]), 0), *keys]


class HeadChunks:
    """For the scan, which works out each chunk's pairs as it comes to them, so that they never go to memory."""

    def __init__(self, keys: Gated, tiling: Tiling, reverse: bool) -> None:
        n, dtype = tiling.chunk, keys.k.dtype
        self._keys, self._tiling, self._reverse = keys, tiling, reverse
        self._weights, self._inverse = tw.shared((n, n), dtype) if keys.q else None, Inverse(n, dtype)

    def tiles(self, place: Place) -> list[tw.GlobalTile]:
        return self._keys.tiles(place, self._tiling[:2], 0)

    def prepared(self, tiles: list[tw.SharedTile]) -> Chunk:
        gates, key, query, split = (
            Gates(tiles[0]),
            tiles[1],
            tiles[2] if self._weights else None,
            self._tiling.pair_split,
        )
        overlaps = tw.dot(key, key.T, warps=split)
        if query:
            scores = tw.dot(query, key.T, warps=split)
        faded = gates.between(overlaps)
        written = faded * gates.beta_of_columns(overlaps)
        self._inverse.set_coupling(
            tw.tril(overlaps * -(faded * gates.beta(overlaps) if self._reverse else written), -1)
        )
        if query:
            weights = tw.tril(scores * (faded if self._reverse else written)).astype(key.dtype)
        tw.sync()
        if self._weights:  # only now have all warps done with the last chunk's
            tw.store(self._weights, weights)
        self._inverse.find()
        return Chunk(self._tiling, gates, key, key, self._inverse.result, query, self._weights, tw.sync)
