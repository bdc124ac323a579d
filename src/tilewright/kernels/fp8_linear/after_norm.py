"""Plans an RMS norm whose result is also wanted in fp8, by `fp8_linear` or `gated_mlp`."""

from typing import Any

from tilewright.kernels.common.repacking import repacked
from tilewright.kernels.fp8_linear.operands import Operand, both_ways, operand_specs, plan_quantized, token_specs
from tilewright.kernels.quantize.after_norm import norm_and_quantize
from tilewright.kernels.rows.norm_plans import Settings, forward_specs, plan_norm
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan
from tilewright.targets import Feature

CLUSTER = 8


def plan_norm_for_fp8(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], transposes: bool) -> None:
    """For a matrix. Gives the results of `plan_norm`, and then the operands that those ops take as `rounded`."""
    x, residual, settings = given["input"], given["residual"], Settings.of(constants)
    is_fused = plan.place.target.has(Feature.CLUSTERS)  # else a band of rows would have one block
    if is_fused:
        out, total, _, gains = (each and plan.result(*each) for each in forward_specs(given, settings, True))
    else:
        out = plan_norm(plan, given, constants, True)
    specs = token_specs(*x.shape) + operand_specs(*x.shape[::-1]) * transposes
    values, scales, *transpose = (plan.result(*spec) for spec in specs)
    operands = Operand(values, scales, by_rows=True), Operand(transpose[0], transpose[1]) if transposes else None
    assert out
    if not is_fused:
        return plan_quantized(plan, [out], [operands])
    assert gains
    sources = (each and repacked(plan, each, needs_rows=True) for each in (x, residual))
    arguments = *sources, given["weight"], settings.eps, out, total, views.element_by_element(gains)
    return plan.launch(norm_and_quantize, *arguments, both_ways(*operands), cluster=(1, CLUSTER))
