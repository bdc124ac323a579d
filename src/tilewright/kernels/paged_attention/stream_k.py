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
    units_of: Callable[[tw.Value], tw.Value]  # a tile's, for one head
    tiles: Index
    heads: Index

    def _units(self, first: Index) -> tw.Value:
        """Of a tile for each thread."""
        numbers = first + tw.indices(tw.zeros(32 * tw.warp_count()))[0]
        return tw.map(lambda tile: self.units_of(tile) if tile < self.tiles else 0, numbers).astype(tw.int64)

    def units_of_a_head(self) -> tw.Value:
        total = tw.zeros(32 * tw.warp_count(), tw.int64)
        for first in range(0, self.tiles, total.shape[0]):
            total += self._units(first)
        return tw.broadcast(total.sum())

    def share(self, of_a_head: tw.Value, shares: Index, rows: int) -> tw.Value:
        """If the tiles seem equal, it is rounded up to whole ones where that costs less than to cut them."""
        units: tw.Value = tw.maximum(tw.cdiv(of_a_head * self.heads, shares), _LEAST_SHARE)
        of_a_tile, rest = divmod(of_a_head, self.tiles)
        spare = -units % of_a_tile
        return units + tw.where((rest == 0) & (spare <= int(rows * _CUT_UNITS_PER_ROW)), spare, 0)

    def cursor(self, of_a_head: tw.Value, start: tw.Value, units: tw.Value) -> Cursor:
        """At the start of a share. Past the list's end, it has nothing left."""
        head, offset = divmod(start, of_a_head)
        threads, passed = 32 * tw.warp_count(), 0 * offset
        found = tw.zeros(threads, tw.int64)
        for first in range(0, self.tiles, threads):
            each = self._units(first)
            done = offset - (passed + tw.cumsum(each, 0) - each)
            found += tw.where((done >= 0) & (done < each), done << 32 | first + tw.indices(each)[0], 0)
            if first + threads < self.tiles:
                passed += each.sum()
        both, left = tw.broadcast(found.sum()), tw.minimum(units, of_a_head * self.heads - start)
        return Cursor(head.astype(tw.int32), both.astype(tw.int32), (both >> 32).astype(tw.int32), left)
