"""Random routing, and grouped products in float64, for the benchmarks and the report."""

from itertools import pairwise
from typing import Any

from tilewright.harness.subjects import import_torch

ROUTINGS = "even", "skewed"


def routed(torch: Any, tokens: int, count: int, top: int, routing: str, device: str = "cpu") -> Any:
    """Each token's experts. If they are skewed, an expert's odds go by Zipf's law."""
    scores = -torch.empty(tokens, count, device=device).exponential_().log()
    if routing == "skewed":
        scores -= (1 + torch.randperm(count, device=device)).log()
    return scores.topk(top).indices.int()


def random_offsets(torch: Any, rows: int, groups: int, routing: str, device: str = "cpu") -> Any:
    in_order = routed(torch, rows, groups, 1, routing, device).flatten().sort().values
    return torch.searchsorted(in_order, torch.arange(groups + 1, device=device).int(), out_int32=True)


def exact_grouped_matmul(a: Any, b: Any, offsets: Any) -> Any:
    bounds, torch = offsets.tolist(), import_torch()
    products = [a[slice(*rows)].double() @ each.double() for rows, each in zip(pairwise(bounds), b, strict=True)]
    return torch.nn.functional.pad(torch.cat(products), (0, 0, bounds[0], len(a) - bounds[-1]))
