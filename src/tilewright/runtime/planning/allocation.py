"""The arrays that a plan allocates, in the library of the call's first array."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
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
            allocate = _on_gpu(like.get_device(), getattr(sys.modules["torch"], self.dtype.name))
            script.state(f"{name} = {{}}({shape}, {shape})", allocate, *self.shape, *self.strides)
        else:
            script.state(f"{name} = {{}}(held[0], {shape}, {{}}, {{}})", _empty, *self.shape, self.dtype, self.order)
        pointer = "data_ptr()" if arrays.is_torch(like) or isinstance(like, Borrowed) else "ctypes.data"
        script.state(f"{name}_address = {name}.{pointer}")
        return script.variable(f"{name}_address")  # type: ignore[no-any-return]


@cache
def _on_gpu(device: int, dtype: Any) -> Callable[[tuple[int, ...], tuple[int, ...]], Any]:
    """Inductor's function takes half the time of torch's public ones."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    current_device = torch._C._cuda_getDevice

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if quick and current_device() == device:
            return quick(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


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
