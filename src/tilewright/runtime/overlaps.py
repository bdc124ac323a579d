"""Which of a call's tensors share memory. The compiler reorders loads and stores only between those that do not."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.ir.program import Overlaps
from tilewright.isa.resources import Argument, TensorArgument
from tilewright.symbols import calculated, holds

_MOST_WORK: Any = 10_000  # in NumPy's search for a common element, which takes a few steps for slices and transposes
_ANY_ADDRESS = 1 << 62


def overlaps_among(arguments: Sequence[Argument], written: Collection[int]) -> Overlaps:
    """It tells only of overlaps with a written tensor. Addresses and sizes may be symbols."""
    tensors = [(number, each) for number, each in enumerate(arguments) if isinstance(each, TensorArgument)]
    spans, found = [each.span for _, each in tensors], []
    for i, (first, a) in enumerate(tensors):
        for j, (second, b) in enumerate(tensors[:i]):
            # One guard, whichever of them lies first.
            if (first in written or second in written) and holds("{0} < {3} and {2} < {1}", *spans[i], *spans[j]):
                sizes = len(a.shape), a.dtype.size, b.dtype.size, *a.shape, *a.strides, *b.shape, *b.strides
                if 0 not in a.shape + b.shape and calculated(_meet_at, b.address - a.address, *sizes):
                    found.append((second, first))
    return tuple(found)


def share_memory(a: TensorArgument, b: TensorArgument) -> bool:
    return bool(overlaps_among([a, b], [0]))


def overlaps_itself(tensor: TensorArgument) -> bool:
    """Whether two of its elements lie at one address."""
    axes = sorted((abs(stride), size) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1)
    strides, shape = tuple(stride for stride, _ in axes), tuple(size for _, size in axes)
    if all(stride >= inner * size for (inner, size), (stride, _) in pairwise([(1, 1), *axes])):
        return False
    # Two such elements differ along some last axis. Moved together, one of them is at the start of that axis.
    return 0 not in tensor.shape and any(
        _meet((shape[:axis], strides[:axis], 1), ((*shape[:axis], size - 1), strides[: axis + 1], 1), stride)
        for axis, (stride, size) in enumerate(axes)
    )


_Bytes = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, its strides and an element's size


def _meet_at(distance: int, rank: int, size: int, other_size: int, *sides: int) -> bool:
    def in_bytes(both: tuple[int, ...], element: int) -> _Bytes:
        return both[: len(both) // 2], tuple(stride * element for stride in both[len(both) // 2 :]), element

    return _meet(in_bytes(sides[: 2 * rank], size), in_bytes(sides[2 * rank :], other_size), distance)


@lru_cache(maxsize=1024)
def _meet(a: _Bytes, b: _Bytes, distance: int) -> bool:
    try:
        return bool(np.shares_memory(_array(a, _ANY_ADDRESS), _array(b, _ANY_ADDRESS + distance), max_work=_MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _array(layout: _Bytes, address: int) -> Any:
    """It is never read."""
    shape, strides, size = layout
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{size}", "data": (address, True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
