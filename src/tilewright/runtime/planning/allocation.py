"""The arrays that a plan allocates, in the library of the call's first array."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright.dtypes import DType
from tilewright.runtime import arrays
from tilewright.runtime.dlpack import Borrowed
from tilewright.runtime.replays import Script


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    order: tuple[int, ...]

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> "Allocation":
        strides, stride = [0] * len(shape), 1
        order = tuple(range(len(shape)) if order is None else order)
        for axis in reversed(order):
            strides[axis], stride = stride, stride * (shape[axis] or 1)  # as torch has them
        return cls(tuple(shape), tuple(strides), dtype, order)

    def state(self, script: Script, name: str, like: Any) -> int:
        """Makes the variable of that name such an array, and gives its address."""
        shape = f"({'{}, ' * len(self.shape)})"
        if arrays.is_torch(like) and like.is_cuda:
            torch, device = sys.modules["torch"], like.get_device()
            usual = partial(_strided, device=device)
            # Inductor's function takes half the time of torch's public ones, but knows only the current device.
            quick, is_current = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", usual), f"{{}}() == {device}"
            given = quick, torch._C._cuda_getDevice, usual, *self.shape, *self.strides, getattr(torch, self.dtype.name)
            script.state(f"{name} = ({{}} if {is_current} else {{}})({shape}, {shape}, {{}})", *given)
        else:
            script.state(f"{name} = {{}}(held[0], {shape}, {{}}, {{}})", _empty, *self.shape, self.dtype, self.order)
        pointer = "data_ptr()" if arrays.is_torch(like) or isinstance(like, Borrowed) else "ctypes.data"
        script.state(f"{name}_address = {name}.{pointer}")
        return script.variable(f"{name}_address")  # type: ignore[no-any-return]


def _strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, device: int) -> Any:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=device)


def _empty(like: Any, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...]) -> Any:
    axes = None if list(order) == sorted(order) else tuple(map(order.index, range(len(order))))
    shape = tuple(shape[axis] for axis in order)
    if isinstance(like, Borrowed):
        return like.empty(shape, dtype, axes)
    array = arrays.empty(like, shape, dtype)
    if axes is None:
        return array
    # Detached, it is no view to autograd.
    return array.permute(axes).detach() if arrays.is_torch(like) else array.transpose(axes)
