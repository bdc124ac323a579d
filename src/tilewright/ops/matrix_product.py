"""`matmul`: checks the arguments, and shapes them for the GEMM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels import gemm_finishes
from tilewright.kernels.gemm_finishes import Epilogue
from tilewright.kernels.gemm_schedules import Schedule
from tilewright.kernels.gemm_steps import Step
from tilewright.ops import views
from tilewright.ops.gemm_plans import Product, plan_product
from tilewright.ops.outputs import apart_from, check_output, needs_gradient
from tilewright.ops.plans import Plan, View, run_planned

NARROW_RESULTS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
RESULT_TYPES = {  # by the operands' type, the default first
    dtypes.float16: NARROW_RESULTS,
    dtypes.bfloat16: (dtypes.bfloat16, dtypes.float16, dtypes.float32),
    dtypes.float32: (dtypes.float32,),
    dtypes.float64: (dtypes.float64,),
    dtypes.int8: (dtypes.int32,),
}
ACTIVATIONS = {"relu": gemm_finishes.relu, "gelu": gemm_finishes.gelu, "silu": gemm_finishes.silu}


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: object = None,
    out: Any = None,
    precision: str = "ieee",
    epilogue: Epilogue | None = None,
    epilogue_inputs: Sequence[Any] = (),
    schedule: Callable[..., Any] | None = None,
) -> Any:
    """`epilogue(activation(a @ b + bias), *epilogue_inputs)`, with `a @ b` as `torch.matmul` does it."""
    given = {"a": a, "b": b, "bias": bias}
    for number, each in enumerate(epilogue_inputs):
        given[f"epilogue_inputs[{number}]"] = each
    if needs_gradient(given.values()):
        from tilewright.ops.gradients import matmul_with_gradients  # needs torch

        return matmul_with_gradients(a, b, out_dtype, out)
    if out is not None:
        given = apart_from(out, "out", given)
    given["out"] = out
    results = run_planned("matmul", _plan, given, activation, out_dtype, precision, epilogue, schedule)
    return results[0] if out is None else out


def _plan(
    plan: Plan,
    given: dict[str, Any],
    activation: str | None,
    out_dtype: object,
    precision: Any,
    epilogue: Epilogue | None,
    schedule: Callable[..., Any] | None,
) -> None:
    a, b, bias, *inputs, out = given.values()
    shape, dtype = _result_shape(a.shape, b.shape), _result_type(a, b, out_dtype, out, epilogue is not None)
    if precision not in ("ieee", "tf32"):
        raise InvalidValueError(f'precision is "ieee" or "tf32", not {precision!r}.')
    if activation is not None and (activation not in ACTIVATIONS or not (a.dtype.is_float or activation == "relu")):
        raise InvalidValueError(f"activation is relu, or for floats gelu or silu; got {activation!r} for {a.dtype}.")
    if inputs and not epilogue:
        raise InvalidValueError("There are epilogue_inputs, but no epilogue to take them.")
    if out:
        check_output("out", out, shape)

    def as_matrices(x: Any, name: str = "") -> Any:
        if not isinstance(x, View):
            return x
        if len(x.shape) > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
            raise InvalidValueError(
                f"`{name}` has shape {x.shape}, which does not broadcast to the product's, {shape}."
            )
        x = views.broadcast_to(x, shape)
        x = views.with_axis(x, len(x.shape)) if len(b.shape) == 1 else x
        return views.with_axis(x, len(x.shape) - 1) if len(a.shape) == 1 else x

    epilogues: list[tuple[Epilogue, tuple[Any, ...]]] = []
    if bias is not None:
        epilogues.append((gemm_finishes.add, (as_matrices(bias, "bias"),)))
    if activation:
        epilogues.append((ACTIVATIONS[activation], ()))
    if epilogue:
        epilogues.append((epilogue, tuple(map(as_matrices, inputs, list(given)[3:]))))
    plan.runs_users_code = bool(epilogue or schedule)
    product = Product.with_epilogues(
        views.with_axis(a, 0) if len(a.shape) == 1 else a,
        views.with_axis(b, 1) if len(b.shape) == 1 else b,
        as_matrices(out or plan.result(shape, dtype)),
        epilogues,
        schedule=Schedule(schedule) if schedule else Schedule(),
        step=Step(precision if a.dtype is dtypes.float32 else "ieee"),
    )
    plan_product(plan, product)


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise InvalidValueError(f"matmul needs at least one axis in each operand; the shapes are {a} and {b}.")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise InvalidValueError(f"matmul cannot multiply {a} by {b}: `a` has {a[-1]} columns and `b` has {depth} rows.")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise InvalidValueError(f"The batch axes of {a} and {b} do not broadcast.") from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _result_type(a: View, b: View, out_dtype: object, out: View | None, has_epilogue: bool) -> DType:
    if a.dtype is not b.dtype or a.dtype not in RESULT_TYPES:
        types = ", ".join(map(str, RESULT_TYPES))
        raise InvalidTypeError(f"matmul takes two operands of one type ({types}), not {a.dtype} and {b.dtype}.")
    allowed = RESULT_TYPES[a.dtype]
    dtype = as_dtype(out_dtype) if out_dtype is not None else out.dtype if out else allowed[0]
    if out and out.dtype is not dtype:
        raise InvalidTypeError(f"`out` is {out.dtype}, but out_dtype is {dtype}.")
    if dtype not in allowed and not has_epilogue:
        raise InvalidTypeError(f"A product of {a.dtype} is {' or '.join(map(str, allowed))}, not {dtype}.")
    return dtype
