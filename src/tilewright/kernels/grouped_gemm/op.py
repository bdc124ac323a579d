"""`grouped_matmul`: its checks, its gradients, and the operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.repacking import fill
from tilewright.kernels.gemm.steps import SCALE_BLOCK, PromotedStep
from tilewright.kernels.grouped_gemm import plans
from tilewright.kernels.quantized_gemm.formats import PANEL_ROWS
from tilewright.kernels.quantized_gemm.packed_views import ARRAYS, Description, PackedViews
from tilewright.kernels.quantized_gemm.packed_weights import PackedWeights
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_tensors,
    differ,
    listed,
    refuse_gradients,
    surely,
    without_data,
)
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

Result = tuple[tuple[int, ...], DType]
_WHOLE_GROUP = 2**30  # the height of a tile, where only the bounds are wanted


def grouped_matmul(
    a: Any, b: Any, offsets: Any, *, scale_a: Any = None, scale_b: Any = None, out_dtype: object = None
) -> Any:
    """Rows `offsets[g]` up to `offsets[g + 1]` of `a`, which is `[rows, k]`, times `b[g]`, of `[groups, k, n]`.

    Rows in no group give zeros. fp8 operands need float32 scales: `scale_a` has one for each 128 elements of a row,
    and `scale_b` one for each 128 x 128 of a matrix. `b` may also be what `pack_weights` made of `[groups * n, k]`.
    """
    if type(b) is PackedWeights:
        if not (scale_a is None and scale_b is None and out_dtype is None):
            raise InvalidValueError("Packed weights have their own scales, and their product has the type of `a`.")
        return multiply_packed(a, b._arrays, b._described, offsets)
    if scale_a is None and scale_b is None:
        return multiply(a, b, offsets, out_dtype)
    return multiply_scaled(a, b, offsets, scale_a, scale_b, out_dtype)


def _group_count(offsets: View) -> int:
    if offsets.dtype not in (dtypes.int32, dtypes.int64):
        raise InvalidTypeError(f"`offsets` is int32 or int64, not {offsets.dtype}.")
    if len(offsets.shape) != 1 or surely(offsets.shape[0] == 0):
        raise InvalidValueError(f"`offsets` has shape [groups + 1], not {offsets.shape}.")
    return offsets.shape[0] - 1


def _checked_result(given: dict[str, Any], out_dtype: object) -> Result:
    check_tensors(**given)
    a, b, offsets, *scales = given.values()
    if len(a.shape) != 2 or len(b.shape) != 3 or surely(a.shape[1] != b.shape[1]):
        raise InvalidValueError(f"grouped_matmul multiplies [rows, k] by [groups, k, n], not {a.shape} by {b.shape}.")
    if surely(_group_count(offsets) != b.shape[0]):
        raise InvalidValueError(
            f"`b` has {b.shape[0]} groups, so `offsets` has {b.shape[0] + 1} elements, not {offsets.shape[0]}.",
            "The first says where group 0 starts, which is usually 0.",
        )
    if scales:
        _check_scales(given)
    elif a.dtype is not b.dtype or a.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(
            f"grouped_matmul takes two operands of one type ({listed(NARROW_RESULTS)}), not {a.dtype} and {b.dtype}.",
            "fp8 needs scale_a and scale_b." if a.dtype in dtypes.FP8 else "",
        )
    dtype = as_dtype(out_dtype) if out_dtype is not None else dtypes.bfloat16 if scales else a.dtype
    if dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"The out_dtype of grouped_matmul is {listed(NARROW_RESULTS)}, not {dtype}.")
    return (a.shape[0], b.shape[2]), dtype


def _check_scales(given: dict[str, Any]) -> None:
    a, b = given["a"], given["b"]
    if a.dtype not in dtypes.FP8 or b.dtype not in dtypes.FP8:
        raise InvalidTypeError(f"Scales go with two fp8 operands, not {a.dtype} and {b.dtype}.")
    blocks = (a.shape[1] + SCALE_BLOCK - 1) // SCALE_BLOCK
    across = (b.shape[2] + SCALE_BLOCK - 1) // SCALE_BLOCK
    for name, shape in (("scale_a", (a.shape[0], blocks)), ("scale_b", (b.shape[0], blocks, across))):
        if given[name].dtype is not dtypes.float32:
            raise InvalidTypeError(f"`{name}` must be float32, not {given[name].dtype}.")
        if differ(given[name].shape, shape):
            raise InvalidValueError(f"`{name}` has shape {given[name].shape}; for these operands it has {shape}.")


def plan_grouped_matmul(plan: Plan, given: dict[str, Any], out_dtype: object = None) -> None:
    out = plan.result(*_checked_result(given, out_dtype))
    a, b, offsets, *scales = given.values()
    if scales:
        plans.plan_grouped_product(plan, a, b, offsets, out, tuple(scales), PromotedStep(scale_spans=(1, SCALE_BLOCK)))
    else:
        plans.plan_grouped_product(plan, a, b, offsets, out)


def _fake(out_dtype: object, **given: Any) -> Any:
    return arrays.empty(given["a"], *_checked_result(without_data(given), out_dtype))


def _flops(result: Any, a: Any, **_: Any) -> Any:
    return 2 * result.numel() * a.shape[1]


def is_column_major(matrices: Any) -> bool:
    """Of a torch tensor. Its gradient should be so too, or autograd copies that."""
    return surely(matrices.stride(1) == 1) and not surely(matrices.stride(2) == 1)


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    a, b, offsets, gradient = saved.a, saved.b, saved.offsets, gradient.to(saved.a.dtype)
    found = {"a": multiply(gradient, b.mT, offsets, None)} if wanted.a else {}
    if wanted.b:
        flips = is_column_major(b)
        found["b"] = outer_products(gradient, a, offsets).mT if flips else outer_products(a, gradient, offsets)
    return found


@op(backward=_gradients, autocast={"a": "low", "b": "low"}, fake=_fake, flops=_flops, name="grouped_matmul")
def multiply(a: Any, b: Any, offsets: Any, out_dtype: object) -> Any:
    return run_planned("grouped_matmul", plan_grouped_matmul, {"a": a, "b": b, "offsets": offsets}, out_dtype)[0]


@op(
    decompose=lambda **given: refuse_gradients("grouped_matmul in fp8", given),
    fake=_fake,
    flops=_flops,
    name="scaled_grouped_matmul",
)
def multiply_scaled(a: Any, b: Any, offsets: Any, scale_a: Any, scale_b: Any, out_dtype: object) -> Any:
    given = {"a": a, "b": b, "offsets": offsets, "scale_a": scale_a, "scale_b": scale_b}
    return run_planned("grouped_matmul", plan_grouped_matmul, given, out_dtype)[0]


def _outer_spec(given: dict[str, Any]) -> TensorSpec:
    a, b, offsets = given.values()
    return TensorSpec((offsets.shape[0] - 1, a.shape[1], b.shape[1]), a.dtype)


def plan_matrix_gradient(plan: Plan, given: dict[str, Any]) -> None:
    (a, b, offsets), out = given.values(), plan.result(*_outer_spec(given))
    if 0 in (*a.shape, *out.shape):
        return fill(plan, out)
    bounds = plans.listed_tiles(plan, offsets, a.shape[0], _WHOLE_GROUP).bounds
    return plans.plan_outer_products(plan, bounds, plans.ordered_by_size(plan, bounds), a, b, out)


def _outer_gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    return {
        "a": multiply(saved.b, gradient.mT, saved.offsets, None) if wanted.a else None,
        "b": multiply(saved.a, gradient, saved.offsets, None) if wanted.b else None,
    }


@op(
    backward=_outer_gradients,
    fake=lambda **given: fakes(given["a"], [_outer_spec(without_data(given))])[0],
    flops=lambda result, a, b, **_: 2 * a.numel() * b.shape[1],
    name="grouped_matmul_backward",
)
def outer_products(a: Any, b: Any, offsets: Any) -> Any:
    """`a[rows].T @ b[rows]` for each group."""
    return run_planned("grouped_matmul", plan_matrix_gradient, {"a": a, "b": b, "offsets": offsets})[0]


def _checked_packed_result(a: View, offsets: View, described: tuple[Any, ...]) -> Result:
    check_tensors(a=a, offsets=offsets)
    description, groups = Description(*described), _group_count(offsets)
    if a.dtype not in (dtypes.float16, dtypes.bfloat16):
        raise InvalidTypeError(f"Beside packed weights, `a` is float16 or bfloat16, not {a.dtype}.")
    if differ(a.shape[1:], (description.columns,)):
        raise InvalidValueError(f"`a` has shape {a.shape}, and these weights need [rows, {description.columns}].")
    if surely(groups == 0) or surely(description.rows % (groups * PANEL_ROWS) != 0):
        raise InvalidValueError(
            f"The weights' {description.rows} rows are not {groups} groups, each of a multiple of {PANEL_ROWS}.",
            "Pad each group's matrix with rows before packing.",
        )
    return (a.shape[0], description.rows // groups), a.dtype


def plan_packed_grouped_matmul(plan: Plan, given: dict[str, Any], described: tuple[Any, ...]) -> None:
    out = plan.result(*_checked_packed_result(given["a"], given["offsets"], described))
    plans.plan_packed_product(plan, given["a"], PackedViews.of(given, described), given["offsets"], out)


def _fake_packed(held: Any, described: tuple[Any, ...], **given: Any) -> Any:
    return arrays.empty(given["a"], *_checked_packed_result(**without_data(given), described=described))


def _packed_gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    matrices = PackedWeights(saved.held, saved.described).dequantize(gradient.dtype)
    by_group = matrices.unflatten(0, (saved.offsets.shape[0] - 1, gradient.shape[1]))
    return {"a": multiply(gradient, by_group, saved.offsets, None)}


@op(
    backward=_packed_gradients,
    save=lambda result, a, **others: SimpleNamespace(**others),
    autocast={"a": "low"},
    fake=_fake_packed,
    flops=_flops,
    name="quantized_grouped_matmul",
)
def multiply_packed(a: Any, held: tuple[Any, ...], described: tuple[Any, ...], offsets: Any) -> Any:
    given = {"a": a, "offsets": offsets} | dict(zip(ARRAYS, held, strict=True))
    return run_planned("grouped_matmul", plan_packed_grouped_matmul, given, described)[0]
