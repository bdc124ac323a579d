"""Checks that the ops share. They also run on the tensors of torch's tracers, whose sizes may be symbols."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.runtime import arrays
from tilewright.runtime.planning.plans import View
from tilewright.symbols import calculated

QUANTIZED = (*dtypes.FP8, dtypes.float4_e2m1fn_x2)
NARROW_RESULTS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
RESULT_TYPES: dict[DType, tuple[DType, ...]] = {  # of a product, by the operands' type; the default first
    dtypes.float16: NARROW_RESULTS,
    dtypes.bfloat16: (dtypes.bfloat16, dtypes.float16, dtypes.float32),
    dtypes.float32: (dtypes.float32,),
    dtypes.float64: (dtypes.float64,),
    dtypes.int8: (dtypes.int32,),
}


def listed(choices: Iterable[object], conjunction: str = "or") -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def check_tensors(**given: object) -> None:
    for name, each in given.items():
        if not isinstance(each, View):
            raise arrays.no_array(name, each)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InvalidValueError(f"{name} is {listed(map(repr, choices))}, not {value!r}.")


def is_symbol(number: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(number, torch.SymInt | torch.SymFloat)


def surely(condition: Any) -> bool:
    """False if it turns on a size that depends on data. The real call then checks again, with real sizes."""
    if isinstance(condition, (bool, np.bool_)):  # torch 2.9 cannot trace a union
        return bool(condition)
    return bool(sys.modules["torch.fx.experimental.symbolic_shapes"].guard_or_false(condition))


def differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) != len(other) or any(surely(n != m) for n, m in zip(shape, other, strict=True))


def as_float(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, Real):
        if is_symbol(value):
            return value  # type: ignore[no-any-return]
        raise InvalidTypeError(f"{name} must be a real number, not {value.__class__.__name__}.")
    return calculated(float, value)


def result_type(out_dtype: object, out: View | None, out_name: str, default: DType) -> DType:
    dtype = as_dtype(out_dtype) if out_dtype is not None else out.dtype if out else default
    if out and out.dtype is not dtype:
        raise InvalidTypeError(f"`{out_name}` is {out.dtype}, but out_dtype is {dtype}.")
    return dtype


def check_product_type(operand: DType, result: DType) -> None:
    if result not in RESULT_TYPES[operand]:
        raise InvalidTypeError(f"A product of {operand} is {listed(RESULT_TYPES[operand])}, not {result}.")


def broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and not any(surely(n != 1) and surely(n != m) for n, m in pairs)


def without_data(given: dict[str, Any]) -> dict[str, Any]:
    """With a view in place of each tensor, for checking a call whose tensors have no data."""
    return {
        name: View(0, tuple(x.shape), x.stride(), as_dtype(x.dtype), 0) if arrays.is_torch(x) else x
        for name, x in given.items()
    }


def records_gradients() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def no_second_derivative(what: str) -> Callable[[Any, Any, Any], dict[str, Any]]:
    """The `backward` of an op's backward op."""

    def refuse(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
        raise UnsupportedError(f"{what} has no second derivative.")

    return refuse


def refuse_gradients(what: str, given: dict[str, Any]) -> None:
    for name, each in given.items():
        if getattr(each, "requires_grad", False):
            raise UnsupportedError(
                f"`{name}` requires a gradient, and {what} has none.",
                "Detach it, use torch.no_grad(), or call this inside a tw.op that has a backward pass of its own.",
            )
