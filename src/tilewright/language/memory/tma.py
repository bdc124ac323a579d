"""Tile copies by TMA: which tiles it can take, and how they are cut into boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.machine import Unit
from tilewright.isa.resources import Parameter, TensorMap
from tilewright.isa.tma import (
    BOX_ALIGNMENT,
    MAX_BOX_SIDE,
    MAX_RANK,
    REDUCED_TYPES,
    TensorLoad,
    TensorPrefetch,
    TensorStore,
)
from tilewright.language.core.branches import when
from tilewright.language.core.elementwise import cdiv, maximum, where
from tilewright.language.core.trace import current
from tilewright.language.core.values import Index, Value, as_index, int32
from tilewright.language.memory.atomics import Reduction, check_reduction
from tilewright.language.memory.copies import check_copy, pending_groups
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.tensors import GlobalTile, store_guard
from tilewright.language.sync.barriers import Barrier
from tilewright.language.sync.scopes import one_thread, sync_threads
from tilewright.layouts.memory import CHUNK, MemoryLayout, innermost_axis
from tilewright.targets import Feature

_STRIP_ROWS, _FEW_ZERO_ROWS = 16, 32
_LONG_STEP_BYTES = 28 * 1024


def why_not_tma(tile: GlobalTile, memory: MemoryLayout) -> str | None:
    """What stops TMA from moving this tile to or from shared memory laid out so."""
    if tile._source.lookup:
        return "TMA cannot look rows up"
    if tile._source.is_on_all_ranks:
        return "TMA reaches one rank's copy at a time"
    if not tile._in_chunks:
        return (
            "TMA needs a contiguous axis, with the tensor's address, its other strides, and the tile's start "
            f"and width all multiples of {CHUNK} bytes"
        )
    if tile._source.type.rank > MAX_RANK:
        return f"TMA takes at most {MAX_RANK} axes"
    if tile._source.whole:
        return "TMA stops only at a tensor's edges, and not at a slice's"
    if len(memory.shape) == 1 and memory.swizzle:
        return "the shared vector is a view of a swizzled matrix"
    if innermost_axis(memory) != tile._contiguous_axis:
        return "the two tiles are contiguous along different axes (see order= in tw.shared)"
    return (
        None
        if _box(tile, memory)
        else f"it cannot be cut into boxes of whole panels, {MAX_BOX_SIDE} elements a side at most"
    )


def _box(tile: GlobalTile, memory: MemoryLayout) -> tuple[int, ...] | None:
    """The largest box that tiles the tile and lies in one piece in shared memory."""
    axis, cut = tile._contiguous_axis, 0 if len(tile.shape) == 1 else 1 - tile._contiguous_axis
    box = list(tile.shape)
    if cut != axis:
        box[axis] = memory.axes[axis][0][0]
        if tile.shape[axis] % box[axis] or box[axis] > MAX_BOX_SIDE:
            return None
    for side in range(min(tile.shape[cut], MAX_BOX_SIDE), 0, -1):
        box[cut] = side
        if tile.shape[cut] % side == 0 and (side == memory.shape[cut] or _starts_aligned(box, memory)):
            return tuple(box)
    return None


def _checked_box(tile: GlobalTile, memory: MemoryLayout) -> tuple[int, ...]:
    current().target.require(Feature.TMA, "TMA")
    if reason := why_not_tma(tile, memory):
        raise InvalidValueError(f"TMA cannot move {tile}: {reason}.", "tw.copy and tw.stream take any tile.")
    return _box(tile, memory) or ()


def starts_a_box(shared: SharedTile) -> bool:
    memory, size = shared._memory, shared.dtype.size
    panel = memory.axes[innermost_axis(memory)][0][0] * size
    if len(shared.shape) == 1:
        is_plain = len(memory.axes[0]) == 1 or not shared._grain
        return is_plain and shared._starts_at(BOX_ALIGNMENT, 1)
    return shared._starts_at(panel, 8 if memory.swizzle else BOX_ALIGNMENT // gcd(panel, BOX_ALIGNMENT))


def _starts_aligned(box: Sequence[int], memory: MemoryLayout) -> bool:
    return prod(box) * memory.element_size % max(memory.period, BOX_ALIGNMENT) == 0


class Strips(NamedTuple):
    """A tile that is cut along an axis, so that the strips past the tensor's end need not be loaded."""

    axis: int
    side: int
    loaded: Value  # all of them, where cutting does not pay
    total: int


@dataclass(frozen=True)
class Boxes:
    """A copy between two tiles, as TMA does it."""

    shared: SharedTile
    tile: GlobalTile
    box: tuple[int, ...]

    @classmethod
    def of(cls, shared: SharedTile, tile: GlobalTile) -> Boxes:
        box = _checked_box(tile, shared._memory)
        if not starts_a_box(shared):
            raise InvalidValueError(
                f"TMA cannot move {shared}, which is a slice that does not start where a box can.",
                "That is at a multiple of 8 rows, and of the swizzle's width. tw.copy takes any tile.",
            )
        return cls(shared, tile, box)

    def share(self, parts: int, part: Index) -> Boxes | None:
        """One of `parts` equal shares of the copy; None if it does not divide."""
        axis = self.tile._contiguous_axis
        for cut in dict.fromkeys((axis, len(self.box) - 1 - axis)):
            side, rest = divmod(self.tile.shape[cut], parts)
            box = tuple(min(n, side) if a == cut else n for a, n in enumerate(self.box))
            keeps_panels = cut != axis or len(box) == 1 or box == self.box
            if not rest and side % box[cut] == 0 and keeps_panels and _starts_aligned(box, self.shared._memory):
                return self.strip(cut, side, part)
        return None

    def strip(self, axis: int, side: int, number: Index) -> Boxes:
        """That part of the copy, when it is cut along `axis` into strips of `side`."""
        shape = tuple(side if a == axis else n for a, n in enumerate(self.tile.shape))
        index = [number if a == axis else 0 for a in range(len(shape))]
        origin = self.tile._position([i * n for i, n in zip(index, shape, strict=True)])
        tile = replace(self.tile, _origin=tuple(origin), shape=shape)
        return Boxes(self.shared.tile(shape, index), tile, tuple(map(min, self.box, shape)))

    def strips(self, step_bytes: int) -> Strips | None:
        """For a tile that may be left unfilled. Hopper's TMA takes about twice as long over zeros as over data.

        Each strip takes the producer some 20 ns, for which a step that loads few bytes has little time.
        """
        tile = self.tile
        if tile._unfilled not in tile._axes or len(tile.shape) != 2 or not current().target.has(Feature.WGMMA):
            return None
        axis = tile._axes.index(tile._unfilled)
        side = self.box[axis] if axis == tile._contiguous_axis else _STRIP_ROWS
        total, rest = divmod(tile.shape[axis], side)
        box = tuple(min(n, side) if a == axis else n for a, n in enumerate(self.box))
        most = total - 1 if step_bytes >= _LONG_STEP_BYTES else min(total - cdiv(_FEW_ZERO_ROWS + 1, side), total // 2)
        if rest or total == 1 or most < 0 or not _starts_aligned(box, self.shared._memory):
            return None
        left = tile._source.sizes[tile._unfilled] - tile._origin[tile._unfilled]
        return Strips(axis, side, where(left > most * side, total, cdiv(maximum(left, 0), side)), total)

    def _each(self, instruction: TensorLoad | TensorStore, *operands: Index) -> None:
        instruction = replace(instruction, evict=self.tile._evict)
        for start, corner in _corners(self.tile, instruction.tensor_map):
            inputs = map(int32, (self.shared._unswizzled_address(start), *operands, *corner))
            current().run(instruction, *inputs, buffers=(self.shared._buffer,), tensor=self.tile._source.argument)

    def _map(self, reduction: str | None = None) -> Parameter:
        return _map_of(self.tile, self.box, self.shared._memory.swizzle, reduction)

    def load(self, barrier: Barrier, blocks: Index | None = None) -> None:
        """Run by one thread. `blocks` is a mask of the ranks that receive it."""
        own_block_only = blocks is None and not current().target.has(Feature.MULTICAST)
        self._each(
            TensorLoad(self._map(), blocks is not None, own_block_only),
            barrier._address,
            0 if blocks is None else blocks,
        )

    def load_for_pair(self, barrier: Barrier) -> None:
        """Run by one thread. The bytes count at that barrier of the even block."""
        self._each(TensorLoad(self._map(), in_pair=True), barrier._in_block(0)._address, 0)

    def store(self, reduction: str | None = None) -> None:
        """Run by one thread."""
        self._each(TensorStore(self._map(reduction)))


def tensor_maps() -> dict[tuple[int, TensorMap, int], Parameter]:
    return current().once(tensor_maps, dict)


def _map_of(tile: GlobalTile, box: tuple[int, ...], swizzle: int, reduction: str | None = None) -> Parameter:
    source, sides = tile._source, dict(zip(tile._axes, box, strict=True))
    axes = sorted(range(source.type.rank), key=lambda a: (a != source.type.unit_axis, a not in sides, -a))
    layout = TensorMap(tuple(axes), tuple(sides.get(axis, 1) for axis in axes), swizzle, reduction)
    maps, ranks = tensor_maps(), 0 if source.on_rank is None else source.type.ranks
    new = Parameter(f"{source.c_name}_map{len(maps)}", source.argument, "map", source.type.dtype, 0, layout, ranks)
    return maps.setdefault((source.argument, layout, ranks), new)


def _corners(tile: GlobalTile, layout: TensorMap) -> Iterator[tuple[tuple[int, ...], list[Index]]]:
    """Where each box starts: in the tile, and in the tensor as the map sees it."""
    box = [layout.box[layout.axes.index(axis)] for axis in tile._axes]
    rank = [] if tile._source.on_rank is None else [tile._source.on_rank]
    for start in product(*(range(0, n, side) for n, side in zip(tile.shape, box, strict=True))):
        position = tile._position(start)
        yield start, [position[axis] for axis in layout.axes] + rank


def tma_prefetch(tile: GlobalTile) -> None:
    """Starts to bring a tile into L2. One thread issues it, and it changes nothing but speed."""
    if not isinstance(tile, GlobalTile):
        raise InvalidTypeError(f"tma_prefetch takes a tile of a tensor, not {tile!r}.")
    memory = MemoryLayout.for_tile(tile.shape, tile.dtype.size, along=tile._contiguous_axis)
    prefetch = TensorPrefetch(_map_of(tile, _checked_box(tile, memory), memory.swizzle), evict=tile._evict)
    with one_thread():
        for _, corner in _corners(tile, prefetch.tensor_map):
            current().run(prefetch, *map(int32, corner))


def tma_load(destination: SharedTile, source: GlobalTile, barrier: Barrier, *, blocks: Index | None = None) -> None:
    """Starts a copy that credits its bytes to `barrier`, which must `expect` them. One thread issues it.

    `blocks` is a bit mask of ranks in the cluster: each gets the tile, and the credit, at the same place.
    """
    check_copy(destination, source, "tma_load")
    if not isinstance(barrier, Barrier):
        raise InvalidTypeError(f"tma_load signals one tw.barrier, not {barrier!r}.")
    boxes = Boxes.of(destination, source)
    with one_thread():
        boxes.load(barrier, None if blocks is None else as_index(blocks, "blocks"))


def tma_store(destination: GlobalTile, source: SharedTile, *, reduce: Reduction | None = None) -> None:
    """Starts a copy to global memory. Sync first if other warps wrote the tile, and `tma_store_wait` after.

    With `reduce`, each element is combined with the tensor's, atomically.
    """
    check_copy(source, destination, "tma_store")
    check_reduction(reduce, source.dtype)
    if reduce and source.dtype not in REDUCED_TYPES[reduce]:
        raise InvalidTypeError(f"TMA has no {reduce} for {source.dtype}.", "tw.store has, with the same reduce=.")
    boxes = Boxes.of(source, destination)
    if not destination._source.type.ends_aligned:
        raise InvalidValueError(
            f"TMA stores whole {CHUNK}-byte chunks, so it would write past the ends of {destination._source}'s rows.",
            "tw.copy and tw.store take any tile.",
        )
    with one_thread():
        with when(store_guard()):
            boxes.store(reduce)
        current().run(Commit(Unit.TMA_STORE))


def tma_store_wait(pending: int = 0, *, reads_only: bool = False) -> None:
    """Waits, with a sync, until all but the newest `pending` of the scope's `tma_store` calls are done.

    With `reads_only`, just until their shared tiles may be written again.
    """
    current().run(WaitGroups(Unit.TMA_STORE, pending_groups(pending), reads_only=bool(reads_only)))
    sync_threads()
