"""Moving tiles between registers and global memory, with every element checked against the tensor's edges."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import Literal, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.ir.values import Operand
from tilewright.isa.atomics import Atomic
from tilewright.isa.machine import MemoryScope, Ordering, Space
from tilewright.isa.memory import Access, Load, Prefetch, Store
from tilewright.language.core.branches import either
from tilewright.language.core.conversions import bitcast
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Index, Value, as_value, constants, opaque, repeated
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.sources import Lookup, Source
from tilewright.language.memory.tensors import GlobalTile, Tensor, store_guard
from tilewright.language.memory.vectors import Vectors, runs_layout, widest_vectors
from tilewright.language.sync.scopes import is_first_copy, position_of, thread_index, warp_count
from tilewright.layouts.thread import ThreadLayout, thread_factors

_SECTOR_BYTES = 32
_MOST_KEPT_OFFSETS = 8


class Places(NamedTuple):
    """For each access of a thread."""

    addresses: Value
    inside: Value  # whether it starts inside the tensor
    room: Value  # the elements from its start to the tensor's edge, along the contiguous axis


def _looked_up(indices: Tensor | SharedTile, positions: Value, in_range: Value) -> Value:
    dtype, count = indices.dtype, positions._operand.count
    if isinstance(indices, SharedTile):
        inputs, load = (indices._address_of([positions])._operand, in_range._operand), Load(Space.SHARED, dtype)
        found = current().compute(load, dtype, count, *inputs, repeat=count, buffers=(indices._buffer,))
        return Value(found)
    source = indices._source
    place = [positions if axis in indices._axes else start for axis, start in enumerate(indices._origin)]
    inputs = (source.address + source.offset(place))._operand, in_range._operand
    found = current().compute(Load(Space.GLOBAL, dtype), dtype, count, *inputs, repeat=count, tensor=source.argument)
    return Value(found)


def _rows_at(source: Source, lookup: Lookup, positions: Value, in_range: Value) -> tuple[Value, Value]:
    """Their offsets in elements, and whether those that are in range exist."""
    offsets: Index = 0
    exists = as_value(True)
    if inner := lookup.inner:
        positions, within = inner.split(positions)
        offsets, exists = within.astype(dtypes.int64) * source.strides[inner.axis], within < source.sizes[inner.axis]
    if lookup.indices is None:
        return positions.astype(dtypes.int64) * source.strides[lookup.axis] + offsets, exists
    # As an unsigned number, a negative index is past the end, and multiplies sooner.
    unsigned = dtypes.UNSIGNED[lookup.indices.dtype.size]
    found = _looked_up(lookup.indices, positions, in_range).view(unsigned)
    exists &= found < lookup.limit.astype(unsigned)
    return found.astype(dtypes.int64) * source.strides[lookup.axis] + offsets, exists


def global_places(tile: GlobalTile, vectors: Vectors) -> Places:
    source, starts = tile._source, vectors.starts
    within = position_of(thread_index(), thread_factors(vectors.layout), len(tile.shape))
    first = tile._position(within)
    thread_offset: list[Index] = [0] * len(first)
    for axis, step in zip(tile._axes, within, strict=True):
        thread_offset[axis] = step
    origin, lookup = list(tile._origin), source.lookup
    if lookup:
        thread_offset[lookup.axis] = origin[lookup.axis] = 0
    # Summed apart, the thread's part is worked out once for a whole loop, and the tile's once for all threads.
    addresses = source.address + source.offset(thread_offset) + source.offset(origin)
    inside, rooms = as_value(True), []
    for i, axis in enumerate(tile._axes):
        steps, which = np.unique(starts[:, i], return_inverse=True)
        position = constants(steps) + first[axis]
        # As unsigned numbers, positions before the start are past the end.
        in_range = position.view(dtypes.uint32) < source.sizes[axis].view(dtypes.uint32)
        inside &= in_range._pick(which)
        rooms.append((source.sizes[axis] - position)._pick(which))
        stride = source.strides[axis]
        if lookup and lookup.axis == axis:
            offsets, exists = _rows_at(source, lookup, position, in_range)
            inside &= exists._pick(which)
            addresses += (offsets * tile.dtype.size)._pick(which)
            continue
        if isinstance(stride, Value) and len(steps) > _MOST_KEPT_OFFSETS:
            stride = opaque(stride)
        addresses += (constants(steps * tile.dtype.size, dtypes.int64) * stride)._pick(which)
    return Places(addresses, inside, rooms[tile._contiguous_axis])


def _by_vectors_where_whole(tile: GlobalTile, vectors: Vectors, access: Callable[[Vectors], None]) -> None:
    """A vector must not straddle the tensor's edge, so a tile on a ragged edge goes element by element."""
    if vectors.length == 1 or tile._source.type.ends_aligned:
        return access(vectors)
    axis = tile._axes[tile._contiguous_axis]
    size = tile._source.sizes[axis]
    whole = (size % vectors.length == 0) | (size - tile._origin[axis] >= tile.shape[tile._contiguous_axis])
    return either(whole, lambda: access(vectors), lambda: access(Vectors(vectors.layout, ())))


def global_vectors(tile: GlobalTile, layout: ThreadLayout) -> Vectors:
    return widest_vectors(layout, tile._contiguous_axis, tile.dtype) if tile._starts_aligned else Vectors(layout, ())


def read_global_units(tile: GlobalTile, vectors: Vectors, into: Cell, mask: Operand | None = None) -> None:
    """Loads the tile access by access, still packed as `vectors.unit` says."""

    def read(accesses: Vectors) -> None:
        unit, width = accesses.unit(tile.dtype)
        addresses, inside, _ = global_places(tile, accesses)
        count = addresses._operand.count
        load, inputs = (
            Load(Space.GLOBAL, unit, width, evict=tile._evict),
            (addresses._operand, (inside & Value(mask) if mask else inside)._operand),
        )
        loaded: Operand = current().compute(
            load, unit, width * count, *inputs, repeat=count, tensor=tile._source.argument
        )
        if accesses != vectors:
            loaded = bitcast(loaded.pick(vectors.order), vectors.unit(tile.dtype)[0])
        into.set(Value(loaded))

    _by_vectors_where_whole(tile, vectors, read)


def cell_for_units(tile: GlobalTile, vectors: Vectors) -> Cell:
    unit, width = vectors.unit(tile.dtype)
    return Cell(unit, "loaded", count=width * len(vectors.starts))


def unpacked(units: Value, dtype: DType, vectors: Vectors) -> Value:
    return Value(bitcast(units._operand, dtype).pick(vectors.inverse), vectors.layout)


def read_global(tile: GlobalTile, layout: ThreadLayout, mask: Operand | None = None) -> Value:
    vectors = Vectors(layout, ()) if mask else global_vectors(tile, layout)
    units = cell_for_units(tile, vectors)
    read_global_units(tile, vectors, units, mask)
    return unpacked(units.get(), tile.dtype, vectors)


def are_inside(tile: GlobalTile, layout: ThreadLayout) -> Value:
    """A tile that says which elements lie inside the tensor."""
    vectors = global_vectors(tile, layout) if tile._source.type.ends_aligned else Vectors(layout, ())
    inside = global_places(replace(tile, _source=tile._source.moved(0)), vectors).inside  # any rank's copy will do
    return inside._pick([place // vectors.length for place in vectors.inverse], layout)


def store_inputs(
    tile: GlobalTile, accesses: Vectors, elements: Operand, mask: Operand | None, *, is_inside: bool = False
) -> tuple[Operand, Operand, Operand]:
    """The addresses, values and guards."""
    addresses, inside, _ = global_places(tile, accesses)
    guard = (is_inside or inside) & (store_guard() & is_first_copy(thread_factors(accesses.layout)))
    values = bitcast(elements.pick(accesses.order), accesses.unit(tile.dtype)[0])
    return addresses._operand, values, repeated(guard & Value(mask) if mask else guard, addresses._operand.count)


def write_global(
    tile: GlobalTile, layout: ThreadLayout, elements: Operand, mask: Operand | None = None, reduction: str | None = None
) -> None:
    def write(accesses: Vectors, is_inside: bool = False) -> None:
        (unit, width), source = accesses.unit(tile.dtype), tile._source
        inputs = store_inputs(tile, accesses, elements, mask, is_inside=is_inside)
        store: Access = Store(Space.GLOBAL, unit, width, evict=tile._evict)
        if reduction:
            ordering = Ordering("relaxed", MemoryScope.SYSTEM if source.type.ranks > 1 else MemoryScope.GPU)
            store = Atomic.on(current().target, Space.GLOBAL, unit, reduction, ordering, returns=False)
        current().run(store, *inputs, repeat=inputs[0].count, tensor=source.argument)

    if not reduction:
        return _by_vectors_where_whole(tile, Vectors(layout, ()) if mask else global_vectors(tile, layout), write)
    if tile._source.lookup:
        return write(Vectors(layout, ()))
    # ptxas puts a branch around each atomic that has a guard.
    whole = as_value(True)
    for axis, side in zip(tile._axes, tile.shape, strict=True):
        whole &= (tile._origin[axis] >= 0) & (tile._source.sizes[axis] - tile._origin[axis] >= side)
    return either(whole, lambda: write(Vectors(layout, ()), is_inside=True), lambda: write(Vectors(layout, ())))


def prefetch(tile: GlobalTile, *, into: Literal["L1", "L2"] = "L2") -> None:
    """Starts to bring a tile into that cache, for a later `load`. It changes nothing but speed."""
    if not isinstance(tile, GlobalTile):
        raise InvalidTypeError(f"prefetch takes a tile of a tensor, not {tile!r}.")
    if into not in ("L1", "L2"):
        raise InvalidValueError(f'into is "L1" or "L2", not {into!r}.')
    axis = tile._contiguous_axis
    layout = runs_layout(tile.shape, axis, gcd(_SECTOR_BYTES // tile.dtype.size, tile.shape[axis]), warp_count())
    addresses, inside, _ = global_places(tile, widest_vectors(layout, axis, tile.dtype, _SECTOR_BYTES))
    count = addresses._operand.count
    current().run(
        Prefetch(into),
        addresses._operand,
        repeated(inside & is_first_copy(thread_factors(layout)), count),
        repeat=count,
    )
