"""`syrk`: a matrix times its own transpose, from the tiles of one triangle."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.dtypes import as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.gemm_finishes import TriangleFinish
from tilewright.kernels.gemm_schedules import Schedule, lower_triangle, triangle_count
from tilewright.kernels.gemm_steps import Step
from tilewright.ops import views
from tilewright.ops.gemm_plans import Product, plan_product
from tilewright.ops.matrix_product import RESULT_TYPES
from tilewright.ops.outputs import apart_from, check_output
from tilewright.ops.plans import Plan, run_planned


def syrk(
    a: Any, c: Any = None, *, alpha: float = 1.0, beta: float = 0.0, uplo: str = "full", out_dtype: object = None
) -> Any:
    """`alpha * a @ a.mT + beta * c`. A given `c` is updated in place, and returned."""
    given = {"a": a} if c is None else apart_from(c, "c", {"a": a})
    results = run_planned("syrk", _plan, given | {"c": c}, float(alpha), float(beta), uplo, out_dtype)
    return results[0] if c is None else c


def _plan(plan: Plan, given: dict[str, Any], alpha: float, beta: float, uplo: str, out_dtype: object) -> None:
    a, c = given.values()
    if not a.dtype.is_float or a.dtype not in RESULT_TYPES:
        raise InvalidTypeError(f"syrk takes float16, bfloat16, float32 or float64, not {a.dtype}.")
    if len(a.shape) < 2:
        raise InvalidValueError(f"syrk takes a matrix or a batch of them, not shape {a.shape}.")
    if uplo not in ("full", "lower", "upper"):
        raise InvalidValueError(f'uplo is "full", "lower" or "upper", not {uplo!r}.')
    if beta and not c:
        raise InvalidValueError(f"beta is {beta}, but there is no `c` for it to scale.")
    shape, allowed = (*a.shape[:-1], a.shape[-2]), RESULT_TYPES[a.dtype]
    dtype = as_dtype(out_dtype) if out_dtype is not None else c.dtype if c else allowed[0]
    if dtype not in allowed or (c and c.dtype is not dtype):
        raise InvalidTypeError(f"A product of {a.dtype} is {' or '.join(map(str, allowed))}, not {dtype}.")
    if c:
        check_output("c", c, shape)
    c = c or plan.result(shape, dtype)
    if not alpha:
        a = replace(a, shape=(*a.shape[:-1], 0))  # as in BLAS, it is then not read
    number = Step().sum_type(a.dtype).numpy.type
    product = Product(
        a,
        views.transposed(a),
        views.transposed(c) if uplo == "upper" else c,
        (number(alpha), number(beta) if beta else None),
        schedule=Schedule(lower_triangle, triangle_count),
        finish=TriangleFinish(mirrored=uplo == "full"),
    )
    plan_product(plan, product)
