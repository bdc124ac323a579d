"""Balances ragged sequences on the GPU, by stream-K: all tiles' steps lie end to end, and are cut into equal shares.

Every block works out its own share from the lengths, so there is no planning call, and a graph serves any lengths.
A share has at most two tiles that it does only a part of: its first and its last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index

# Work is counted in units, of which a place in the list that has no tile costs one.
STEP_UNITS = 4
TILE_UNITS = 4  # besides its steps
_CUT_UNITS_PER_ROW = 0.25  # for storing and merging its parts
_RUNS = 128  # of neighbouring tiles, each of which one thread adds up
_LEAST_SHARE = TILE_UNITS + 2 * STEP_UNITS


class Cursor(NamedTuple):
    """A place in the list, which has every tile for head 0, then every tile for head 1, and so on."""

    head: tw.Value
    tile: tw.Value
    done: tw.Value  # the tile's units that belong to earlier shares
    left: tw.Value  # the units that are left of this share

    def after(self, units: tw.Value, tiles: Index) -> "Cursor":
        """At the tile after this one, which has that many units."""
        wraps = self.tile + 1 == tiles
        return Cursor(
            self.head + wraps, tw.where(wraps, 0, self.tile + 1), 0 * self.done, self.left - units + self.done
        )


def units_for(steps: Index, exists: tw.Value | bool) -> tw.Value:
    return tw.where(exists, TILE_UNITS + STEP_UNITS * steps, 1)


def steps_before(units: Index) -> Index:
    return tw.maximum(units - TILE_UNITS, 0) // STEP_UNITS


@dataclass(frozen=True)
class WorkList:
    """No load starts before a block has found its share, so that takes one pass over the lengths, and one scan."""

    units_of: Callable[[Index], tw.Value]  # a tile's, for one head
    tiles: Index
    heads: Index
    ends: tw.SharedTile  # of each run of tiles, in units
    of_a_head: tw.Value

    @classmethod
    def of(cls, units_of: Callable[[Index], tw.Value], tiles: Index, heads: Index) -> "WorkList":
        run, ends = tw.cdiv(tiles, _RUNS), tw.shared(_RUNS, tw.int64)

        def of_a_run(first: tw.Value) -> tw.Value:
            total = 0 * first.astype(tw.int64)
            for tile in range(first, tw.minimum(first + run, tiles)):
                total += units_of(tile)
            return total

        tw.store(ends, tw.cumsum(tw.map(of_a_run, run * tw.indices(tw.zeros(_RUNS))[0]), 0))
        tw.sync()
        return cls(units_of, tiles, heads, ends, tw.broadcast(ends[_RUNS - 1]))

    def share(self, shares: Index, rows: int) -> tw.Value:
        """If the tiles seem equal, it is rounded up to whole ones where that costs less than to cut them."""
        units: tw.Value = tw.maximum(tw.cdiv(self.of_a_head * self.heads, shares), _LEAST_SHARE)
        of_a_tile, rest = divmod(self.of_a_head, self.tiles)
        if rest == 0:
            spare = -units % of_a_tile
            units += tw.where(spare <= int(rows * _CUT_UNITS_PER_ROW), spare, 0)
        return units

    def cursor(self, start: tw.Value, units: tw.Value) -> Cursor:
        """At the start of a share. Past the list's end, it has nothing left."""
        head, offset = divmod(start, self.of_a_head)
        number, done = 0 * self.tiles, offset
        for bit in reversed(range((_RUNS - 1).bit_length())):
            later = number + (1 << bit)
            passes = (before := self.ends[later - 1]) <= offset
            number, done = tw.where(passes, later, number), tw.where(passes, offset - before, done)
        tile = number * (run := tw.cdiv(self.tiles, _RUNS))
        for _ in range(run - 1):
            passes = done >= (own := self.units_of(tile))
            tile, done = tile + passes, done - own * passes
        both, left = tw.broadcast(done << 32 | tile), tw.minimum(units, self.of_a_head * self.heads - start)
        return Cursor(head.astype(tw.int32), both.astype(tw.int32), (both >> 32).astype(tw.int32), left)
