"""Other ways to draw a token from logits, for the benchmark."""

import importlib
import importlib.util
from typing import Any


def by_torch(
    torch: Any, logits: Any, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Any:
    """Sorts no more than it must, and draws by an exponential race, since `multinomial` synchronises."""
    if temperature == 0:
        return logits.argmax(-1)
    order = None
    if top_k or top_p < 1:
        logits, order = logits.topk(top_k) if top_k else logits.sort(descending=True)
    weights = (logits if temperature == 1 else logits.float() / temperature).softmax(-1, dtype=torch.float32)
    if top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < top_p)
    if min_p:
        weights = weights * (weights >= min_p * weights.amax(-1, keepdim=True))
    places = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
    return (places if order is None else order.gather(-1, places))[:, 0]


def has_flashinfer() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


def by_flashinfer(
    logits: Any, call: int, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Any:
    """For min-p alone, or else top-k and top-p. A given seed spares it torch's generator, which a graph cannot read."""
    sampling, noise = importlib.import_module("flashinfer.sampling"), {"seed": 1, "offset": 4096 * call}
    if temperature == 0:
        return logits.argmax(-1)  # it has none of its own
    if top_k or not (top_p < 1 or min_p):
        scaled = logits.float() if temperature == 1 else logits.float() / temperature
        if top_k:
            return sampling.top_k_top_p_sampling_from_logits(scaled, top_k, top_p, **noise)
        return sampling.sampling_from_logits(scaled, **noise)
    weights = sampling.softmax(logits, None if temperature == 1 else temperature)
    if min_p:
        return sampling.min_p_sampling_from_probs(weights, min_p, **noise)
    return sampling.top_p_sampling_from_probs(weights, top_p, **noise)
