"""Tiles in shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any, Literal, overload

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidIndexError, InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.nodes import Publish, Scope
from tilewright.ir.program import Arena
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.machine import Space, Unit
from tilewright.isa.memory import Load, Store
from tilewright.isa.resources import Buffer
from tilewright.isa.tma import BOX_ALIGNMENT
from tilewright.language.core.addresses import buffer_address, mapped_to_block
from tilewright.language.core.indices import (
    bounds_of,
    checked_index,
    index_tuple,
    one_for_each_axis,
    positive_int,
    tile_shape,
)
from tilewright.language.core.trace import current
from tilewright.language.core.values import Index, Numeric, Value, as_index, as_value
from tilewright.language.frontend.joins import cleaning_up
from tilewright.language.frontend.merging import Divisors
from tilewright.language.memory.index_tiles import Picks, as_stored, check_is_no_slice, has_tile, picks_in
from tilewright.language.memory.shared_arithmetic import SharedArithmetic
from tilewright.language.memory.tensors import scalar_to_store
from tilewright.language.sync.scopes import group_index, settle, sync_threads, visited_buffers
from tilewright.layouts.memory import MemoryLayout, innermost_axis, linear_offset
from tilewright.targets import Feature

_NOT_A_SLICE = Divisors()


def tile_alignment(memory: MemoryLayout) -> int:
    return max(memory.period, BOX_ALIGNMENT)


def _narrowed(index: Index) -> Index:
    return index.astype(dtypes.int32) if isinstance(index, Value) else index


@dataclass(frozen=True, eq=False)
class SharedTile(SharedArithmetic):
    """A tile or vector in shared memory, with a `shape` and a `dtype`. Arithmetic loads it, and gives a `Value`."""

    _buffer: Buffer
    _address: Value
    dtype: DType
    _memory: MemoryLayout  # of the whole tile that this may be part of
    shape: tuple[int, ...]
    _origin: tuple[Index, ...]
    _part: int = 0  # which of the tiles of a stream's stage
    _block: Index | None = None  # the rank of the block that it lies in, if that may be another
    _grain: Divisors = _NOT_A_SLICE  # of a slice's start, along each axis

    _run_time_fields = ("_address", "_origin", "_block")

    @classmethod
    def _whole(cls, buffer: Buffer, address: Value, dtype: DType, memory: MemoryLayout) -> SharedTile:
        return cls(buffer, address, dtype, memory, memory.shape, (0,) * len(memory.shape))

    @property
    def T(self) -> SharedTile:
        """The transpose, as a view of the same elements."""
        flipped = replace(self, _memory=self._memory.T, shape=self.shape[::-1], _origin=self._origin[::-1])
        return replace(flipped, _grain=Divisors(self._grain[::-1]))

    @property
    def _size_bytes(self) -> int:
        """The bytes that its elements take."""
        return prod(self.shape) * self.dtype.size

    @property
    def _run_bytes(self) -> int:
        """How many lie together along the contiguous axis, but for the swizzle."""
        axis = innermost_axis(self._memory)
        run, stride = self._memory.axes[axis][0]
        return (gcd(run, self._grain[axis] if stride == 1 else 1) if self._grain else run) * self.dtype.size

    def _starts_at(self, inner_bytes: int, rows: int) -> bool:
        """Whether a slice starts at a multiple of those. A part from `tile` is as aligned as its own shape."""
        axis = innermost_axis(self._memory)
        units = [max(inner_bytes // self.dtype.size, 1) if a == axis else rows for a in range(len(self._grain))]
        return all(grain % unit == 0 for grain, unit in zip(self._grain, units, strict=True))

    def tile(
        self,
        shape: int | Sequence[int],
        index: Index | Sequence[Index] | None = None,
        *,
        at: Index | Sequence[Index] | None = None,
    ) -> SharedTile:
        """The part numbered `index`, when this tile is cut into parts of `shape`; or the one that starts `at`."""
        if (index is None) == (at is None):
            raise InvalidTypeError("tile() takes either the tile's index or at=, its first element.")
        sides, place = tile_shape(shape), index_tuple(index if at is None else at)
        if at is not None and len(sides) == len(place) == len(self.shape):
            return self._cut(place, sides)
        if not len(sides) == len(place) == len(self.shape) or any(
            n % side for n, side in zip(self.shape, sides, strict=True)
        ):
            raise InvalidValueError(
                f"A shared tile of shape {self.shape} has no part of shape {sides} at {place}.",
                "Such parts divide it. A slice, or at=, can be any part.",
            )
        part = replace(self, shape=sides)
        for axis, (i, side) in enumerate(zip(place, sides, strict=True)):
            parts = self.shape[axis] // side
            part = part._moved(axis, checked_index(i, parts, f"the parts along axis {axis} of {self}"))
        return part

    def _moved(self, axis: int, index: Index) -> SharedTile:
        side = self.shape[axis]
        if self._grain:
            grain = Divisors(gcd(each, side) if a == axis else each for a, each in enumerate(self._grain))
            origin = tuple(o + _narrowed(index) * side if a == axis else o for a, o in enumerate(self._origin))
            return replace(self, _origin=origin, _grain=grain)
        if isinstance(index, Value):
            index = index.astype(dtypes.int32)
            # Where all the parts look alike, a run-time index only moves the address, which is far cheaper.
            offsets = np.moveaxis(self._memory.offsets(), axis, 0).reshape(
                -1, side, prod(self._memory.shape) // self._memory.shape[axis]
            )
            steps = offsets - offsets[0]
            stride = int(steps[min(1, len(steps) - 1), 0, 0])
            if stride % self._memory.period == 0 and (steps == stride * np.arange(len(steps))[:, None, None]).all():
                return replace(self, _address=self._address + index * stride)
        return replace(self, _origin=tuple(o + index * side if a == axis else o for a, o in enumerate(self._origin)))

    def _cut(self, starts: Sequence[Index], shape: tuple[int, ...]) -> SharedTile:
        origin, grain = [], []
        for axis, (start, side, whole) in enumerate(zip(starts, shape, self.shape, strict=True)):
            if side > whole or (isinstance(start, int) and not 0 <= start <= whole - side):
                raise InvalidIndexError(f"{self} has no part of shape {shape} that starts at {tuple(starts)}.")
            checked_index(start, whole - side + 1, f"the starts along axis {axis} of {self}")
            before = self._grain[axis] if self._grain else whole * (whole < self._memory.shape[axis])
            origin.append(self._origin[axis] + _narrowed(start))
            grain.append(gcd(before, start if isinstance(start, int) else start._multiple_of))
        return replace(self, shape=shape, _origin=tuple(origin), _grain=Divisors(grain))

    def _line(self, axis: int, index: Index) -> SharedTile:
        """One row or column, as a part of the vector that has them all in turn."""
        kept, memory = 1 - axis, self._memory
        index = _narrowed(checked_index(index, self.shape[axis], f"axis {axis} of {self}"))
        line = replace(memory, axes=(memory.axes[kept] + memory.axes[axis],))
        start = self._origin[kept] + (self._origin[axis] + index) * memory.shape[kept]
        grain = gcd(self._grain[kept], memory.shape[kept])
        return replace(self, _memory=line, shape=(self.shape[kept],), _origin=(start,), _grain=Divisors([grain]))

    def _sliced(self, parts: list[Any]) -> SharedTile:
        cuts = [
            bounds_of(p, n, self) if isinstance(p, slice) else (0, n) for p, n in zip(parts, self.shape, strict=True)
        ]
        tile = self._cut(*zip(*cuts, strict=True))
        single = [(axis, part) for axis, part in enumerate(parts) if not isinstance(part, slice)]
        return tile._line(single[0][0], as_index(single[0][1], "An index")) if single else tile

    def in_block(self, block: Index) -> SharedTile:
        """The same tile in that block of the cluster, to load, store, copy, index or `tw.send` to."""
        blocks = current().program.cluster_size
        block = checked_index(as_index(block, "A rank"), blocks, "the blocks of the cluster")
        return replace(self, _block=block) if blocks > 1 else self

    @property
    def _space(self) -> Space:
        return Space.SHARED if self._block is None else Space.CLUSTER

    def _reached(self, *, by_send: bool = False) -> SharedTile:
        """With the addresses that instructions on its `space` take."""
        if self._block is None:
            return self
        visited_buffers()[self._buffer] = visited_buffers().get(self._buffer, False) or not by_send
        return replace(self, _address=mapped_to_block(self._address, self._block), _block=None)

    def _check_own(self) -> None:
        if self._block is not None:
            raise UnsupportedError(
                f"This takes a tile of the block's own shared memory, not {self}.",
                "Bring it here with tw.copy or tw.load first.",
            )

    def _address_of(self, position: Sequence[Index]) -> Value:
        self._check_own()
        return self._address + self._memory.offset([o + p for o, p in zip(self._origin, position, strict=True)])  # type: ignore[no-any-return]

    def _unswizzled_address(self, position: Sequence[Index]) -> Value:
        """For TMA and wgmma, which apply the swizzle themselves."""
        self._check_own()
        return self._address + linear_offset(self._memory, [o + p for o, p in zip(self._origin, position, strict=True)])  # type: ignore[no-any-return]

    def _element_address(self, key: object) -> Value:
        place = index_tuple(key)
        if len(place) != len(self.shape):
            raise InvalidValueError(f"One element of {self} takes {len(self.shape)} indices.")
        checked = (
            checked_index(i, n, f"axis {a} of {self}") for a, (i, n) in enumerate(zip(place, self.shape, strict=True))
        )
        return self._address_of([as_value(index, dtypes.int32) for index in checked])

    def _picked(self, key: object, *values: Numeric) -> tuple[Value, Picks]:
        """With their addresses."""
        picks = picks_in(self, self.shape, key, *values)
        return self._reached()._address_of([index.astype(dtypes.int32) for index in picks.position]), picks

    def __getitem__(self, key: Any) -> Any:
        """With a scalar for every axis, reads one element in each thread; with tiles of indices, gathers a tile.

        Slices give a view. Only the simulator checks a scalar's bounds.
        """
        parts = one_for_each_axis(tuple(key) if isinstance(key, list) else key, len(self.shape), self)
        if any(part is None for part in parts):
            raise InvalidTypeError(f"{self} takes no new axis.", "Load it first, or make it with two axes.")
        if not has_tile(key) and any(isinstance(part, slice) for part in parts):
            return self._sliced(parts)
        if has_tile(key):
            address, (_, inside, _, layout) = self._picked(key)
        else:
            address, inside, layout = self._reached()._element_address(key), as_value(True), None
        inputs, count = (address._operand, inside._operand), address._operand.count
        load = Load(self._space, self.dtype)
        return Value(current().compute(load, self.dtype, count, *inputs, repeat=count, buffers=(self._buffer,)), layout)

    def __setitem__(self, key: Any, value: Numeric) -> None:
        """Writes an element from each thread, or scatters a tile, converted to its type. Sync before others read it."""
        check_is_no_slice(key)
        if has_tile(key):
            address, picks = self._picked(key, as_stored(value, self.dtype))
            inputs = address._operand, *picks.values, picks.to_write._operand
        else:
            address = self._reached()._element_address(key)
            inputs = address._operand, scalar_to_store(value, self.dtype)._operand, as_value(True)._operand
        current().run(Store(self._space, self.dtype), *inputs, repeat=inputs[0].count, buffers=(self._buffer,))
        current().add(Publish(self._buffer))

    def __iter__(self) -> Any:
        raise InvalidTypeError("A shared tile cannot be iterated over or unpacked.")

    def __repr__(self) -> str:
        name, where = (
            f"`{self._buffer.name}` " * bool(self._buffer.name),
            " of another block" * (self._block is not None),
        )
        return f"shared {self.dtype} tile {name}{self.shape}{where}"


@dataclass(frozen=True, eq=False)
class SharedTiles:
    """Several shared tiles of one shape, from `tw.shared(count=)`. The index may be a run-time value."""

    _buffer: Buffer
    dtype: DType
    _memory: MemoryLayout

    def __len__(self) -> int:
        return self._buffer.copies

    def __getitem__(self, index: Index) -> SharedTile:
        """One of them, by an index that may be a run-time value."""
        part = checked_index(as_index(index, "An index"), len(self), f"the shared tiles `{self._buffer.name}`")
        return SharedTile._whole(self._buffer, buffer_address(self._buffer, part), self.dtype, self._memory)


@overload
def shared(
    shape: int | Sequence[int], dtype: object, *, order: Literal["row", "column"] = ..., swizzle: int | None = ...
) -> SharedTile: ...
@overload
def shared(
    shape: int | Sequence[int],
    dtype: object,
    *,
    count: int,
    order: Literal["row", "column"] = ...,
    swizzle: int | None = ...,
) -> SharedTiles: ...
def shared(
    shape: int | Sequence[int],
    dtype: object,
    *,
    count: int | None = None,
    order: Literal["row", "column"] = "row",
    swizzle: int | None = None,
) -> SharedTile | SharedTiles:
    """A tile in the block's shared memory, or `count` of them. It starts out holding garbage.

    `order` says which axis is contiguous. `swizzle` is 0, 32, 64 or 128 bytes; by default the widest that fits.
    """
    if order not in ("row", "column"):
        raise InvalidValueError(f'order is "row" or "column", not {order!r}.')
    trace, element = current(), as_dtype(dtype)
    memory = MemoryLayout.for_tile(tile_shape(shape), element.size, along=-1 if order == "row" else 0, swizzle=swizzle)
    copies = 1 if count is None else positive_int(count, "count")
    buffer = Buffer("", memory.size_bytes, tile_alignment(memory), trace.line(), copies)
    trace.at.arena.buffers.append(buffer)
    tiles = SharedTiles(buffer, element, memory)
    return tiles[0] if count is None else tiles


def scratch(shape: tuple[int, ...], dtype: DType, along: int = -1, *, owner: object = None) -> SharedTile:
    """Shared memory for one operation of the current scope, which must sync before it writes there.

    An `owner` gets memory of its own, which outlasts other operations.
    """
    trace, memory = current(), MemoryLayout.for_tile(shape, dtype.size, along=along)
    scope = trace.at.scope

    def reserve() -> Buffer:
        trace.program.arena.buffers.append(Buffer("scratch", 0, BOX_ALIGNMENT, trace.line(), scope.groups))
        return trace.program.arena.buffers[-1]

    # One group's part must not move once another's address is traced, so groups have a buffer for each size.
    buffer = trace.once((scratch, owner, scope, scope.groups > 1 and (memory.size_bytes, memory.period)), reserve)
    buffer.part_bytes = max(buffer.part_bytes, memory.size_bytes)
    buffer.alignment = max(buffer.alignment, tile_alignment(memory))
    return SharedTile._whole(buffer, buffer_address(buffer, group_index()), dtype, memory)


def scope_endings() -> defaultdict[Arena, list[Callable[[], None]]]:
    """What must be traced as each shared scope ends."""
    return current().once(scope_endings, lambda: defaultdict(list))


@contextmanager
def shared_scope() -> Iterator[None]:
    """Shared tiles and streams made inside it last until it ends, with a sync. Later scopes reuse their memory."""
    trace, arena = current(), Arena()
    if trace.at.scope != Scope(0, trace.program.consumer_warps):
        raise UnsupportedError("A shared scope needs the whole block, so it cannot stand in a role or a smaller scope.")

    def close() -> None:
        for end in scope_endings()[arena]:
            end()
        settle()
        for feature, unit in ((Feature.CP_ASYNC, Unit.CP_ASYNC), (Feature.TMA, Unit.TMA_STORE)):
            if trace.target.has(feature):
                trace.run(Commit(unit))
                trace.run(WaitGroups(unit, 0))
        sync_threads()

    trace.at.arena.inner.append(arena)
    with trace.changed(arena=arena), cleaning_up(close):
        yield
        close()
    for buffer in arena.buffers:
        buffer.has_ended = True
