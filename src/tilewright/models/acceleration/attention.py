"""The families' attention modules. Their own code runs, with our rotary, and one product for q, k and v."""

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.rows.rotary_op import rotary
from tilewright.models.acceleration.linears import are_alike, side_by_side
from tilewright.models.acceleration.replacing import Overlay, Replacement, with_globals
from tilewright.models.attention_backend import NAME


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotary(q, cos, sin), rotary(k, cos, sin)


def _rotated_by_doubled_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    pairs = cos.shape[-1] // 2
    return _rotated(q, k, cos[..., :pairs], sin[..., :pairs])


class _Projected(Overlay):
    def __init__(self, attention: Any, x: Tensor, projections: list[Any]) -> None:
        super().__init__(attention)
        q, k, v = side_by_side(projections, x)
        v = v.contiguous()  # or attention would keep all three for its backward pass

        def given(result: Tensor, projection: Any) -> Any:
            return lambda input: result if input is x else projection(input)

        self.q_proj, self.k_proj, self.v_proj = map(given, (q, k, v), projections)


class Attention(Replacement):
    """For tables that hold each angle twice, as Llama's do."""

    config: Any
    rotated = staticmethod(_rotated_by_doubled_tables)
    with_our_rotary: Any

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        return {"with_our_rotary": staticmethod(with_globals(stock.forward, apply_rotary_pos_emb=cls.rotated))}

    def forward(self, hidden_states: Tensor, *others: Any, **keywords: Any) -> Any:
        projections = [self._modules.get(name) for name in ("q_proj", "k_proj", "v_proj")]
        joins = self.config._attn_implementation == NAME and _is_worth_joining(projections, hidden_states)
        attention = _Projected(self, hidden_states, projections) if joins else self
        return self.with_our_rotary(attention, hidden_states, *others, **keywords)


class AttentionWithHalfTables(Attention):
    """gpt-oss's."""

    rotated = staticmethod(_rotated)


def _is_worth_joining(projections: list[Any], x: Tensor) -> bool:
    """Joining copies the weights, which must cost less than it saves on the tokens. torch.compile fuses the sums."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not are_alike(projections):
        return False
    return x.requires_grad and x.numel() >= sum(each.weight.numel() for each in projections)
