"""Checks on an array that an op is told to write to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.errors import InvalidValueError
from tilewright.isa.resources import TensorArgument
from tilewright.runtime import arrays
from tilewright.runtime.dlpack import is_immutable
from tilewright.runtime.overlaps import overlaps_itself, share_memory
from tilewright.runtime.planning.arguments import differ, is_symbol


def check_output(name: str, tensor: TensorArgument, shape: tuple[int, ...]) -> None:
    if differ(tensor.shape, shape):
        raise InvalidValueError(f"`{name}` has shape {tensor.shape}, but the product has {shape}.")
    if not any(map(is_symbol, tensor.shape + tensor.strides)) and overlaps_itself(tensor):
        raise InvalidValueError(
            f"`{name}` is a broadcast view, or overlaps itself: several of its elements lie at one address."
        )


def apart_from(out: Any, name: str, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs, with a copy in place of each that may share memory with `out`."""
    if _in_other_storages(out, inputs.values()):
        return inputs
    if is_immutable(out):
        raise InvalidValueError(
            f"`{name}` is a JAX array, and JAX relies on its arrays never changing.", "Let the op make its result."
        )
    written = arrays.describe(out, name).tensor

    def kept(key: str, each: Any) -> Any:
        is_array = arrays.is_torch(each) or isinstance(each, np.ndarray) or arrays.is_foreign(each)
        if not is_array or not share_memory(written, arrays.describe(each, key).tensor):
            return each
        return each.clone() if arrays.is_torch(each) else each.copy()

    return {key: kept(key, each) for key, each in inputs.items()}


def may_overlap(**pair: Any) -> bool:
    first, second = pair.values()
    if _in_other_storages(first, [second]):
        return False
    return share_memory(*(arrays.describe(array, name).tensor for name, array in pair.items()))


def _in_other_storages(out: Any, inputs: Iterable[Any]) -> bool:
    """A quick answer for the usual call."""
    try:
        written = out.untyped_storage()
        start = written.data_ptr()
        for each in inputs:
            if each is not None and type(each) is not float:
                read = each.untyped_storage()
                if -read.nbytes() < read.data_ptr() - start < written.nbytes():
                    return False
    except (AttributeError, RuntimeError):  # not a strided torch tensor
        return False
    return True
