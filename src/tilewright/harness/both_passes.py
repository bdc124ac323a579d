"""Holds a layer's result and its gradients against float64."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Outcome
from tilewright.harness.subjects import Subject, import_torch


def both_passes(layer: Callable[..., Any], *tensors: Any) -> list[Any]:
    """The result, and the gradient of each float tensor. The result's own gradient is the same in any type."""
    torch, given = import_torch(), [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
    out = layer(*given)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, [each for each in given if each.requires_grad], d_out)]


def judge_both_passes(
    subject: Subject, ours: Callable[..., Any], exact: Callable[..., Any], learnt: Mapping[str, Any], *integers: Any,
    tolerance: float,
) -> Outcome:  # fmt: skip
    right = both_passes(exact, *(each.double() for each in learnt.values()), *integers)
    names = "out", *(f"d_{name}" for name in learnt)
    expected = (Expected(name, each, tolerance) for name, each in zip(names, right, strict=True))
    return judge(subject.runs(partial(both_passes, ours), *learnt.values(), *integers), *expected)
