"""Where a tensor's elements lie: in an argument, a slice of one, or rows that are looked up in one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.language.core.elementwise import maximum, minimum, where
from tilewright.language.core.values import Elements, Index, Value, as_index, as_value

if TYPE_CHECKING:
    from tilewright.language.memory.shared import SharedTile
    from tilewright.language.memory.tensors import Tensor


@dataclass(frozen=True)
class TensorType:
    """What a kernel is specialised on for one tensor."""

    dtype: DType
    rank: int
    unit_axis: int | None  # the axis whose stride is 1
    aligned: bool  # its address and its other strides are multiples of 16 bytes, and none is negative
    ends_aligned: bool  # and so is the length of its contiguous axis
    ranks: int = 0  # that each have a copy; none for an ordinary tensor
    has_multicast: bool = False


class Copies(NamedTuple):
    """`Peers`, as a kernel has them."""

    own: Value
    offsets: tuple[Value, ...]
    multicast: Value | None

    def offset(self, rank: Index) -> Value:
        if isinstance(rank, int):
            return self.offsets[rank]
        chosen = self.offsets[0]
        for other, offset in enumerate(self.offsets[1:], 1):
            chosen = where(rank == other, offset, chosen)
        return chosen


class Inner(NamedTuple):
    """An axis that is flattened into the one before it."""

    axis: int
    rows: Index  # for each position of that one
    first: Index = 0  # of a slice

    def split(self, position: Index) -> tuple[Value, Value]:
        """Along both axes. Unsigned numbers divide sooner, and a negative position is out of range anyway."""
        outer, inner = divmod(as_value(position + self.first).view(dtypes.uint32), as_value(self.rows, dtypes.uint32))
        return outer.view(dtypes.int32), inner.view(dtypes.int32)


class Lookup(NamedTuple):
    """An axis whose positions are looked up in a vector of indices, or run over two axes, or both."""

    axis: int
    indices: Tensor | SharedTile | None
    limit: Value  # the size that the axis had
    inner: Inner | None = None

    @property
    def whereabouts(self) -> list[Index]:
        """All that says which rows it has."""
        found: list[Index] = [self.inner.rows, self.inner.first] if self.inner else []
        if self.indices is None:
            return found
        address = self.indices._address if isinstance(self.indices, Elements) else self.indices._source.address
        return [*found, address, *self.indices._origin, *self.indices.shape]


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor argument, a slice of one, or rows gathered from one."""

    argument: int
    name: str
    c_name: str
    type: TensorType
    address: Value
    sizes: tuple[Value, ...]
    strides: tuple[Index, ...]
    starts: tuple[tuple[int, Value], ...] = ()  # of a slice: each axis that is cut, and where in the argument
    whole: Source | None = None  # and the argument itself
    lookup: Lookup | None = None
    peers: Copies | None = None
    on_rank: Index | None = None  # whose copy it is, if the author has chosen
    is_on_all_ranks: bool = False

    def copies(self) -> Copies:
        """Refuses an ordinary tensor."""
        if not self.peers:
            raise InvalidTypeError(
                f"{self} is an ordinary tensor, with no copies on other ranks.",
                "Pass what distributed.zeros or distributed.signals gave, and not its .local.",
            )
        return self.peers

    def moved(self, offset: Index, rank: Index | None = None, *, to_all: bool = False) -> Source:
        """From this rank's copy to another."""
        whole = self.whole and self.whole.moved(offset, rank, to_all=to_all)
        return replace(self, address=self.address + offset, whole=whole, on_rank=rank, is_on_all_ranks=to_all)

    def _resized(self, axis: int, size: Value) -> tuple[Value, ...]:
        return (*self.sizes[:axis], size, *self.sizes[axis + 1 :])

    def gathered(self, axis: int, indices: Tensor | SharedTile) -> Source:
        source = None if isinstance(indices, Elements) else indices._source
        if len(indices.shape) != 1 or indices.dtype not in (dtypes.int32, dtypes.int64):
            raise InvalidTypeError(
                f"Indices are a vector of int32 or int64, and {source or indices} is not.",
                "With a tile of indices for every axis, x[rows, columns] gathers single elements.",
            )
        if self.lookup or (source and source.lookup):
            raise InvalidValueError(f"Only one axis of {self} can be gathered, once, and by plain indices.")
        return self._looked_up(Lookup(axis, indices, self.sizes[axis]), as_value(indices.shape[0]))

    def flattened(self, outer: int, inner: int, rows: Index | None) -> Source:
        lookup = self.lookup or Lookup(outer, None, self.sizes[outer])
        if lookup.axis != outer or lookup.inner:
            raise InvalidValueError(f"{self} can be flattened once, and gathered only along the first of those axes.")
        rows = self.sizes[inner] if rows is None else rows
        count, divisor = (rows, rows) if isinstance(rows, int) else (maximum(rows, 0), maximum(rows, 1))
        return self._looked_up(lookup._replace(inner=Inner(inner, divisor)), self.sizes[outer] * count)

    def _looked_up(self, lookup: Lookup, size: Value) -> Source:
        kind = self.type
        if kind.unit_axis == lookup.axis or (lookup.inner and kind.unit_axis == lookup.inner.axis):
            kind = replace(kind, unit_axis=None, aligned=False, ends_aligned=False)
        return replace(self, type=kind, sizes=self._resized(lookup.axis, size), lookup=lookup)

    def ungathered(self) -> Source:
        assert self.lookup
        return replace(self, sizes=self._resized(self.lookup.axis, self.lookup.limit), lookup=None)

    def emptied(self, axis: int, unless: Value) -> Source:
        """As a slice of all or nothing, which keeps its alignment."""
        starts = {axis: as_value(0)} | dict(self.starts)
        sizes = self._resized(axis, where(unless, self.sizes[axis], 0))
        return replace(self, sizes=sizes, starts=tuple(starts.items()), whole=self.whole or self)

    def sliced(self, axis: int, bounds: slice) -> Source:
        lookup = self.lookup if self.lookup and self.lookup.axis == axis else None
        if lookup and lookup.indices is not None and not lookup.inner:
            return self.ungathered().gathered(axis, lookup.indices[bounds])
        if bounds.step is not None:
            raise InvalidValueError(
                f"A slice of {self} cannot have a step.",
                "Pass a view with that step as an argument: any strides will do.",
            )
        size = self.sizes[axis]

        def clamped(bound: object) -> Value:
            index = as_value(as_index(bound, "A slice's bound"))
            return minimum(where(index < 0, maximum(index + size, 0), index), size).astype(dtypes.int32)

        start = as_value(0) if bounds.start is None else clamped(bounds.start)
        length = maximum((size if bounds.stop is None else clamped(bounds.stop)) - start, 0)
        if lookup and (inner := lookup.inner):
            return self._looked_up(lookup._replace(inner=inner._replace(first=inner.first + start)), length)
        return self.cut(axis, start, length)

    def cut(self, axis: int, start: Value, length: Value) -> Source:
        """A slice that is known to lie inside."""
        earlier = dict(self.starts)
        return replace(
            self,
            type=replace(self.type, aligned=False, ends_aligned=False) if axis == self.type.unit_axis else self.type,
            address=self.address + start.astype(dtypes.int64) * self.strides[axis] * self.type.dtype.size,
            sizes=self._resized(axis, length),
            starts=tuple((earlier | {axis: start + earlier.get(axis, 0)}).items()),
            whole=self.whole or (self.ungathered() if self.lookup else self),
        )

    def offset(self, position: Sequence[Index]) -> Index:
        """In bytes, worked out in 64 bits."""
        if self.is_on_all_ranks:
            raise InvalidValueError(
                f"This needs one copy of {self}, and on_all_ranks() stands for them all.",
                "Its tiles take tw.store, tw.copy into them, and tw.load with reduce=.",
            )
        total: Index = 0
        for index, stride in zip(position, self.strides, strict=True):
            if isinstance(index, Value) or index:
                total = total + as_value(index, dtypes.int64) * stride
        return total * self.type.dtype.size

    def __repr__(self) -> str:
        return f"`{self.name}`"
