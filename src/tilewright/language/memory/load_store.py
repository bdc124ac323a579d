"""Making register tiles, and moving them to and from memory."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.dtypes import as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.nodes import AwaitReads, Block, ops
from tilewright.ir.values import Operand
from tilewright.isa.base import Varies
from tilewright.isa.machine import MemoryOrder
from tilewright.language.core.complex_forms import also_complex
from tilewright.language.core.elementwise import in_registers, where
from tilewright.language.core.indices import tile_shape
from tilewright.language.core.trace import current
from tilewright.language.core.values import Elements, Numeric, Value, as_value, constants, plain, spread_over
from tilewright.language.memory.atomics import (
    Reduction,
    check_reduction,
    elements_of,
    first_copies,
    load_atomically,
    store_atomically,
)
from tilewright.language.memory.copies import MemoryTile, contiguous_axis, read, write_tensor
from tilewright.language.memory.default_layouts import default_layout, fitting
from tilewright.language.memory.global_access import are_inside
from tilewright.language.memory.multimem import read_reduced
from tilewright.language.memory.shared import SharedTile, scratch, shared
from tilewright.language.memory.shared_access import read_shared, write_shared
from tilewright.language.memory.staged_stores import Manner, is_scattered, try_staged_store
from tilewright.language.memory.tensors import GlobalTile, Tensor
from tilewright.language.sync.orderings import ScopeName
from tilewright.language.sync.scopes import group_index, position_of, sync_threads, thread_index, warp_count
from tilewright.layouts.kinds import DIFFERENCE
from tilewright.layouts.memory import CHUNK, MemoryLayout
from tilewright.layouts.thread import (
    ThreadLayout,
    projected,
    register_positions,
    registers_for,
    thread_factors,
    with_axes,
)

Like = Value | ThreadLayout | GlobalTile


def _layout(shape: tuple[int, ...], like: Like | None, doing: str, along: int = -1) -> ThreadLayout:
    if like is None:
        return default_layout(shape, along)
    if isinstance(like, MemoryLayout):
        raise InvalidTypeError("like= takes a thread layout, and this is a memory layout.", DIFFERENCE)
    if isinstance(like, GlobalTile):
        vector = CHUNK // like.dtype.size if like._starts_aligned else 1
        like = ThreadLayout.spread(like.shape, warp_count(), along=like._contiguous_axis, vector=vector)
    if not isinstance(like, Like):
        raise InvalidTypeError(f"like= takes a register tile, a thread layout or a tile of a tensor, not {like!r}.")
    model = like if isinstance(like, Value) else Value(constants([0])._operand, like)
    return fitting(projected(model._tile_layout(doing), shape))


def full(shape: int | Sequence[int], value: Numeric, dtype: object = None, *, like: Like | None = None) -> Value:
    """A register tile with one value everywhere, or a row or column repeated, laid out to go with `like`.

    `dtype` defaults to the value's: int32 for a Python int, and float32 for a float.
    """
    layout = _layout(tile_shape(shape), like, "full")
    value = value._loaded(projected(layout, value.shape)) if isinstance(value, SharedTile) else value
    return Value(spread_over(as_value(value, None if dtype is None else as_dtype(dtype))._frozen(), layout), layout)


def zeros(shape: int | Sequence[int], dtype: object = dtypes.float32, *, like: Like | None = None) -> Value:
    """A register tile of zeros, laid out to go with `like`."""
    return full(shape, 0, dtype, like=like)


def indices(tile: Value) -> tuple[Value, ...]:
    """A tuple with, for each axis, every element's index along it, shaped to broadcast against the tile."""
    layout = as_value(tile)._tile_layout("indices")
    position = position_of(thread_index(), thread_factors(layout), len(layout.shape))
    lines = [
        with_axes(layout, [a if a == axis else None for a in range(len(layout.shape))])
        for axis in range(len(layout.shape))
    ]
    return tuple(
        Value((constants(register_positions(line)[:, axis]) + position[axis])._operand, line)
        for axis, line in enumerate(lines)
    )


def _layout_to_go_with(mask: Value | None, tile: MemoryTile, like: Like | None, doing: str) -> ThreadLayout:
    if like is None and isinstance(mask, Value) and mask.shape == tile.shape:
        like = mask
    return _layout(tile.shape, like, doing, contiguous_axis(tile))


def _guard(mask: Value | None, layout: ThreadLayout) -> Operand | None:
    given: Numeric | None = mask._loaded(layout) if isinstance(mask, Elements) else mask
    return None if given is None else spread_over(as_value(given, dtypes.bool_), layout)


@also_complex
def load(
    tile: MemoryTile,
    *,
    like: Like | None = None,
    mask: Value | None = None,
    fill: Numeric | None = None,
    reduce: Reduction | None = None,
    order: MemoryOrder | None = None,
    scope: ScopeName | None = None,
) -> Value:
    """Reads a tile of global or shared memory into registers, laid out to go with `like`.

    `like` is a register tile, a thread layout, or a tile of a tensor, for the layout that suits its alignment.
    Past a tensor's edges and where `mask` is false, nothing is read, and the element is `fill`, or else zero.
    `reduce` combines the copies of a tile that is on all ranks. With an `order`, each element is an `atomic_load`.
    """
    if not isinstance(tile, MemoryTile):
        raise InvalidTypeError(f"load takes a tile in memory, not {tile!r}.", "tensor.tile(shape, index) makes one.")
    layout = _layout_to_go_with(mask, tile, like, "load")
    guard = _guard(mask, layout)
    _check_scope_has_order(order, scope)
    if reduce is not None:
        loaded = _read_all_ranks(tile, layout, guard, reduce, order)
    elif order is not None:
        loaded = Value(load_atomically(elements_of(tile, layout, guard), order, scope), layout)
    else:
        loaded = read(tile, layout, guard)
    if fill is None:
        return loaded
    was_read = Value(guard, layout) if guard else as_value(True)
    if isinstance(tile, GlobalTile):
        was_read &= are_inside(tile, layout)
    return where(was_read, loaded, full(tile.shape, fill, tile.dtype, like=layout))


def _check_scope_has_order(order: object, scope: object) -> None:
    if scope is not None and order is None:
        raise InvalidValueError(
            "scope= is that of an atomic access, so it needs an order=.", 'The weakest is "relaxed".'
        )


def _read_all_ranks(
    tile: MemoryTile, layout: ThreadLayout, guard: Operand | None, reduce: Reduction, order: object
) -> Value:
    check_reduction(reduce, tile.dtype)
    if order is not None:
        raise InvalidValueError("A load takes reduce= or order=, but not both.")
    if isinstance(tile, SharedTile) or not tile._source.is_on_all_ranks:
        raise InvalidValueError(
            f"A load's reduce= combines the ranks' copies, and {tile!r} is only one.",
            "x.on_all_ranks().tile(...) stands for all of them.",
        )
    return read_reduced(tile, layout, guard, reduce)


@also_complex
def store(
    destination: MemoryTile,
    value: Numeric,
    *,
    mask: Value | None = None,
    reduce: Reduction | None = None,
    once: bool = False,
    order: MemoryOrder | None = None,
    scope: ScopeName | None = None,
) -> None:
    """Writes a register tile, or one number everywhere, to global or shared memory; only where `mask` holds.

    With `reduce`, "add", "min" or "max", each element is combined with the one in memory, atomically.
    `once` promises that nothing else in the kernel writes these elements, but by `reduce`, or reads them afterwards.
    The store may then go by TMA whatever else is done to the tensor, and only `tw.fence` waits for it.
    With an `order`, each element is an `atomic_store`, or an atomic update with that order.
    """
    if not isinstance(destination, MemoryTile):
        raise InvalidTypeError(
            f"store writes to a tile in memory, not {destination!r}.", "The destination comes first."
        )
    value = plain(in_registers([value, mask])[0] if isinstance(value, SharedTile) else value)
    if not isinstance(value, Value) or not value.layout:
        value = full(
            destination.shape, value, destination.dtype, like=_layout_to_go_with(mask, destination, None, "store")
        )
    layout = value._tile_layout("store")
    if value.shape != destination.shape:
        raise InvalidValueError(f"A tile of shape {value.shape} cannot be stored in one of shape {destination.shape}.")
    if value.dtype is not destination.dtype:
        raise InvalidTypeError(
            f"A {value.dtype} tile cannot be stored as {destination.dtype}.", f"Use .astype(tw.{destination.dtype})."
        )
    check_reduction(reduce, destination.dtype)
    _check_scope_has_order(order, scope)
    _sync_copies(destination, layout)
    if order is not None or (reduce and isinstance(destination, SharedTile)):
        elements = first_copies(elements_of(destination, layout, _guard(mask, layout)), layout)
        store_atomically(elements, value._operand, "relaxed" if order is None else order, scope, reduce)
    else:
        _write(destination, layout, value, _guard(mask, layout), Manner(reduce, once))
    _sync_copies(destination, layout)


def _sync_copies(tile: MemoryTile, layout: ThreadLayout) -> None:
    """Where threads hold copies, all of them load an element and one stores it. Updates in place must still work."""
    if all(factor.axis is not None for factor in thread_factors(layout)):
        return
    trace = current()
    here = trace.add(Block())

    def sync_if_read() -> None:
        reads = (op for op in ops(trace.program.body) if op.instruction.traits.reads)
        if isinstance(tile, SharedTile):
            is_read = any(tile._buffer in op.buffers for op in reads)
        else:
            is_read = bool(trace.program.with_aliases([tile._source.argument]) & {op.tensor for op in reads})
        divides_scope = Varies.IN_BLOCK if warp_count() > 1 else Varies.LANE
        if is_read and not trace.uniformity_in(trace.at.scope).of_reaching(here) & divides_scope:
            sync_threads()

    trace.later("place_syncs", sync_if_read)


def _write(tile: MemoryTile, layout: ThreadLayout, value: Value, guard: Operand | None, manner: Manner) -> None:
    if isinstance(tile, SharedTile):
        return write_shared(tile, layout, value._operand, guard)
    if guard or not is_scattered(tile, layout):
        return write_tensor(tile, layout, value._operand, guard, manner.reduction)
    trace, elements = current(), value._frozen()._operand
    trace.check_visible(elements)
    here = trace.add(Block())

    def store_tile() -> None:
        assert trace.uniformity
        # TMA's writes are not ordered with a thread's own, so it is used only if nothing else touches the tensor.
        may_use_tma = manner.once or tile._source.argument not in _tensors_touched()
        in_warpgroups = trace.uniformity_in(trace.at.scope) if warp_count() > 1 else trace.uniformity
        may_sync = not in_warpgroups.of_reaching(here) & Varies.IN_BLOCK
        if not try_staged_store(tile, layout, elements, manner, may_use_tma=may_use_tma, may_sync=may_sync):
            write_tensor(tile, layout, elements, reduction=manner.reduction)

    trace.late_stores[tile._source.argument] += 1
    return trace.later("choose_stores", store_tile)


def _tensors_touched() -> set[int | None]:
    """Those that are accessed by anything but one call of `store`, under their own name or another."""
    trace = current()

    def find() -> set[int | None]:
        stored_twice = {tensor for tensor, stores in trace.late_stores.items() if stores > 1}
        overlapping = {tensor for pair in trace.program.overlaps for tensor in pair}
        return {op.tensor for op in ops(trace.program.body)} | trace.late_loads | stored_twice | overlapping

    return trace.once(_tensors_touched, find)


def in_memory(indices: Tensor | SharedTile | Value) -> Tensor | SharedTile:
    """A register tile gets shared memory of its own."""
    if not isinstance(indices, Value):
        return indices
    if current().at.in_load_function:
        raise UnsupportedError(
            "A stream's load function cannot gather by a register tile, since another warp may run it.",
            "Gather before the stream, as in `chosen = x[rows]`, and give chosen.tile(...) here.",
        )
    kept = shared(indices.shape, indices.dtype, count=current().at.scope.groups)[group_index()]
    sync_threads()
    write_shared(kept, indices._tile_layout("a gather"), indices._operand)
    sync_threads()
    return kept


def to_scratch(tile: Value, *, owner: object = None) -> SharedTile:
    """Puts a register tile where every thread of the scope can read it, until the scope next does this."""
    layout = tile._tile_layout("a change of layout")
    staged = scratch(tile.shape, tile.dtype, owner=owner)
    current().add(AwaitReads(staged._buffer))
    sync_threads()
    write_shared(staged, layout, tile._operand)
    sync_threads()
    return staged


def relaid(tile: Value, layout: ThreadLayout) -> Value:
    registers = registers_for(tile._tile_layout("a change of layout"), layout)
    return read_shared(to_scratch(tile), layout) if registers is None else tile._pick(registers, layout)


@also_complex
def convert(tile: Value | SharedTile, *, like: Like) -> Value:
    """The same tile, laid out to go with `like`. Elements that change threads pass through shared memory."""
    if isinstance(tile, SharedTile):
        return load(tile, like=like)
    tile = as_value(tile)
    return relaid(tile, _layout(tile._tile_layout("convert").shape, like, "convert"))
