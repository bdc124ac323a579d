"""Qwen3-Next's recurrent layers. Their own code runs, with our op where it would call fla's or a loop in torch."""

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.delta_rule.op import gated_delta_rule
from tilewright.kernels.rows.norm_op import rms_norm
from tilewright.models.acceleration.precision import without_autocast
from tilewright.models.acceleration.replacing import Replacement, with_globals

FUNCTIONS = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
PARAMETERS = {"query", "key", "value", "g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"}
_EPSILON = 1e-6  # fla's and transformers', added to the sum of squares


def _of_length(x: Tensor, length: float) -> Any:
    size = x.shape[-1]
    with without_autocast(x):
        return rms_norm(x, size, x.new_full((size,), length * size**-0.5, dtype=torch.float32), _EPSILON / size)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, cu_seqlens: Tensor | None = None, **_: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """On `[batch, length, heads, ...]`. As in fla, the state starts afresh at each of `cu_seqlens`."""
    scale = query.shape[-1] ** -0.5
    query, key = (_of_length(query, scale), _of_length(key, 1.0)) if use_qk_l2norm_in_kernel else (query * scale, key)
    tensors = [x.transpose(1, 2) if cu_seqlens is None else x.flatten(0, 1) for x in (query, key, value, g, beta)]
    found = gated_delta_rule(*tensors, initial_state=initial_state, return_state=output_final_state, offsets=cu_seqlens)
    out, state = found if output_final_state else (found, None)
    return out.transpose(1, 2) if cu_seqlens is None else out.reshape(value.shape), state


class DeltaNet(Replacement):
    with_our_rule: Any

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        return {"with_our_rule": staticmethod(with_globals(stock.forward, **dict.fromkeys(FUNCTIONS, _delta_rule)))}

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.with_our_rule(self, *arguments, **keywords)
