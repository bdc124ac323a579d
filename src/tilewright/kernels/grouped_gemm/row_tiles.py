"""Cuts groups of rows into tiles, on the GPU, since only it knows the groups' sizes."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index

_AT_ONCE = 256  # groups
_ZEROED = 8, 256


class Rows(NamedTuple):
    """Those from `first` up to `stop`, which all belong to one group."""

    group: tw.Value
    first: tw.Value
    stop: tw.Value


class RowTiles(NamedTuple):
    bounds: tw.Tensor  # [groups + 1]: where each starts. They never fall, and lie within the rows
    table: tw.Tensor  # [3, most tiles]: each one's `Rows`, with its group's end as the stop
    listed: tw.Tensor  # [1]: how many tiles there are

    def rows(self, number: Index) -> Rows:
        return Rows(self.table[0, number], self.table[1, number], self.table[2, number])

    def write(self, groups: Rows, before: Index, height: int) -> Any:
        """Lists the tiles of a vector of groups, after `before` others. Gives how many there then are."""
        counts: Any = tw.cdiv(groups.stop - groups.first, height)
        starts = before + tw.cumsum(counts, 0) - counts
        for number in range(counts.max()):
            place = tw.where(number < counts, starts + number, -1)
            for field, values in enumerate(groups._replace(first=groups.first + number * height)):
                self.table[field, place] = values
        return before + counts.sum()


@tw.kernel(warps=8)
def list_tiles(offsets: tw.Tensor, rows: tw.Value, tiles: RowTiles, *, height: int) -> None:
    """An offset outside the rows counts as their nearest end, and one below an earlier one as that one."""
    reached: Index = 0
    count, last = 0, offsets.shape[0] - 1
    for start in range(0, last + 1, _AT_ONCE):
        group = start + tw.indices(tw.zeros(_AT_ONCE))[0]
        given = [offsets[tw.minimum(group + side, last)] for side in (0, 1)]
        wrong = tw.where((given[0] < 0) | (given[0] > given[1]) | (given[1] > rows), group, last + 1).min()
        tw.check(wrong > last, "Group", wrong, "of `offsets` ends before it starts, or lies outside the", rows, "rows")
        first, stop = (tw.clamp(offset, 0, rows).astype(tw.int32) for offset in given)
        first = tw.maximum(tw.scan(tw.maximum, first, 0), reached)
        stop = tw.maximum(first, stop)
        tiles.bounds[group] = first
        count, reached = tiles.write(Rows(group, first, stop), count, height), stop.max()
    if tw.thread_index() == 0:
        tiles.listed[0] = count


@tw.kernel(warps=8)
def zero_other_rows(bounds: tw.Tensor, out: tw.Tensor) -> None:
    """Those before the first group, and after the last."""
    for others in (out[: bounds[0]], out[bounds[bounds.shape[0] - 1] :]):
        for place in tw.tasks(others.grid(*_ZEROED), band=1):
            tw.store(others.tile(_ZEROED, place), 0)


@tw.kernel(warps=8)
def order_by_size(bounds: tw.Tensor, order: tw.Tensor) -> None:
    """The largest first, within each run of groups."""
    for run in tw.tasks(tw.cdiv(order.shape[0], _AT_ONCE)):
        group = run * _AT_ONCE + tw.indices(tw.zeros(_AT_ONCE))[0]
        sizes = tw.where(group < order.shape[0], bounds[group + 1] - bounds[group], -1)
        tw.store(order.tile(_AT_ONCE, run), run * _AT_ONCE + tw.argsort(sizes, descending=True))
