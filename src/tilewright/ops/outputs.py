"""Checks on an array that an op is told to write to."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.errors import InvalidValueError
from tilewright.isa.resources import TensorArgument
from tilewright.ops import views
from tilewright.runtime import arrays


def check_output(name: str, tensor: TensorArgument, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise InvalidValueError(f"`{name}` has shape {tensor.shape}, but the product has {shape}.")
    if 0 not in shape and views.repeats_elements(tensor):
        raise InvalidValueError(f"`{name}` is a broadcast view: several of its elements lie at one address.")


def apart_from(out: Any, name: str, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs, with a copy in place of each that may share memory with `out`."""
    written = arrays.describe(out, name).tensor

    def kept(key: str, each: Any) -> Any:
        is_array = arrays.is_torch(each) or isinstance(each, np.ndarray)
        if not is_array or not views.may_overlap(written, arrays.describe(each, key).tensor):
            return each
        return each.clone() if arrays.is_torch(each) else each.copy()

    return {key: kept(key, each) for key, each in inputs.items()}


def needs_gradient(given: Iterable[Any]) -> bool:
    return any(getattr(each, "requires_grad", False) for each in given) and sys.modules["torch"].is_grad_enabled()
