"""The launches of a gated MLP in fp8. The activation and its gradient are quantised as they are worked out.

Gate and up lie side by side, each with zeros up to whole blocks, so that one product serves both.
"""

from typing import Any

from tilewright.kernels.common.repacking import padded_scratch
from tilewright.kernels.fp8_linear.operands import (
    Operand,
    already_rounded,
    operand_specs,
    plan_fp8_product,
    plan_quantized,
    quantized,
    quantized_tokens,
    scratch_operand,
)
from tilewright.kernels.gated_mlp.gates import Activation, ActivationGradients, GateFunction
from tilewright.kernels.gated_mlp.plans import Weights
from tilewright.kernels.gemm.steps import SCALE_BLOCK
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec


def _width_of_both(inner: int) -> int:
    return 2 * cdiv(inner, SCALE_BLOCK) * SCALE_BLOCK


def kept_specs(x: View, inner: int, wanted: tuple[str, ...]) -> dict[str, TensorSpec]:
    """Gate and up; and for the weights' gradients, the transposes of the activation and, last, of `x`."""
    (tokens, width), specs = x.shape, {}
    if set(wanted) - {"w_down"}:
        specs["both"] = TensorSpec((tokens, _width_of_both(inner)), x.dtype)
    for name, rows, users in (("hidden", inner, {"w_down"}), ("x", width, {"w_gate", "w_up"})):
        if users & set(wanted):
            specs[f"{name}_values"], specs[f"{name}_scales"] = operand_specs(rows, tokens)
    return specs


def _kept_transpose(kept: dict[str, View], name: str) -> Any:
    return Operand(kept[f"{name}_values"], kept[f"{name}_scales"]) if f"{name}_values" in kept else None


def _halves(both: Operand | None, axis: int) -> list[Any]:
    count = both.scales.shape[axis] // 2 if both else 0
    return [both and both.blocks(axis, first, count) for first in (0, count)]


def _gate_and_up(both: View, inner: int) -> list[View]:
    return [views.narrowed(both, 1, start, inner) for start in (0, both.shape[1] // 2)]


def plan_forward(plan: Plan, given: dict[str, Any], gate: GateFunction, out: View, kept: dict[str, View]) -> None:
    x, weights = given["x"], Weights.among(given)
    (tokens, width), inner = x.shape, weights.w_gate.shape[0]
    both = kept.get("both") or plan.scratch((tokens, _width_of_both(inner)), x.dtype)
    rows = already_rounded(given) or quantized_tokens(plan, [x], _kept_transpose(kept, "x"))
    w_both = scratch_operand(plan, both.shape[1], width)
    for weight, half in zip(weights[:2], _halves(w_both, 0), strict=True):
        plan_quantized(plan, [weight], [(half, None)])
    plan_fp8_product(plan, rows, w_both, both)
    hidden = quantized_tokens(plan, _gate_and_up(both, inner), _kept_transpose(kept, "hidden"), Activation(gate))
    plan_fp8_product(plan, hidden, quantized(plan, weights.w_down, matrix=True)[0], out, given["residual"])


def plan_backward(
    plan: Plan, d_out: View, weights: Weights, gate: GateFunction, kept: dict[str, View], found: dict[str, View]
) -> None:
    (tokens, _), (inner, width), x = d_out.shape, weights.w_gate.shape, _kept_transpose(kept, "x")
    matrix, transpose = quantized(plan, d_out, matrix="both" in kept, transpose="w_down" in found)
    if "w_down" in found:
        plan_fp8_product(plan, transpose, _kept_transpose(kept, "hidden"), found["w_down"])
    if "both" not in kept:
        return
    d_hidden = padded_scratch(plan, (tokens, inner), d_out.dtype)
    plan_fp8_product(plan, matrix, quantized(plan, weights.w_down, transpose=True)[1], d_hidden)
    d_both = scratch_operand(plan, tokens, _width_of_both(inner)) if "x" in found else None
    transposes = [scratch_operand(plan, inner, tokens) if name in found else None for name in Weights._fields[:2]]
    outputs = list(zip(_halves(d_both, 1), transposes, strict=True))
    plan_quantized(plan, [*_gate_and_up(kept["both"], inner), d_hidden], outputs, ActivationGradients(gate))
    for name, each in zip(Weights._fields, transposes, strict=False):
        if each:
            plan_fp8_product(plan, each, x, found[name])
    if d_both:
        w_both = scratch_operand(plan, width, _width_of_both(inner))
        for weight, half in zip(weights[:2], _halves(w_both, 1), strict=True):
            plan_quantized(plan, [weight], [(None, half)])
        plan_fp8_product(plan, d_both, w_both, found["x"])
