"""The families' gated MLPs."""

import importlib
from typing import Any

from torch import Tensor, nn

from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.gated_mlp.op import gated_mlp
from tilewright.models.acceleration.linears import are_alike, is_in_fp8
from tilewright.models.acceleration.precision import wants_tf32
from tilewright.models.acceleration.replacing import Replacement, is_bare

_theirs = importlib.import_module("transformers.activations")
GATES = {
    nn.SiLU: "swiglu",
    _theirs.SiLUActivation: "swiglu",
    _theirs.GELUTanh: "geglu_tanh",
    _theirs.NewGELUActivation: "geglu_tanh",
}


def gate_of(activation: Any) -> str | None:
    """What `gated_mlp` calls that module of transformers."""
    gate = GATES.get(type(activation))
    return gate if gate and is_bare(activation) else None


class Mlp(Replacement):
    """Llama's. Projections with an adapter, a bias or a hook are called as they are, around a fused activation."""

    activation_name = "act_fn"
    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def forward(self, x: Tensor) -> Any:
        if self.is_one_op(x):
            return self.as_one_op(x, None)
        if (activation := self.gate_name()) is None:
            return super().forward(x)
        gate, up = self.gate_and_up(x)
        if gate.dtype != up.dtype:
            return self.down_proj(getattr(self, self.activation_name)(gate) * up)
        return self.down_proj(gated_activation(gate, up, activation=activation))

    def is_one_op(self, x: Tensor) -> bool:
        down = self.down_proj
        if not (self.gate_name() and type(x) is Tensor and are_alike([*self.first_linears(), down])):
            return False
        return down.bias is None and (is_in_fp8(down) or not wants_tf32(x))

    def as_one_op(self, x: Tensor, residual: Tensor | None) -> Any:
        weights, gate = (*self.first_weights(), self.down_proj.weight), self.gate_name()
        assert gate
        return gated_mlp(x, *weights, activation=gate, residual=residual, fp8=is_in_fp8(self.down_proj))

    def gate_name(self) -> str | None:
        return gate_of(getattr(self, self.activation_name))

    def first_linears(self) -> list[Any]:
        return [self.gate_proj, self.up_proj]

    def first_weights(self) -> Any:
        return self.gate_proj.weight, self.up_proj.weight

    def gate_and_up(self, x: Tensor) -> Any:
        return self.gate_proj(x), self.up_proj(x)


class JoinedMlp(Mlp):
    """Phi-3's, whose first two projections are one."""

    activation_name = "activation_fn"
    gate_up_proj: Any

    def first_linears(self) -> list[Any]:
        return [self.gate_up_proj]

    def first_weights(self) -> Any:
        return self.gate_up_proj.weight.chunk(2)

    def gate_and_up(self, x: Tensor) -> Any:
        return self.gate_up_proj(x).chunk(2, -1)
