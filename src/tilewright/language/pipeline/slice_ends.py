"""Tiles that cross a slice's end, where TMA cannot stop, so their extra rows are zeroed once they have landed.

A second warp of the producer waits for that, if there is one. The first then goes on to the next loads.
"""

from collections.abc import Callable
from itertools import product

from tilewright import dtypes
from tilewright.caches import cached_property
from tilewright.isa.barriers import ProxyFence
from tilewright.isa.machine import Space
from tilewright.isa.memory import Store
from tilewright.isa.warp import SyncWarp
from tilewright.language.core.branches import counting_to, when
from tilewright.language.core.elementwise import cdiv, maximum, minimum
from tilewright.language.core.trace import current
from tilewright.language.core.values import Index, Value, as_value, constants, repeated
from tilewright.language.memory.copies import copy_in_slabs
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.tensors import GlobalTile
from tilewright.language.memory.tma import Boxes
from tilewright.language.sync.barriers import Barriers
from tilewright.language.sync.scopes import lane_index
from tilewright.layouts.memory import CHUNK
from tilewright.layouts.thread import WARP

Crossing = tuple[SharedTile, GlobalTile, Value]  # with whether it does cross


class SliceEnds:
    """Those of one ring, which has that many stages in all. A stage's `place` is among those."""

    def __init__(self, stages: int, may_read_past: Callable[[], bool]) -> None:
        self._stages, self._may_read_past = stages, may_read_past

    @cached_property
    def _landed(self) -> Barriers:
        """Each ends a phase in every lap of the ring, whether or not a tile crosses."""
        return Barriers(self._stages, lambda: 1, "a slice's last rows")

    def _is_loaded_whole(self, tile: GlobalTile) -> bool:
        """To load whole rows and zero the extra ones is several times sooner than to copy the others."""
        return self._may_read_past() and _is_cut_between_rows(tile)

    def start(self, tiles: list[Crossing], place: Index) -> None:
        """Run by one thread."""
        if whole := [each for each in tiles if self._is_loaded_whole(each[1])]:
            landed = self._landed._unchecked(place)
            landed._expect_bytes(sum(shared._size_bytes * crosses for shared, _, crosses in whole))
            for shared, tile, crosses in whole:
                with when(crosses):
                    Boxes.of(shared, tile._unsliced()).load(landed)

    def finish(self, tiles: list[Crossing], place: Index, parity: Value) -> None:
        """Run by one warp, which may then signal the stage."""
        trace = current()
        if any(self._is_loaded_whole(tile) for _, tile, _ in tiles):
            self._landed._unchecked(place)._await_parity(parity)
        for shared, tile, crosses in tiles:
            with when(crosses):
                if self._is_loaded_whole(tile):
                    _zero_rows_outside(Boxes.of(shared, tile._unsliced()), tile)
                    trace.run(ProxyFence())
                else:
                    copy_in_slabs(shared, tile)
        trace.run(SyncWarp())


def _is_cut_between_rows(tile: GlobalTile) -> bool:
    return len(tile.shape) == 2 and tile._axes[tile._contiguous_axis] not in dict(tile._source.starts)


def _zero_rows_outside(boxes: Boxes, tile: GlobalTile) -> None:
    """A box's rows follow each other in memory, and the swizzle moves nothing from one row to another."""
    shared, along = boxes.shared, tile._contiguous_axis
    rows, axis, row_bytes = boxes.box[1 - along], tile._axes[1 - along], boxes.box[along] * tile.dtype.size
    for top in range(0, tile.shape[1 - along], rows):
        corners = product([top], range(0, tile.shape[along], boxes.box[along]))
        starts = [shared._unswizzled_address(corner if along else corner[::-1]) for corner in corners]
        ahead = as_value(tile._origin[axis] + top)
        first, stop = (minimum(maximum(edge - ahead, 0), rows) * row_bytes for edge in (0, tile._source.sizes[axis]))
        # The bytes from `stop` on, and then round to `first`.
        count = rows * row_bytes - (stop - first)
        with counting_to(cdiv(count, WARP * CHUNK)) as turn:
            number = (turn * WARP + lane_index()) * CHUNK
            offset = stop + number - (stop + number >= rows * row_bytes) * (rows * row_bytes)
            for start in starts:
                _store_zeros(shared, start + offset, number < count)


def _store_zeros(shared: SharedTile, address: Index, guard: Value) -> None:
    words = CHUNK // 4
    inputs = repeated(address, 1), constants([0] * words, dtypes.uint32)._operand, repeated(guard, 1)
    current().run(Store(Space.SHARED, dtypes.uint32, words), *inputs, buffers=(shared._buffer,))
