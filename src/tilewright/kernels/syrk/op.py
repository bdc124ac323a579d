"""`syrk`: a matrix times its own transpose, from the tiles of one triangle."""

from dataclasses import replace
from typing import Any

from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.gemm.epilogues import TriangleEpilogue
from tilewright.kernels.gemm.op import check_precision, product_flops
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.kernels.gemm.steps import Step
from tilewright.kernels.gemm.tile_scheduler import Schedule, lower_triangle, triangle_count
from tilewright.kernels.syrk.gradients import syrk_backward, syrk_saved
from tilewright.kernels.syrk.triangles import clear_upper
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import arguments, views
from tilewright.runtime.planning.arguments import RESULT_TYPES, as_float, check_choice, check_tensors
from tilewright.runtime.planning.outputs import apart_from, check_output
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.symbols import calculated


def _fake(a: Any, c: Any, uplo: Any, out_dtype: object, precision: str, **_: Any) -> Any:
    shape, dtype = _checked_result(arguments.without_data({"a": a, "c": c}), uplo, out_dtype, precision)
    return arrays.empty(a, shape, dtype) if c is None else c


@op(backward=syrk_backward, save=syrk_saved, fake=lambda c, **_: c.new_empty(c.shape), flops=product_flops)
def syrk_on_copy(a: Any, c: Any, alpha: float, beta: float, uplo: str, out_dtype: object, precision: str) -> Any:
    copy = c.new_empty(c.shape).copy_(c)
    return syrk.__wrapped__(a, copy, alpha=alpha, beta=beta, uplo=uplo, out_dtype=out_dtype, precision=precision)


def _in_steps(a: Any, c: Any, **settings: Any) -> Any:
    """torch's `copy_` tells autograd about the change to `c`, and to whatever `c` is a view of."""
    if not (arrays.is_torch(a) and arrays.is_torch(c)):
        return NotImplemented
    _fake(a, c, **settings)
    if any(each is not None and each.is_leaf and each.requires_grad for each in (c, c._base)):
        raise InvalidValueError(
            "syrk updates `c` in place, and it is a leaf that requires a gradient, or a view of one.", "Pass c.clone()."
        )
    return c.copy_(syrk_on_copy(a, c, **settings))


@op(
    backward=syrk_backward,
    save=syrk_saved,
    decompose=_in_steps,
    autocast={"a": "low"},
    mutates="c",
    fake=_fake,
    flops=product_flops,
)
def syrk(
    a: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    uplo: str = "full",
    out_dtype: object = None,
    precision: str = "ieee",
) -> Any:
    """`alpha * a @ a.mT + beta * c`. A given `c` is updated in place, and returned.

    "lower" and "upper" write that triangle alone; the other is zero in a new result. "full" reads `c`'s lower one.
    With `precision="split"`, float32 is multiplied on tensor cores, as accurately as by default.
    """
    given = {"a": a} if c is None else apart_from(c, "c", {"a": a})
    numbers = as_float("alpha", alpha), as_float("beta", beta)
    results = run_planned("syrk", plan_syrk, given | {"c": c}, *numbers, uplo, out_dtype, precision)
    return results[0] if c is None else c


def plan_syrk(
    plan: Plan,
    given: dict[str, Any],
    alpha: float = 1.0,
    beta: float = 0.0,
    uplo: str = "full",
    out_dtype: object = None,
    precision: str = "ieee",
) -> None:
    shape, dtype = _checked_result(given, uplo, out_dtype, precision)
    a, c = given.values()
    if beta and not c:
        raise InvalidValueError(f"beta is {beta}, but there is no `c` for it to scale.")
    result = c or plan.result(shape, dtype)
    lower = views.transposed(result) if uplo == "upper" else result
    if not c and uplo != "full" and 0 not in shape:
        plan.launch(clear_upper, lower)
    if not alpha:
        a = replace(a, shape=(*a.shape[:-1], 0))  # as in BLAS, it is then not read
    number = Step().sum_type(a.dtype).numpy.type
    product = Product(
        a,
        views.transposed(a),
        lower,
        (calculated(number, alpha), calculated(number, beta) if beta else None),
        schedule=Schedule(lower_triangle, triangle_count),
        epilogue=TriangleEpilogue(mirrored=uplo == "full"),
    )
    plan_product(plan, product, may_split=precision == "split")


def _checked_result(
    given: dict[str, Any], uplo: object, out_dtype: object, precision: str
) -> tuple[tuple[int, ...], DType]:
    a, c = given.values()
    check_tensors(a=a, **({} if c is None else {"c": c}))
    if not a.dtype.is_float or a.dtype not in RESULT_TYPES:
        raise InvalidTypeError(f"syrk takes float16, bfloat16, float32 or float64, not {a.dtype}.")
    if len(a.shape) < 2:
        raise InvalidValueError(f"syrk takes a matrix or a batch of them, not shape {a.shape}.")
    check_choice("uplo", uplo, ("full", "lower", "upper"))
    check_choice("precision", precision, ("ieee", "split"))
    check_precision(precision, a.dtype)
    shape, dtype = (*a.shape[:-1], a.shape[-2]), arguments.result_type(out_dtype, c, "c", a.dtype)
    arguments.check_product_type(a.dtype, dtype)
    if c:
        check_output("c", c, shape)
    return shape, dtype
