"""Reshaping tensors for a kernel by their strides alone, whichever library they belong to."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from tilewright.isa.resources import TensorArgument

T = TypeVar("T", bound=TensorArgument)


def with_axis(tensor: T, at: int) -> T:
    """With an axis of size 1 put before axis `at`."""
    shape, strides = tensor.shape, tensor.strides
    return replace(tensor, shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))


def element_by_element(tensor: T) -> T:
    """For one that a kernel reads or writes so, whose alignment then needs no kernel of its own."""
    return replace(tensor, may_be_aligned=False)


def without_repeats(tensor: T, axes: Iterable[int]) -> T:
    """With size 1 along those of `axes` that it is broadcast along."""
    shape = list(tensor.shape)
    for axis in axes:
        shape[axis] = shape[axis] if tensor.strides[axis] else min(shape[axis], 1)
    return replace(tensor, shape=tuple(shape))


def transposed(tensor: T) -> T:
    """The last two axes swapped."""
    shape, strides = tensor.shape, tensor.strides
    return replace(tensor, shape=shape[:-2] + shape[:-3:-1], strides=strides[:-2] + strides[:-3:-1])


def can_merge(tensor: TensorArgument, axis: int) -> bool:
    """Whether one stride walks both `axis` and the one after it."""
    outer, inner = tensor.shape[axis : axis + 2]
    return 1 in (outer, inner) or tensor.strides[axis] == inner * tensor.strides[axis + 1]


def merged(tensor: T, axis: int) -> T:
    shape, strides = list(tensor.shape), list(tensor.strides)
    del strides[axis + (shape[axis + 1] == 1)]
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def without_axis(tensor: T, axis: int) -> T:
    shape, strides = tensor.shape, tensor.strides
    return replace(tensor, shape=shape[:axis] + shape[axis + 1 :], strides=strides[:axis] + strides[axis + 1 :])


def indexed(tensor: T, index: int) -> T:
    """`tensor[index]`."""
    return replace(without_axis(tensor, 0), address=tensor.address + index * tensor.strides[0] * tensor.dtype.size)


def split(tensor: T, axis: int, inner: int) -> T:
    """With that axis as two, of which the second has size `inner`."""
    shape, strides = list(tensor.shape), list(tensor.strides)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    strides[axis : axis + 1] = strides[axis] * inner, strides[axis]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def columns(tensor: T, start: int, stop: int) -> T:
    """A slice of the last axis."""
    address = tensor.address + start * tensor.strides[-1] * tensor.dtype.size
    return replace(tensor, address=address, shape=(*tensor.shape[:-1], min(stop, tensor.shape[-1]) - start))


def narrowed(tensor: T, axis: int, start: int, length: int) -> T:
    """A slice of that axis, which must lie within it."""
    address = tensor.address + start * tensor.strides[axis] * tensor.dtype.size
    return replace(tensor, address=address, shape=(*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
