"""The launches of a gated MLP in its operands' own type."""

from typing import Any, NamedTuple

from tilewright.kernels.common.repacking import in_whole_lines, padded_scratch, repacked
from tilewright.kernels.gated_mlp import configs
from tilewright.kernels.gated_mlp.epilogues import (
    Activated,
    ActivationEpilogue,
    BothWeights,
    GradientEpilogue,
    Gradients,
)
from tilewright.kernels.gated_mlp.gates import GateFunction
from tilewright.kernels.gemm.epilogues import add
from tilewright.kernels.gemm.long_epilogues import config_for, launch_gemm, only_sizes
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.kernels.grouped_gemm.configs import pairs_of_strips
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec
from tilewright.runtime.planning.views import transposed


class Weights(NamedTuple):
    w_gate: View
    w_up: View
    w_down: View

    @classmethod
    def among(cls, given: dict[str, Any]) -> "Weights":
        return cls._make(given[name] for name in cls._fields)


def kept_specs(x: View, inner: int, wanted: tuple[str, ...]) -> dict[str, TensorSpec]:
    """What the forward pass leaves for the backward one."""
    if wanted == ("w_down",):
        return {"hidden": TensorSpec((x.shape[0], inner), x.dtype)}
    return {"both": TensorSpec(in_whole_lines((x.shape[0], 2 * inner), x.dtype), x.dtype)} if wanted else {}


def plan_forward(plan: Plan, given: dict[str, Any], gate: GateFunction, out: View, kept: dict[str, View]) -> None:
    x, weights, residual = given["x"], Weights.among(given), given["residual"]
    tokens, inner = x.shape[0], weights.w_gate.shape[0]
    config = config_for(plan.place.target, x.dtype, configs.ACTIVATION_TILE)
    hidden, pairs = kept.get("hidden") or padded_scratch(plan, (tokens, inner), x.dtype), pairs_of_strips(config)
    both = BothWeights._make([tuple(transposed(repacked(plan, each, True)) for each in weights[:2]) * pairs])
    inputs, epilogue = Activated._make((hidden, kept.get("both"))), ActivationEpilogue(gate, config.part, pairs)
    launch_gemm(plan, config, repacked(plan, x, True), both, only_sizes(plan, tokens, 2 * inner), inputs, epilogue)
    added: Any = [(add, (residual,))] if residual else []
    plan_product(plan, Product.with_epilogues(hidden, transposed(weights.w_down), out, added))


def plan_backward(
    plan: Plan, d_out: View, weights: Weights, gate: GateFunction, kept: dict[str, View], found: dict[str, View]
) -> None:
    """`found` has the gradients that are wanted, by name."""
    d_out = repacked(plan, d_out, True)
    if "hidden" in kept:
        return plan_product(plan, Product(transposed(d_out), kept["hidden"], found["w_down"]))
    shape, dtype = (d_out.shape[0], weights.w_down.shape[1]), d_out.dtype
    d_gate, d_up = (padded_scratch(plan, shape, dtype) for _ in range(2))
    hidden = padded_scratch(plan, shape, dtype) if "w_down" in found else None
    config = config_for(plan.place.target, dtype, configs.GRADIENT_TILE)
    operands = d_out, repacked(plan, weights.w_down, False), only_sizes(plan, *shape)
    inputs = Gradients._make((kept["both"], d_gate, d_up, hidden))
    launch_gemm(plan, config, *operands, inputs, GradientEpilogue(gate, config.part))
    if hidden:
        plan_product(plan, Product(transposed(d_out), hidden, found["w_down"]))
    for name, gradient in (("w_gate", d_gate), ("w_up", d_up)):
        if name in found:
            plan_product(plan, Product(transposed(gradient), kept["x"], found[name]))
    if "x" in found:
        by_gate = padded_scratch(plan, found["x"].shape, dtype)
        plan_product(plan, Product(d_gate, weights.w_gate, by_gate))
        plan_product(plan, Product.with_epilogues(d_up, weights.w_up, found["x"], [(add, (by_gate,))]))
    return None
