"""Tensors in global memory, and tiles of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.ir.values import Operand
from tilewright.isa.cache_hints import Eviction
from tilewright.isa.machine import Space
from tilewright.isa.memory import Load, Store
from tilewright.isa.special import MarkSpare
from tilewright.language.core.elementwise import cdiv, minimum, where
from tilewright.language.core.indices import checked_index, index_tuple, positive_int, tile_shape
from tilewright.language.core.trace import active, current
from tilewright.language.core.values import Index, Numeric, Value, as_index, as_value, plain
from tilewright.language.memory.index_tiles import Picks, as_stored, check_is_no_slice, has_tile, is_tile, picks_in
from tilewright.language.memory.sources import Source
from tilewright.layouts.memory import CHUNK
from tilewright.targets import Feature


def store_guard() -> Value:
    may_store = current().at.may_store
    return as_value(True) if may_store is None else may_store


def mark_spare() -> None:
    if current().program.cluster_size > 1:
        current().run(MarkSpare(), (~store_guard())._operand)


def scalar_to_store(thing: Numeric, dtype: DType) -> Value:
    value = plain(thing)
    if isinstance(value, Value) and value.layout:
        raise InvalidTypeError("One element takes a scalar, and this is a tile.", "tw.store writes a tile.")
    return as_value(value, dtype)


class _InMemory:
    def __eq__(self, other: object) -> bool:
        if isinstance(other, Value | int | float):
            raise InvalidTypeError(
                f"{self!r} is in memory, and cannot be compared.", "Read an element, or use tw.load."
            )
        return self is other

    def __bool__(self: Any) -> bool:
        if trace := active.get(None):
            trace.program.only_tested.setdefault(self._source.argument, trace.line())
        return True

    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class Tensor(_InMemory):
    """A kernel's tensor argument, which lies in global memory, or a view of one."""

    _source: Source
    _axes: tuple[int, ...]  # the source's axes that are left, in order
    _origin: tuple[Index, ...]  # along each of the source's axes

    _run_time_fields = ("_origin",)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._source.type.dtype

    @property
    def shape(self) -> tuple[Value, ...]:
        """The sizes, as run-time int32 values."""
        return tuple(self._source.sizes[axis] for axis in self._axes)

    @property
    def ndim(self) -> int:
        """How many axes it has, as a Python int."""
        return len(self._axes)

    @property
    def T(self) -> Tensor:
        """The last two axes swapped."""
        return replace(self, _axes=(*self._axes[:-2], *self._axes[-2:][::-1]))

    @property
    def own_rank(self) -> Value:
        """The rank that runs this kernel, among those that have a copy of the tensor."""
        return self._source.copies().own

    @property
    def rank_count(self) -> int:
        """How many ranks have a copy of the tensor, as a Python int."""
        return len(self._source.copies().offsets)

    @property
    def has_multicast(self) -> bool:
        """Whether the switch can reach all the copies at once."""
        return self._source.copies().multicast is not None

    def on_rank(self, rank: Index) -> Tensor:
        """That rank's copy, for all that a tensor can do."""
        rank = checked_index(as_index(rank, "A rank"), self.rank_count, f"the ranks of {self._own_copy}")
        return replace(self, _source=self._source.moved(self._source.copies().offset(rank), rank))

    def on_all_ranks(self) -> Tensor:
        """All the copies: a store writes each, and a load with `reduce=` combines them, in the switch if it can."""
        self._source.copies()
        return replace(self, _source=self._own_copy.moved(0, to_all=True))

    @property
    def _own_copy(self) -> Source:
        if self._source.on_rank is not None or self._source.is_on_all_ranks:
            raise InvalidValueError(f"It has already been chosen whose copy of {self._source} this is.")
        return self._source

    def grid(self, *shape: int) -> tuple[Index, ...]:
        """How many tiles of this shape cover the last axes, after the sizes of the axes before them."""
        sides = self._fitting(shape)
        leading = self.ndim - len(sides)
        return (*self.shape[:leading], *(cdiv(n, side) for n, side in zip(self.shape[leading:], sides, strict=True)))

    def tile(
        self,
        shape: int | Sequence[int],
        index: Index | Sequence[Index] | None = None,
        *,
        at: Index | Sequence[Index] | None = None,
        evict: Eviction | None = None,
        unfilled: int | None = None,
    ) -> GlobalTile:
        """The tile numbered `index` in `grid(*shape)`, or the one whose first element is `at`.

        Along its own axes it may stick out of the tensor: there it loads as zeros, and stores write nothing.
        The indices of the axes before those must be in range.
        `evict` asks L2 to give up what is moved to or from this tile "first", or "last".
        Past the end of the tile's axis `unfilled`, a stream may leave garbage in place of zeros, which is faster.
        """
        if evict not in (None, "first", "last"):
            raise InvalidValueError(f'evict is "first" or "last", not {evict!r}.')
        sides = self._fitting(shape)
        if unfilled is not None and (len(sides) != 2 or type(unfilled) is not int or unfilled not in (0, 1)):
            raise InvalidValueError(f"unfilled is 0 or 1, of a tile with two axes; got {unfilled!r} for shape {sides}.")
        if (index is None) == (at is None):
            raise InvalidTypeError("tile() takes either the tile's index or at=, its first element.")
        place = index_tuple(index if at is None else at)
        if len(place) != self.ndim:
            raise InvalidValueError(f"{self._source} has {self.ndim} axes here, and the tile's place has {len(place)}.")
        tensor = self._fixed(place[: self.ndim - len(sides)])
        origin = list(tensor._origin)
        for axis, start, side in zip(tensor._axes, place[-len(sides) :], sides, strict=True):
            origin[axis] = as_value(start * side if at is None else start, dtypes.int32)
        unit = self._source.type.unit_axis
        aligned = self._source.type.aligned and unit in tensor._axes
        aligned = aligned and as_value(origin[unit or 0])._multiple_of * self.dtype.size % CHUNK == 0
        hint = evict if current().target.has(Feature.CACHE_HINTS) else None
        on_grid = at is None or all(map(_is_never_negative, place[-len(sides) :]))
        ragged = None if unfilled is None else tensor._axes[unfilled]
        return GlobalTile(tensor._source, tensor._axes, tuple(origin), sides, aligned, on_grid, hint, ragged)

    def aligned_part(self, to: int = CHUNK) -> tuple[Value, Tensor]:
        """Of a contiguous vector, the longest slice that starts and ends at multiples of `to` bytes, after its start.

        Its tiles move 16 bytes at a time, whatever the vector's address. Fewer than `to` bytes are left at each end.
        """
        source, size = self._source, self.dtype.size
        if type(to) is not int or to < CHUNK or to & to - 1:
            raise InvalidValueError(f"to is a number of bytes: a power of two, {CHUNK} or more, and not {to!r}.")
        if self._axes != (source.type.unit_axis,):
            raise InvalidValueError(
                f"aligned_part takes a vector whose stride is 1, and this view of {source} is not one.",
                "x[i] and x[i, a:b] are, where the last axis of a matrix is contiguous.",
            )
        address = (source.address + source.offset(self._origin)).astype(dtypes.int32)
        start = minimum((-address & to - 1) >> size.bit_length() - 1, self.shape[0])
        part = source.cut(self._axes[0], start, (self.shape[0] - start) & -(to // size))
        return start, replace(self, _source=replace(part, type=replace(part.type, aligned=True, ends_aligned=True)))

    def flatten(self, rows: Index | None = None) -> Tensor:
        """The first two axes as one, whatever their strides: row `i` is `x[i // rows, i % rows]`.

        `rows` is the second axis's size unless given, and as a Python int it spares a division.
        `cache[table].flatten()` has the tokens of a paged cache. Its tiles are like those of a gathered tensor.
        """
        if self.ndim < 2:
            raise InvalidValueError(f"flatten joins two axes, and {self._source} has {self.ndim} here.")
        if rows is not None:
            rows = (
                as_value(as_index(rows, "rows"), dtypes.int32)
                if isinstance(rows, Value)
                else positive_int(rows, "rows")
            )
        outer, inner, *others = self._axes
        return replace(self, _source=self._source.flattened(outer, inner, rows), _axes=(outer, *others))

    def _fitting(self, shape: object) -> tuple[int, ...]:
        sides = tile_shape(shape)
        if len(sides) > self.ndim:
            raise InvalidValueError(
                f"A tile of shape {sides} has more axes than {self._source}, which has {self.ndim}."
            )
        return sides

    def _fixed(self, indices: tuple[Index, ...]) -> Tensor:
        if len(indices) > self.ndim:
            raise InvalidValueError(f"{self._source} has {self.ndim} axes here, and {len(indices)} indices were given.")
        source, origin = self._source, list(self._origin)
        for axis, index in zip(self._axes, indices, strict=False):
            if (lookup := source.lookup) and lookup.axis == axis:
                exists: Value | bool = True
                if inner := lookup.inner:
                    index, within = inner.split(checked_index(index, source.sizes[axis], f"the rows of {source}"))
                    exists = within < source.sizes[inner.axis]
                index, source = index if lookup.indices is None else lookup.indices[index], source.ungathered()
                if left := self._axes[len(indices) :]:
                    exists = (as_value(index) >= 0) & (index < source.sizes[axis]) & exists
                    for each in left:
                        source = source.emptied(each, unless=exists)
                    origin[axis] = where(exists, index, 0).astype(dtypes.int32)
                    if inner:
                        origin[inner.axis] = where(exists, within, 0)
                    continue
                if inner:
                    origin[inner.axis] = checked_index(
                        within, source.sizes[inner.axis], f"axis {inner.axis} of {source}"
                    )
            origin[axis] = checked_index(index, source.sizes[axis], f"axis {axis} of {source}")
        return Tensor(source, self._axes[len(indices) :], tuple(origin))

    def _sliced(self, parts: tuple[Any, ...]) -> Tensor:
        if len(parts) > self.ndim:
            raise InvalidValueError(f"{self._source} has {self.ndim} axes here, and {len(parts)} indices were given.")
        tensor = self
        for axis, part in zip(self._axes, parts, strict=False):
            if isinstance(part, Tensor) or is_tile(part):
                from tilewright.language.memory.load_store import in_memory  # it builds on this module

                tensor = replace(tensor, _source=tensor._source.gathered(axis, in_memory(part)))
            elif not isinstance(part, slice):
                others = tuple(other for other in tensor._axes if other != axis)
                tensor = replace(tensor, _axes=(axis, *others))._fixed(index_tuple(part))
            elif any(bound is not None for bound in (part.start, part.stop, part.step)):
                tensor = replace(tensor, _source=tensor._source.sliced(axis, part))
        return tensor

    def _element_address(self, key: object) -> Value:
        element = self._fixed(index_tuple(key))
        if element._axes:
            raise InvalidValueError(f"One element of {self._source} takes {self.ndim} indices.")
        return self._source.address + self._source.offset(element._origin)

    def _picked(self, key: object, *values: Numeric) -> tuple[Value, Picks]:
        """With their addresses."""
        if self._source.lookup:
            raise InvalidValueError(
                f"{self._source} is gathered or flattened already.", "Gather the indices: x[rows[tile]]."
            )
        picks = picks_in(self._source, self.shape, key, *values)
        position = dict(enumerate(self._origin)) | dict(zip(self._axes, picks.position, strict=True))
        return self._source.address + self._source.offset(list(position.values())), picks

    def __getitem__(self, key: Any) -> Any:
        """With a scalar for every axis, reads one element in each thread; with tiles of indices, gathers a tile.

        Otherwise it gives a view: a scalar drops its axis, a slice with no step cuts it, and a vector of indices
        gathers along it. Only the simulator checks a scalar's bounds.
        """
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, slice | Tensor) for part in parts) or (has_tile(key) and len(parts) < self.ndim):
            return self._sliced(parts)
        if has_tile(key):
            address, (_, inside, _, layout) = self._picked(key)
        elif len(indices := index_tuple(key)) < self.ndim:
            return self._fixed(indices)
        else:
            address, inside, layout = self._element_address(key), as_value(True), None
        inputs, count, load = (address._operand, inside._operand), inside._operand.count, Load(Space.GLOBAL, self.dtype)
        return Value(
            current().compute(load, self.dtype, count, *inputs, repeat=count, tensor=self._source.argument), layout
        )

    def __setitem__(self, key: Any, value: Numeric) -> None:
        """Writes an element from each thread, or scatters a tile, converted to the tensor's type."""
        check_is_no_slice(key)
        if has_tile(key):
            address, picks = self._picked(key, as_stored(value, self.dtype))
            inputs = address._operand, *picks.values, (picks.to_write & store_guard())._operand
        else:
            inputs = tuple(
                v._operand for v in (self._element_address(key), scalar_to_store(value, self.dtype), store_guard())
            )
        current().run(Store(Space.GLOBAL, self.dtype), *inputs, repeat=inputs[0].count, tensor=self._source.argument)

    def __iter__(self) -> Any:
        raise InvalidTypeError("A tensor cannot be iterated over.", "Use `for i in range(x.shape[0])`.")

    def __repr__(self) -> str:
        return f"<tensor {self._source}>"


def _is_never_negative(index: Index) -> bool:
    return index.dtype is dtypes.uint32 if isinstance(index, Value) else index >= 0


@dataclass(frozen=True, eq=False)
class GlobalTile(_InMemory):
    """A rectangle of a tensor, from `Tensor.tile`, to load, store, copy or stream. `shape` has its sizes."""

    _source: Source
    _axes: tuple[int, ...]
    _origin: tuple[Index, ...]
    shape: tuple[int, ...]
    _starts_aligned: bool  # every row starts at a multiple of 16 bytes
    _on_grid: bool  # or its start is never negative; so it lies wholly before the tensor's start, or not at all
    _evict: Eviction | None = None
    _unfilled: int | None = None  # the source's axis past whose end a stream need not write zeros

    _run_time_fields = ("_origin",)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._source.type.dtype

    @property
    def T(self) -> GlobalTile:
        """The transpose, as a view of the same elements."""
        return replace(self, _axes=self._axes[::-1], shape=self.shape[::-1])

    @property
    def _contiguous_axis(self) -> int:
        """The last, if neither is."""
        unit = self._source.type.unit_axis
        return self._axes.index(unit) if unit in self._axes else len(self._axes) - 1

    @property
    def _in_chunks(self) -> bool:
        """Whether it can be moved 16 bytes at a time."""
        return self._starts_aligned and self.shape[self._contiguous_axis] * self.dtype.size % CHUNK == 0

    @property
    def _whereabouts(self) -> list[Operand]:
        """All that says which elements it has."""
        bounds = (bound for axis, start in self._source.starts for bound in (start, self._source.sizes[axis]))
        lookup = self._source.lookup
        list_of_rows = (*lookup.whereabouts, self._source.sizes[lookup.axis]) if lookup else ()
        rank = () if self._source.on_rank is None else (self._source.on_rank,)
        return [as_value(index)._operand for index in (*self._origin, *bounds, *list_of_rows, *rank)]

    def _unsliced(self) -> GlobalTile:
        """The tile at the same place in the whole argument, which a slice's ends do not clip."""
        if self._source.lookup:
            return self
        starts = dict(self._source.starts)
        origin = tuple(index + starts.get(axis, 0) for axis, index in enumerate(self._origin))
        whole = self._source.whole or self._source
        return replace(self, _source=whole, _origin=origin, _starts_aligned=self._starts_aligned and whole.type.aligned)

    def _is_within_slice(self) -> Value | bool:
        within: Value | bool = True
        for axis, side in zip(self._axes, self.shape, strict=True):
            if axis in dict(self._source.starts):
                within &= (self._origin[axis] >= 0) & (self._source.sizes[axis] - self._origin[axis] >= side)
        return within

    def _position(self, within: Sequence[Index]) -> list[Index]:
        """Where an element of the tile lies, along each of the source's axes."""
        position = list(self._origin)
        for axis, step in zip(self._axes, within, strict=True):
            position[axis] = position[axis] + step
        return position

    def __repr__(self) -> str:
        return f"<{self.dtype} tile {self.shape} of {self._source}>"
