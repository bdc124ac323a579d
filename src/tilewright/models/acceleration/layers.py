"""The families' decoder layers, with one residual added inside a norm, and the other inside the MLP's last product."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewright.models.acceleration.fp8_inputs import withdraw
from tilewright.models.acceleration.mlps import Mlp
from tilewright.models.acceleration.norms import add_and_norm, norm_and_residual
from tilewright.models.acceleration.precision import product_type
from tilewright.models.acceleration.replacing import Replacement, is_bare


class Layer(Replacement):
    """Llama's. Its keywords are the attention's, whatever this release of transformers calls them."""

    input_layernorm: nn.Module
    self_attn: nn.Module
    post_attention_layernorm: nn.Module
    mlp: Any

    def forward(self, hidden_states: Tensor, *others: Any, **keywords: Any) -> Any:
        if others:  # each family has them in another order
            return super().forward(hidden_states, *others, **keywords)
        normed, residual = norm_and_residual(self.input_layernorm, hidden_states, self._modules.get("self_attn"))
        mixed = self.mixed(normed, {"attention_mask": None} | keywords)
        withdraw(normed)
        normed, residual = add_and_norm(self.second_norm(), mixed, residual, self.mlp)
        if self._can_add_in_mlp(normed, residual):
            return self.mlp.as_one_op(normed, residual)
        total = residual + self.fed_forward(normed)
        withdraw(normed)
        return total

    def ends_with_our_mlp(self) -> bool:
        return type(self).fed_forward is Layer.fed_forward and isinstance(self.mlp, Mlp) and is_bare(self.mlp)

    def _can_add_in_mlp(self, x: Tensor, residual: Tensor) -> bool:
        if not self.ends_with_our_mlp():
            return False
        return type(residual) is Tensor and residual.dtype in (product_type(x), torch.float32) and self.mlp.is_one_op(x)

    def mixed(self, x: Tensor, keywords: dict[str, Any]) -> Any:
        return self.self_attn(hidden_states=x, **keywords)[0]

    def second_norm(self) -> nn.Module:
        return self.post_attention_layernorm

    def fed_forward(self, x: Tensor) -> Any:
        out = self.mlp(x)
        return out[0] if isinstance(out, tuple) else out  # experts may come with their router's scores


class SandwichLayer(Layer):
    """Gemma's, which has a norm on both sides of each branch."""

    pre_feedforward_layernorm: nn.Module
    post_feedforward_layernorm: nn.Module

    def mixed(self, x: Tensor, keywords: dict[str, Any]) -> Any:
        return self.post_attention_layernorm(super().mixed(x, keywords))

    def second_norm(self) -> nn.Module:
        return self.pre_feedforward_layernorm

    def fed_forward(self, x: Tensor) -> Any:
        return self.post_feedforward_layernorm(self.mlp(x))


class DropoutLayer(Layer):
    """Phi-3's."""

    resid_attn_dropout: nn.Module
    resid_mlp_dropout: nn.Module

    def mixed(self, x: Tensor, keywords: dict[str, Any]) -> Any:
        return self.resid_attn_dropout(super().mixed(x, keywords))

    def fed_forward(self, x: Tensor) -> Any:
        return self.resid_mlp_dropout(self.mlp(x))


class HybridLayer(Layer):
    """Qwen3-Next's, which has attention or the delta rule."""

    block_type: str
    linear_attn: nn.Module

    def mixed(self, x: Tensor, keywords: dict[str, Any]) -> Any:
        if self.block_type != "linear_attention":
            return super().mixed(x, keywords)
        passed = {
            "cache_params" if name == "past_key_values" else name: value
            for name, value in keywords.items()
            if name not in ("position_embeddings", "position_ids")
        }
        return self.linear_attn(hidden_states=x, **passed)
