"""torch's attention kernels as calls that a CUDA graph can capture, and the float64 formula."""

from collections.abc import Callable, Sequence
from typing import Any

Call = Callable[[], Sequence[Any]]
_EXACT_ROWS = 1024  # at a time, since a long sequence's scores take gigabytes


def passes(torch: Any, name: str, q: Any, k: Any, v: Any, d_out: Any, is_causal: bool) -> tuple[Call, Call]:
    """That kernel's forward pass, which writes the log-sum-exp, and its backward pass."""
    aten = torch.ops.aten

    def forward() -> Any:
        if name == "cuDNN":
            return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal)
        if name == "FlashAttention-2":
            return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)
        return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, is_causal)

    out, lse, *state = forward()

    def backward() -> Any:
        lengths, seeds = state[:4], state[4:6]
        if name == "cuDNN":
            return aten._scaled_dot_product_cudnn_attention_backward(
                d_out, q, k, v, out, lse, *seeds, None, *lengths, 0.0, is_causal
            )
        if name == "FlashAttention-2":
            return aten._scaled_dot_product_flash_attention_backward(
                d_out, q, k, v, out, lse, *lengths, 0.0, is_causal, *seeds
            )
        return aten._scaled_dot_product_efficient_attention_backward(
            d_out, q, k, v, None, out, lse, *state, 0.0, [True, True, True, False], is_causal
        )[:3]

    return lambda: forward()[:1], backward


def decoders(torch: Any, q: Any, k: Any, v: Any) -> dict[str, Callable[[], Any]]:
    """Those of torch's fused kernels that take this call, with grouped heads."""
    backends = torch.nn.attention.SDPBackend

    def decoder(backend: Any) -> Callable[[], Any]:
        def decode() -> Any:
            with torch.nn.attention.sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

        return decode

    found = {}
    for name, backend in (("cuDNN", backends.CUDNN_ATTENTION), ("FlashAttention-2", backends.FLASH_ATTENTION)):
        try:
            decoder(backend)()
        except RuntimeError:  # it has no kernel for this shape or GPU
            continue
        found[name] = decoder(backend)
    return found


def exact(torch: Any, q: Any, k: Any, v: Any, d_out: Any, is_causal: bool, seen: Any = None) -> list[Any]:
    """For one head: the output, and the gradients of q, k and v. `seen` is a boolean mask."""
    q, k, v, d_out = (x.double() for x in (q, k, v, d_out))
    out, d_q, d_k, d_v = (torch.zeros_like(x) for x in (d_out, q, k, v))
    scale = q.shape[1] ** -0.5
    for top in range(0, q.shape[0], _EXACT_ROWS):
        rows = slice(top, top + _EXACT_ROWS)
        scores = q[rows] @ k.T * scale
        if is_causal:
            scores += torch.full_like(scores, -torch.inf).triu_(top + 1)
        weights = (scores if seen is None else scores.where(seen[rows], -torch.inf)).softmax(1)
        out[rows] = weights @ v
        d_scores = weights * (d_out[rows] @ v.T - (d_out[rows] * out[rows]).sum(1, keepdim=True)) * scale
        d_q[rows] = d_scores @ k
        d_k += d_scores.T @ q[rows]
        d_v += weights.T @ d_out[rows]
    return [out, d_q, d_k, d_v]
