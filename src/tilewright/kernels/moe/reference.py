"""A mixture of experts in float64, an expert at a time, to hold the kernels against."""

from typing import Any

from tilewright.harness.subjects import import_torch


def exact_moe(
    x: Any, w_up: Any, w_down: Any, experts: Any, weights: Any, *, activation: str = "swiglu", bias_up: Any = None,
    bias_down: Any = None, interleaved: bool = False, alpha: float = 1.702, limit: float = 7.0,
) -> Any:  # fmt: skip
    torch, x, weights = import_torch(), x.double(), weights.double()
    out = torch.zeros_like(x)
    for expert, (up_matrix, down_matrix) in enumerate(zip(w_up.unbind(), w_down.unbind(), strict=True)):
        tokens, choices = torch.where(experts == expert)
        both = x[tokens] @ up_matrix.double().T + (0 if bias_up is None else bias_up[expert].double())
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
        if activation == "clamped_swiglu":
            gate = gate.clamp(max=limit)
            hidden = gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
        else:
            hidden = (torch.nn.functional.gelu if activation == "geglu" else torch.nn.functional.silu)(gate) * up
        result = hidden @ down_matrix.double().T + (0 if bias_down is None else bias_down[expert].double())
        out = out.index_add(0, tokens, result * weights[tokens, choices, None])
    return out


def exact_router(logits: Any, top: int, *, normalize: bool = True) -> tuple[Any, Any]:
    best, experts = (each[:, :top] for each in logits.double().sort(dim=1, descending=True, stable=True))
    return experts, best.softmax(1) if normalize else logits.double().softmax(1).gather(1, experts)
