"""`quantized_matmul`: checks the arguments, and gives the product its gradients."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.gemm.gradients import summed_to
from tilewright.kernels.quantized_gemm.packed_views import Description, PackedViews
from tilewright.kernels.quantized_gemm.packed_weights import PackedWeights
from tilewright.kernels.quantized_gemm.plans import (
    QuantizedProduct,
    as_matrix,
    plan_input_gradient,
    plan_quantized_product,
)
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_choice,
    check_tensors,
    differ,
    listed,
    without_data,
)
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned


def quantized_matmul(x: Any, packed: PackedWeights, *, bias: Any = None, batch_invariant: bool = False) -> Any:
    """`x @ weight.T + bias`, for float16 or bfloat16 `x` with any leading axes, and weights from `pack_weights`.

    With `batch_invariant`, the bits of a row depend neither on the other rows nor on how many there are.
    """
    if type(packed) is not PackedWeights:
        raise InvalidTypeError(f"`packed` must be what pack_weights gives, not {type(packed).__name__}.")
    return multiply(x, packed._arrays, packed._described, bias, batch_invariant)


def _checked_result(x: Any, bias: Any, described: tuple[Any, ...], is_invariant: Any) -> tuple[tuple[int, ...], DType]:
    check_tensors(x=x, **{} if bias is None else {"bias": bias})
    check_choice("batch_invariant", is_invariant, (False, True))
    description = Description(*described)
    n, k = description.rows, description.columns
    if x.dtype not in (dtypes.float16, dtypes.bfloat16):
        raise InvalidTypeError(f"quantized_matmul takes float16 or bfloat16 activations, not {x.dtype}.")
    if differ(x.shape[-1:], (k,)):
        raise InvalidValueError(f"`x` has shape {x.shape}, and weights of shape {(n, k)} need a last axis of {k}.")
    if bias and bias.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"`bias` is {listed(NARROW_RESULTS)}, not {bias.dtype}.")
    if bias and differ(bias.shape, (n,)):
        raise InvalidValueError(f"`bias` has an element for each of the weights' {n} rows, not shape {bias.shape}.")
    return (*x.shape[:-1], n), x.dtype


def _fake(x: Any, held: Any, described: tuple[Any, ...], bias: Any, is_invariant: bool) -> Any:
    given = without_data({"x": x, "bias": bias})
    return arrays.empty(x, *_checked_result(given["x"], given["bias"], described, is_invariant))


def _saved(result: Any, x: Any, held: Any, described: tuple[Any, ...], bias: Any, is_invariant: bool) -> Any:
    """Not `x`: frozen weights need no gradient, so it can be freed."""
    return SimpleNamespace(held=held, described=described, bias=bias, is_invariant=is_invariant)


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    return {
        "x": multiply_back(gradient, saved.held, saved.described, saved.is_invariant) if wanted.x else None,
        "bias": summed_to(saved.bias, gradient) if wanted.bias else None,
    }


@op(
    backward=_gradients,
    save=_saved,
    autocast={"x": "low", "bias": "low"},
    fake=_fake,
    flops=lambda result, x, **_: 2 * result.numel() * x.shape[-1],
    name="quantized_matmul",
)
def multiply(x: Any, held: tuple[Any, ...], described: tuple[Any, ...], bias: Any, is_invariant: bool) -> Any:
    given = _with_weights({"x": x, "bias": bias}, *held)
    return run_planned("quantized_matmul", plan_quantized_matmul, given, described, is_invariant)[0]


def _with_weights(given: dict[str, Any], words: Any, scales: Any, zeros: Any, factors: Any, order: Any) -> Any:
    return {**given, "words": words, "scales": scales, "zeros": zeros, "factors": factors, "order": order}


def plan_quantized_matmul(plan: Plan, given: dict[str, Any], described: tuple[Any, ...], is_invariant: bool) -> None:
    x, bias = given["x"], given["bias"]
    out = plan.result(*_checked_result(x, bias, described, is_invariant))
    if 0 not in out.shape:
        bias = bias and views.element_by_element(views.with_axis(bias, 0))
        product = QuantizedProduct(as_matrix(plan, x), PackedViews.of(given, described), bias, as_matrix(plan, out))
        plan_quantized_product(plan, product, is_invariant)


def _gradient_shape(gradient: Any, described: tuple[Any, ...]) -> tuple[int, ...]:
    return *gradient.shape[:-1], Description(*described).columns


@op(
    backward=lambda saved, wanted, again: {"gradient": multiply(again, saved[0], saved[1], None, saved[2])},
    save=lambda result, gradient, held, described, is_invariant: (held, described, is_invariant),
    fake=lambda gradient, described, **_: gradient.new_empty(_gradient_shape(gradient, described)),
    flops=lambda result, gradient, **_: 2 * result.numel() * gradient.shape[-1],
    name="quantized_matmul_backward",
)
def multiply_back(gradient: Any, held: tuple[Any, ...], described: tuple[Any, ...], is_invariant: bool) -> Any:
    """`gradient @ weight`."""
    given = _with_weights({"gradient": gradient}, *held)
    return run_planned("quantized_matmul", _plan_backward, given, described, is_invariant)[0]


def _plan_backward(plan: Plan, given: dict[str, Any], described: tuple[Any, ...], is_invariant: bool) -> None:
    gradient = given["gradient"]
    out = plan.result(_gradient_shape(gradient, described), gradient.dtype)
    if 0 not in out.shape:
        weights = PackedViews.of(given, described)
        plan_input_gradient(plan, as_matrix(plan, gradient), weights, as_matrix(plan, out), is_invariant)
