"""`fp8_linear`: its checks, its plans, and the two operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.layers import as_rows, check_layer, with_gradients, with_leading_axes
from tilewright.kernels.common.repacking import fill
from tilewright.kernels.fp8_linear.operands import (
    Operand,
    already_rounded,
    by_name,
    operand_specs,
    plan_fp8_product,
    quantized,
    quantized_tokens,
)
from tilewright.kernels.gemm.gradients import summed_to
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_tensors,
    differ,
    listed,
    no_second_derivative,
    without_data,
)
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes


def fp8_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`, where this product and both of its gradients' are in e4m3, and are summed in float32.

    `x` is `[..., in]` and `weight` is `[out, in]`. Each block of up to 128 x 128 elements has a scale of its own.
    """
    return linear_of_rounded(x, weight, bias, ())


def linear_of_rounded(x: Any, weight: Any, bias: Any, rounded: tuple[Any, ...]) -> Any:
    """`rounded` is empty, or what `plan_norm_for_fp8` has made of `x`."""
    keeps = bool(with_gradients(weight=weight))
    rounded = rounded if rounded[2:] or not keeps else ()
    return with_leading_axes(linear_forward(as_rows(x), weight, bias, keeps and not rounded, rounded)[0], x)


def _checked_specs(given: dict[str, Any], keeps: bool) -> list[TensorSpec]:
    x, weight, bias = given["x"], given["weight"], given["bias"]
    check_layer(x, weight=weight)
    if bias is not None:
        check_tensors(bias=bias)
        if bias.dtype not in NARROW_RESULTS:
            raise InvalidTypeError(f"`bias` is {listed(NARROW_RESULTS)}, not {bias.dtype}.")
        if differ(bias.shape, weight.shape[:1]):
            raise InvalidValueError(
                f"`bias` has shape {bias.shape}; beside this `weight` it must have {weight.shape[:1]}."
            )
    return [TensorSpec((x.shape[0], weight.shape[0]), x.dtype), *operand_specs(*x.shape[::-1]) * keeps]


def plan_forward(plan: Plan, given: dict[str, Any], keeps: bool) -> None:
    out, *kept = (plan.result(*spec) for spec in _checked_specs(given, keeps))
    x, weight, bias = given["x"], given["weight"], given["bias"]
    if 0 in (*x.shape, *out.shape):
        return fill(plan, out, bias and bias.broadcast_to(out.shape))
    rows = already_rounded(given) or quantized_tokens(plan, [x], Operand(kept[0], kept[1]) if keeps else None)
    return plan_fp8_product(plan, rows, quantized(plan, weight, matrix=True)[0], out, bias)


def plan_backward(plan: Plan, given: dict[str, Any], wanted: tuple[str, ...]) -> None:
    d_out, weight = given["d_out"], given["weight"]
    found = {name: plan.result(shape, d_out.dtype) for name, shape in _shapes(d_out, weight, wanted).items()}
    if 0 in (*d_out.shape, *weight.shape):
        for each in found.values():
            fill(plan, each)
        return
    matrix, transpose = quantized(plan, d_out, matrix="x" in found, transpose="weight" in found)
    if "x" in found:  # quantised again: a kept copy of each weight would undo the sharding of FSDP
        plan_fp8_product(plan, matrix, quantized(plan, weight, transpose=True)[1], found["x"])
    if "weight" in found:
        plan_fp8_product(plan, transpose, Operand(given["values"], given["scales"]), found["weight"])


def _shapes(d_out: Any, weight: Any, wanted: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    return {name: (d_out.shape[0], weight.shape[1]) if name == "x" else weight.shape for name in wanted}


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    names = tuple(name for name in ("x", "weight") if getattr(wanted, name))
    found = (
        dict(zip(names, linear_backward(gradient[0], saved.weight, saved.kept, names), strict=True)) if names else {}
    )
    return found | ({"bias": summed_to(saved.bias, gradient[0])} if wanted.bias else {})


@op(
    backward=_gradients,
    save=lambda result, weight, bias, rounded, **_: SimpleNamespace(
        weight=weight, bias=bias, kept=result[1:] or rounded[2:]
    ),
    autocast={"x": "low", "weight": "low", "bias": "low"},
    fake=lambda keeps, rounded, **given: fakes(given["x"], _checked_specs(without_data(given), keeps)),
    flops=lambda result, x, weight, **_: 2 * x.numel() * weight.shape[0],
    name="fp8_linear",
)
def linear_forward(x: Any, weight: Any, bias: Any, keeps: bool, rounded: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """With `keeps`, it also gives the transpose of `x` in fp8, and its scales."""
    given = {"x": x, "weight": weight, "bias": bias} | by_name(rounded)
    return tuple(run_planned("fp8_linear", plan_forward, given, keeps))


@op(
    backward=no_second_derivative("fp8_linear"),
    save=lambda result, **_: None,
    fake=lambda d_out, weight, kept, wanted: tuple(map(d_out.new_empty, _shapes(d_out, weight, wanted).values())),
    flops=lambda result, d_out, weight, kept, wanted: 2 * d_out.numel() * weight.shape[1] * len(wanted),
    name="fp8_linear_backward",
)
def linear_backward(d_out: Any, weight: Any, kept: tuple[Any, ...], wanted: tuple[str, ...]) -> tuple[Any, ...]:
    given = {"d_out": d_out, "weight": weight} | dict(zip(("values", "scales"), kept, strict=False))
    return tuple(run_planned("fp8_linear", plan_backward, given, wanted))
