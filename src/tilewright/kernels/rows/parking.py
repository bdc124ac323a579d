"""Rows that wait in shared memory while their statistics are found.

An unaligned row lies there with the same misalignment, so all but its ends arrive in whole cache lines. Threads read it
element by element, each at the same columns of every row, so a row's bits do not depend on its address.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.layouts import ThreadLayout

_LINE_BYTES = 128  # 16 would do, but each warp's copies would then straddle cache lines


class AlignedRoom(NamedTuple):
    parts: tw.SharedTiles

    def load(self, part: Index, layout: ThreadLayout) -> tw.Value:
        return tw.load(self.parts[part], like=layout)


def park_aligned(tensors: Sequence[Sequence[tw.GlobalTile]]) -> list[AlignedRoom]:
    """For each tensor, a block's parts."""
    rooms = [tw.shared(tiles[0].shape, tiles[0].dtype, count=len(tiles), swizzle=0) for tiles in tensors]
    for room, tiles in zip(rooms, tensors, strict=True):
        for i, tile in enumerate(tiles):
            tw.copy_async(room[i], tile)
    tw.copy_wait()
    return [AlignedRoom(room) for room in rooms]


class UnalignedRoom(NamedTuple):
    rows: list[tw.SharedTile]

    def load(self, part: Index, layout: ThreadLayout) -> tw.Value:
        return tw.concatenate([tw.load(row.tile(layout.shape[1], part), like=layout)[None] for row in self.rows])


class _Arriving(NamedTuple):
    row: tw.SharedTile
    ends: tw.Value  # the columns that are not in whole lines, and some that are out of range


def _start_copy(source: tw.Tensor, length: int) -> _Arriving:
    line = _LINE_BYTES // source.dtype.size
    memory, (start, middle) = tw.shared(line + length, source.dtype), source.aligned_part(_LINE_BYTES)
    tw.copy_async(memory[line:], middle.tile(length, 0))
    (i,) = tw.indices(tw.zeros(2 * line))
    return _Arriving(memory.tile(length, at=line - start), tw.where(i < start, i, i + middle.shape[0]))


def park_unaligned(tensors: Sequence[Sequence[tw.Tensor]], length: int) -> list[UnalignedRoom]:
    """For each tensor, a block's columns of each row. Zeros follow them, up to `length`."""
    rooms = [[_start_copy(source, length) for source in sources] for sources in tensors]
    arriving = list(chain(*rooms))
    found = [source[ends] for source, (_, ends) in zip(chain(*tensors), arriving, strict=True)]
    tw.copy_wait()  # before the ends are written, since the copies put zeros after the whole lines
    for (row, ends), values in zip(arriving, found, strict=True):
        row[ends] = values
    tw.sync()
    return [UnalignedRoom([each.row for each in room]) for room in rooms]
