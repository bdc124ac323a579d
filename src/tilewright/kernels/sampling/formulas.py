"""What `sample` should draw from, by sorting in float64, and a test of whether it did."""

from math import inf, log, sqrt
from typing import Any

_ROUNDING = 1e-5  # of top-p's and min-p's cuts
_FALSE_ALARMS = 1e-6


def probabilities(
    torch: Any,
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    min_p_first: bool = False,
) -> Any:
    """For a matrix with no NaN or +inf, and a temperature above 0."""
    temperature, top_k, top_p, min_p = (
        torch.as_tensor(each, dtype=torch.float64, device=logits.device).expand(len(logits))[:, None]
        for each in (temperature, top_k, top_p, min_p)
    )
    ordered, order = logits.double().sort(-1, descending=True)
    greater = torch.searchsorted(-ordered, -ordered)  # how many are, so a tie has the rank of its first
    weights = ((ordered - ordered[:, :1]) / temperature).exp()
    is_likely = weights >= min_p
    weights = weights * (greater < top_k.where(top_k > 0, inf)) * (is_likely | (not min_p_first))
    above = (weights.cumsum(-1) - weights).gather(-1, greater) / weights.sum(-1, keepdim=True)
    weights = weights * ((above < top_p) | (greater == 0) | (top_p == 1)) * is_likely
    return torch.empty_like(weights).scatter_(-1, order, weights / weights.sum(-1, keepdim=True))


def _count(flags: Any) -> int:
    return round(float(flags.sum()))


def fault_in(torch: Any, tokens: Any, logits: Any, **settings: Any) -> str | None:
    """Why these are not a draw from each row, if that can be seen.

    A token's place in its row's cumulative distribution is uniform, which Kolmogorov and Smirnov's distance tests.
    """
    if _count((tokens < 0) | (tokens >= logits.shape[-1])):
        return "A token is not in the vocabulary."
    if isinstance(temperature := settings.get("temperature"), int | float) and temperature == 0:
        return "A token is not the argmax." if _count(tokens != logits.argmax(-1)) else None
    top_p, min_p = settings.get("top_p", 1.0), settings.get("min_p", 0.0)
    loose = settings | {"top_p": top_p + _ROUNDING, "min_p": min_p * (1 - _ROUNDING)}
    exact, drawn = probabilities(torch, logits, **loose), tokens[:, None]
    own = exact.gather(-1, drawn)
    if count := _count(own == 0):
        return f"The tokens of {count} rows should have been filtered out."
    jitter = torch.rand(len(own), dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(own.device)
    is_earlier = torch.arange(logits.shape[-1], device=own.device) < drawn
    for order, is_before in (("index", is_earlier), ("probability", (exact > own) | (exact == own) & is_earlier)):
        places = ((exact * is_before).sum(-1) + jitter * own[:, 0]).sort().values
        below = torch.arange(len(places), device=own.device) / len(places)
        distance = float((places - below).maximum(below + 1 / len(places) - places).max())
        if distance > (allowed := sqrt(log(2 / _FALSE_ALARMS) / (2 * len(places)))):
            return f"By {order}, the tokens are {distance:.3g} from their distribution, and {allowed:.3g} is allowed."
    return None
