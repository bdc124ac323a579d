"""Reshaping tensors for a kernel by their strides alone, whichever library they belong to."""

from __future__ import annotations

from dataclasses import replace

from tilewright.isa.resources import TensorArgument


def with_axis(tensor: TensorArgument, at: int) -> TensorArgument:
    """With an axis of size 1 put before axis `at`."""
    shape, strides = tensor.shape, tensor.strides
    return replace(tensor, shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))


def broadcast_to(tensor: TensorArgument, shape: tuple[int, ...]) -> TensorArgument:
    kept = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return replace(tensor, shape=shape, strides=(*[0] * (len(shape) - len(tensor.shape)), *kept))


def can_merge(tensor: TensorArgument, axis: int) -> bool:
    """Whether one stride walks both `axis` and the one after it."""
    outer, inner = tensor.shape[axis : axis + 2]
    return 1 in (outer, inner) or tensor.strides[axis] == inner * tensor.strides[axis + 1]


def merged(tensor: TensorArgument, axis: int) -> TensorArgument:
    shape, strides = list(tensor.shape), list(tensor.strides)
    del strides[axis + (shape[axis + 1] == 1)]
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def without_axis(tensor: TensorArgument, axis: int) -> TensorArgument:
    shape, strides = tensor.shape, tensor.strides
    return replace(tensor, shape=shape[:axis] + shape[axis + 1 :], strides=strides[:axis] + strides[axis + 1 :])


def may_overlap(a: TensorArgument, b: TensorArgument) -> bool:
    (a_low, a_high), (b_low, b_high) = a.span, b.span
    return max(a_low, b_low) < min(a_high, b_high)


def repeats_elements(tensor: TensorArgument) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
