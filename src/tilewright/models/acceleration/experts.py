"""Mixtures of experts: `moe` as one of transformers' expert implementations, and the routers."""

import importlib
from typing import Any

from torch import Tensor, nn

from tilewright.kernels.moe.op import moe
from tilewright.kernels.moe.router_op import moe_router
from tilewright.models.acceleration.mlps import gate_of
from tilewright.models.acceleration.precision import wants_tf32
from tilewright.models.acceleration.replacing import Replacement
from tilewright.models.attention_backend import NAME

_IMPLEMENTATIONS = importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS


def has_our_gate(experts: Any) -> bool:
    """Transposed weights are gpt-oss's, which also have biases and a clamped gate."""
    return bool(experts.is_transposed or gate_of(experts.act_fn) == "swiglu")


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    if not has_our_gate(experts) or wants_tf32(hidden_states):
        return type(experts).forward.__wrapped__(experts, hidden_states, top_k_index, top_k_weights)
    up, down, options = experts.gate_up_proj, experts.down_proj, {}
    if experts.is_transposed:
        up, down = up.mT, down.mT
        options = {"bias_up": experts.gate_up_proj_bias, "bias_down": experts.down_proj_bias, "interleaved": True}
        options |= {"activation": "clamped_swiglu", "alpha": experts.alpha, "limit": experts.limit}
    chosen = top_k_index.where(top_k_index < up.shape[0], -1)  # another rank's expert has the number after the last
    return moe(hidden_states, up, down, chosen, top_k_weights, **options).to(hidden_states.dtype)


_IMPLEMENTATIONS.register(NAME, run_experts)


class Router(Replacement):
    """Qwen's."""

    weight: Tensor
    top_k: int
    norm_topk_prob: bool

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.logits(hidden_states.reshape(-1, hidden_states.shape[-1]))
        experts, weights = self.chosen(logits)
        return logits, weights, experts.long()

    def logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)

    def chosen(self, logits: Tensor) -> tuple[Any, Any]:
        return moe_router(logits, self.top_k, normalize=bool(self.norm_topk_prob))


class Float32Router(Router):
    """Mixtral's."""

    def chosen(self, logits: Tensor) -> tuple[Any, Any]:
        return moe_router(logits.float(), self.top_k)


class BiasedRouter(Router):
    """gpt-oss's."""

    bias: Tensor

    def logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def chosen(self, logits: Tensor) -> tuple[Any, Any]:
        return moe_router(logits, self.top_k)
