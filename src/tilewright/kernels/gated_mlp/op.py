"""`gated_mlp`: its checks, and the two operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.layers import as_rows, check_layer, with_gradients, with_leading_axes
from tilewright.kernels.common.repacking import fill
from tilewright.kernels.gated_mlp import fp8_plans, plans
from tilewright.kernels.gated_mlp.gates import GATES
from tilewright.kernels.gated_mlp.plans import Weights
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    check_choice,
    check_tensors,
    differ,
    no_second_derivative,
    without_data,
)
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

NAMES = "x", *Weights._fields


def gated_mlp(
    x: Any, w_gate: Any, w_up: Any, w_down: Any, *, activation: str = "swiglu", residual: Any = None, fp8: bool = False
) -> Any:
    """`(activation(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T + residual`, with weights as `nn.Linear` has them.

    `activation` is "swiglu", or "geglu_tanh" with the tanh form of GELU.
    A `residual` has the shape of `x`, and gives the result its type.
    With `fp8`, all products of both passes are as in `fp8_linear`.
    """
    if hasattr(x, "shape") and hasattr(residual, "shape") and differ(x.shape, residual.shape):
        raise InvalidValueError(f"`residual` has shape {tuple(residual.shape)}, and `x` {tuple(x.shape)}.")
    wanted = with_gradients(x=x, w_gate=w_gate, w_up=w_up, w_down=w_down)
    results = mlp_forward(as_rows(x), w_gate, w_up, w_down, activation, fp8, wanted, as_rows(residual))
    return with_leading_axes(results[0], x)


def _kept_specs(x: Any, inner: int, fp8: bool, wanted: tuple[str, ...]) -> dict[str, TensorSpec]:
    return (fp8_plans.kept_specs if fp8 else plans.kept_specs)(x, inner, wanted)


def _checked_specs(given: dict[str, Any], activation: str, fp8: bool, wanted: tuple[str, ...]) -> dict[str, TensorSpec]:
    x, w_gate, w_up, w_down = (given[name] for name in NAMES)
    check_choice("activation", activation, GATES)
    check_choice("fp8", fp8, (False, True))
    check_layer(x, w_gate=w_gate, w_up=w_up)
    check_tensors(w_down=w_down)
    if w_down.dtype is not x.dtype:
        raise InvalidTypeError(f"`x` is {x.dtype} and `w_down` is {w_down.dtype}; they must have one type.")
    for name, shape in (("w_up", w_gate.shape), ("w_down", w_gate.shape[::-1])):
        if differ(given[name].shape, shape):
            raise InvalidValueError(
                f"`{name}` has shape {given[name].shape}; beside a `w_gate` of {w_gate.shape}, it must have {shape}."
            )
    if (residual := given["residual"]) is not None:
        check_tensors(residual=residual)
        if residual.dtype not in (x.dtype, dtypes.float32):
            raise InvalidTypeError(f"`residual` is {residual.dtype}; it must be float32, or {x.dtype} as `x` is.")
    return {"out": TensorSpec(x.shape, (residual or x).dtype)} | _kept_specs(x, w_gate.shape[0], fp8, wanted)


def plan_mlp(plan: Plan, given: dict[str, Any], activation: str, fp8: bool, wanted: tuple[str, ...]) -> None:
    kept = {name: plan.result(*spec) for name, spec in _checked_specs(given, activation, fp8, wanted).items()}
    out, planner = kept.pop("out"), fp8_plans.plan_forward if fp8 else plans.plan_forward
    if 0 in (*out.shape, *given["w_gate"].shape):
        return fill(plan, out, given["residual"])
    return planner(plan, given, GATES[activation], out, kept)


def plan_gradients(plan: Plan, given: dict[str, Any], activation: str, fp8: bool, wanted: tuple[str, ...]) -> None:
    d_out, weights = given["d_out"], Weights.among(given)
    planner = fp8_plans.plan_backward if fp8 else plans.plan_backward
    found = {name: plan.result((d_out if name == "x" else given[name]).shape, d_out.dtype) for name in wanted}
    if 0 in (*d_out.shape, *weights.w_gate.shape):
        for each in found.values():
            fill(plan, each)
        return
    names = _kept_specs(d_out, weights.w_gate.shape[0], fp8, wanted)
    kept = {name: given[f"kept{number}"] for number, name in enumerate(names)} | {"x": given["x"]}
    planner(plan, d_out, weights, GATES[activation], kept, found)


def _fake(activation: str, fp8: bool, wanted: tuple[str, ...], **given: Any) -> Any:
    return fakes(given["x"], list(_checked_specs(without_data(given), activation, fp8, wanted).values()))


def _saved(result: Any, x: Any, activation: str, fp8: bool, wanted: tuple[str, ...], **weights: Any) -> Any:
    needs_x = not fp8 and ("w_gate" in wanted or "w_up" in wanted)
    tensors = x if needs_x else None, tuple(weights[name] for name in Weights._fields), result[1:]
    return SimpleNamespace(tensors=tensors, settings=(activation, fp8, wanted), dtype=x.dtype)


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    names = saved.settings[-1]
    found = mlp_backward(gradient[0].to(saved.dtype), *saved.tensors, *saved.settings) if names else ()
    return dict(zip(names, found, strict=True)) | ({"residual": gradient[0]} if wanted.residual else {})


def _fake_gradients(d_out: Any, weights: tuple[Any, ...], wanted: tuple[str, ...], **_: Any) -> Any:
    return tuple(d_out.new_empty((d_out, *weights)[NAMES.index(name)].shape) for name in wanted)


def _backward_flops(result: Any, d_out: Any, weights: tuple[Any, ...], wanted: tuple[str, ...], **_: Any) -> Any:
    return 2 * d_out.numel() * weights[0].shape[0] * (len(wanted) + ("x" in wanted) + (wanted != ("w_down",)))


@op(
    backward=_gradients,
    save=_saved,
    autocast=dict.fromkeys(NAMES, "low"),
    fake=_fake,
    flops=lambda result, x, w_gate, **_: 6 * x.numel() * w_gate.shape[0],
    name="gated_mlp",
)
def mlp_forward(
    x: Any, w_gate: Any, w_up: Any, w_down: Any, activation: str, fp8: bool, wanted: tuple[str, ...],
    residual: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """Besides the output, it gives what the `wanted` gradients need."""
    given = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down, "residual": residual}
    return tuple(run_planned("gated_mlp", plan_mlp, given, activation, fp8, wanted))


@op(
    backward=no_second_derivative("gated_mlp"),
    save=lambda result, **_: None,
    fake=_fake_gradients,
    flops=_backward_flops,
    name="gated_mlp_backward",
)
def mlp_backward(
    d_out: Any, x: Any, weights: tuple[Any, ...], kept: tuple[Any, ...], activation: str, fp8: bool,
    wanted: tuple[str, ...],
) -> tuple[Any, ...]:  # fmt: skip
    given = {"d_out": d_out} | dict(zip(NAMES, (x, *weights), strict=True))
    given |= {f"kept{number}": each for number, each in enumerate(kept)}
    return tuple(run_planned("gated_mlp", plan_gradients, given, activation, fp8, wanted))
