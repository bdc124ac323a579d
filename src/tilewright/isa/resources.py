"""What instructions refer to besides registers: kernel parameters, shared buffers and block barriers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import SourceLine


@dataclass(frozen=True)
class TensorMap:
    """How TMA sees a tensor. Both tuples start with the contiguous axis."""

    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    reduction: str | None = None  # with one, TMA must then know the element type, and not just its size
    rounds_to_tf32: bool = False  # as it loads

    def as_seen(self, tensor: TensorArgument) -> TensorArgument:
        """The tensor that is encoded, with its axes in this order."""
        # The stride of an axis of size 1 means nothing, and need not be aligned.
        strides = [tensor.strides[axis] if tensor.shape[axis] > 1 else 0 for axis in self.axes[1:]]
        shape = tuple(tensor.shape[axis] for axis in self.axes)
        return TensorArgument(tensor.address, shape, (1, *strides), tensor.dtype)


class Peers(NamedTuple):
    """Where each rank's copy of a tensor lies, in bytes from that of rank `own`; and where the switch has them all."""

    own: int
    offsets: tuple[int, ...]
    multicast: int | None


@dataclass(frozen=True)
class TensorArgument:
    """A tensor in a call. Strides are in elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    peers: Peers | None = field(default=None, kw_only=True)
    may_be_aligned: bool = field(default=True, kw_only=True)  # if not, no kernel is specialised on that

    @property
    def span(self) -> tuple[int, int]:
        """The address of its lowest byte, and of the one after its highest."""
        reaches = [(size - 1) * stride * self.dtype.size for size, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(min(reach, 0) for reach in reaches)
        return (self.address,) * 2 if 0 in self.shape else (low, low + sum(map(abs, reaches)) + self.dtype.size)

    def permuted(self, *axes: int) -> Self:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        kept = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *kept))


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


Argument = TensorArgument | bool | int | float | np.generic | None


NO_ARGUMENT = -1
OfArgument = Literal["number", "address", "size", "stride", "map", "rank", "offset", "multicast"]
OfLaunch = Literal["counters", "report", "time_limit", "first_wait", "timeline"]


@dataclass(frozen=True)
class Parameter:
    """One parameter of the compiled kernel: worked out from one argument of the call, or the launch's own."""

    name: str
    argument: int
    kind: OfArgument | OfLaunch
    dtype: DType
    axis: int = 0  # or, for an offset, the rank; for counters, which run of them
    tensor_map: TensorMap | None = None
    ranks: int = 0  # if there is a map for each rank's copy

    def value(self, arguments: list[Argument]) -> Any:
        argument = arguments[self.argument]
        if not isinstance(argument, TensorArgument):
            return argument
        if argument.peers and self.kind in ("rank", "offset", "multicast"):
            own, offsets, multicast = argument.peers
            return {"rank": own, "offset": offsets[self.axis], "multicast": multicast}[self.kind]
        if self.kind == "size":
            return argument.shape[self.axis]
        return argument.strides[self.axis] if self.kind == "stride" else argument.address


@dataclass(eq=False)
class Buffer:
    """A piece of shared memory, made of `copies` equal parts. The allocator sets `offset`."""

    name: str
    part_bytes: int
    alignment: int
    line: SourceLine | None
    copies: int = 1
    copies_are_stages: bool = False
    rings: int = 1  # among which the stages are divided, one for each group of a scope
    may_be_unfilled: bool = False  # the author has said that reading garbage from it does no harm
    has_ended: bool = False  # while tracing: its scope is over
    offset: int = 0

    @property
    def stride(self) -> int:
        return -(-self.part_bytes // self.alignment) * self.alignment

    @property
    def size(self) -> int:
        return self.stride * self.copies


@dataclass(eq=False)
class BlockBarriers:
    """A run of the block's 16 hardware barriers, one for each group of a scope. The allocator sets `first`."""

    count: int
    line: SourceLine | None
    first: int = 0
