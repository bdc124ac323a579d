"""A report's cases for linear attention: both passes against the recurrence in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.linear_attention.op import linear_attention
from tilewright.kernels.linear_attention.reference import recurrence

_SECONDS = 900  # without tensor cores, each of a case's kernels is slow to compile


@dataclass(frozen=True)
class Variant:
    depth: int
    width: int
    shape: tuple[int, int, int]  # batch, heads and length, on a GPU
    prefers_bfloat16: bool = True
    decays_by_channel: bool = False


_VARIANTS = {
    "size 64, float16": Variant(64, 64, (3, 100, 130), prefers_bfloat16=False),
    "size 128": Variant(128, 128, (2, 4, 500)),
    "sizes 256 and 40": Variant(256, 40, (2, 4, 333)),
    "one long sequence": Variant(64, 64, (1, 2, 5000)),
    "a decay for each channel": Variant(64, 128, (2, 4, 500), decays_by_channel=True),
}


def cases(subject: Subject) -> Iterator[Case]:
    for name, variant in _VARIANTS.items():
        yield Case(f"linear_attention {name}", "linear_attention", partial(_check, subject, variant), _SECONDS)


def _check(subject: Subject, variant: Variant) -> Outcome:
    torch = import_torch()
    dtype, shape = subject.sixteen_bit_dtype(variant.prefers_bfloat16), subject.size(variant.shape, (1, 2, 70))
    q, k = torch.randn(2, *shape, variant.depth).to(dtype)
    v, d_out = torch.randn(2, *shape, variant.width).to(dtype)
    state, d_state = torch.randn(2, *shape[:2], variant.depth, variant.width)
    log_decay = torch.rand(q.shape if variant.decays_by_channel else shape) * -0.03
    log_decay[:, 0, shape[2] // 2] = -inf

    def both_passes(function: Callable[..., Any], *tensors: Any) -> list[Any]:
        inputs = [x.detach().requires_grad_() for x in tensors[:5]]
        results = function(*inputs)
        return [*(x.detach() for x in results), *torch.autograd.grad(results, inputs, tensors[5:])]

    def ours(*inputs: Any) -> Any:
        return linear_attention(*inputs[:4], initial_state=inputs[4], return_state=True)

    tensors = q, k, v, log_decay, state, d_out, d_state
    exact = both_passes(recurrence, *(x.double() for x in tensors))
    names, tolerance = ("out", "state", "d_q", "d_k", "d_v", "d_log_decay", "d_initial_state"), torch.finfo(dtype).eps
    runs = subject.runs(partial(both_passes, ours), *tensors)
    return judge(runs, *(Expected(name, each, tolerance) for name, each in zip(names, exact, strict=True)))
