"""What `tilewright build` compiles."""

from tilewright.harness.building import Build, compiled, matrix
from tilewright.kernels.gated_mlp.activation_op import plan_activation
from tilewright.kernels.gated_mlp.op import NAMES, plan_mlp

BUILDS = {
    "gated_mlp": Build(
        lambda dtype: compiled(
            plan_mlp, {name: matrix(dtype) for name in NAMES} | {"residual": None}, "swiglu", False, NAMES
        )
    ),
    "gated_activation": Build(
        lambda dtype: compiled(plan_activation, {"gate": matrix(dtype), "up": matrix(dtype)}, "swiglu")
    ),
}
