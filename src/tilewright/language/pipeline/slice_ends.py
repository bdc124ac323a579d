"""Tiles that cross a slice's end, where TMA cannot stop. One warp of the producer brings them, and waits for them."""

from collections.abc import Callable
from itertools import product

from tilewright import dtypes
from tilewright.ir.nodes import Producer
from tilewright.isa.barriers import ProxyFence
from tilewright.isa.machine import Space
from tilewright.isa.memory import Store
from tilewright.isa.warp import SyncWarp
from tilewright.language.core.branches import counting_to, when
from tilewright.language.core.elementwise import cdiv, maximum, minimum
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Index, Value, as_value, constants, repeated
from tilewright.language.memory.copies import copy_in_slabs
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.tensors import GlobalTile
from tilewright.language.memory.tma import Boxes
from tilewright.language.pipeline.producers import in_producer
from tilewright.language.sync.barriers import Barriers
from tilewright.language.sync.scopes import group_index, lane_index, one_thread
from tilewright.layouts.memory import CHUNK
from tilewright.layouts.thread import WARP

Crossing = tuple[SharedTile, GlobalTile, Value]  # with whether it does cross


class SliceEnds:
    """Those of one ring."""

    def __init__(self, producer: Producer, may_read_past: Callable[[], bool]) -> None:
        self._producer, self._groups, self._may_read_past = producer, producer.serves.groups, may_read_past
        self._landed: tuple[Barriers, Cell] | None = None  # with the parity of its next phase

    def bring(self, tiles: list[Crossing]) -> None:
        """To load whole rows and zero the extra ones is several times sooner than to copy the others."""
        whole = [each for each in tiles if self._may_read_past() and _is_cut_between_rows(each[1])]
        for shared, tile, crosses in tiles:
            if all(tile is not other for _, other, _ in whole):
                with when(crosses):
                    copy_in_slabs(shared, tile)
        if whole:
            size = as_value(sum(shared._size_bytes * crosses for shared, _, crosses in whole))
            with when(size > 0):
                self._load_and_zero(whole, size)

    def _load_and_zero(self, tiles: list[Crossing], size: Value) -> None:
        trace = current()
        if not self._landed:
            with trace.moved(body=trace.start.body, region=0):
                self._landed = Barriers(self._groups, lambda: 1, "a slice's last rows"), Cell(dtypes.int32, "parity")
                with in_producer(self._producer):
                    self._landed[1].set(0)
        barriers, parity = self._landed
        landed = barriers._unchecked(group_index() if self._groups > 1 else 0)
        copies = [(Boxes.of(shared, tile._unsliced()), tile, crosses) for shared, tile, crosses in tiles]
        with one_thread():
            landed._expect_bytes(size)
            for boxes, _, crosses in copies:
                with when(crosses):
                    boxes.load(landed)
        landed._await_parity(parity.get())
        parity.set(parity.get() ^ 1)
        for boxes, tile, _ in copies:
            _zero_rows_outside(boxes, tile)
        trace.run(ProxyFence())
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
