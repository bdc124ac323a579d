"""A report's cases for the delta rule: both passes against the recurrence in float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.delta_rule.op import NAMES, gated_delta_rule
from tilewright.kernels.delta_rule.reference import recurrence

_SECONDS = 900  # without tensor cores, each of a case's kernels is slow to compile


@dataclass(frozen=True)
class Variant:
    depth: int
    width: int
    shape: tuple[int, int, int]  # batch, heads and length, on a GPU
    prefers_bfloat16: bool = True
    group: int = 1
    is_packed: bool = False
    decays_by_channel: bool = False


_VARIANTS = {
    "size 64, float16": Variant(64, 64, (3, 100, 130), prefers_bfloat16=False),
    "size 128, shared keys": Variant(128, 128, (2, 4, 500), group=2),
    "sizes 256 and 40": Variant(256, 40, (2, 4, 333)),
    "one long sequence": Variant(64, 64, (1, 2, 5000)),
    "packed": Variant(128, 128, (1, 4, 900), is_packed=True),
    "one token": Variant(64, 64, (9, 4, 1), group=2),
    "a decay for each channel": Variant(128, 128, (2, 4, 500), decays_by_channel=True),
}


def cases(subject: Subject) -> Iterator[Case]:
    for name, variant in _VARIANTS.items():
        yield Case(f"gated_delta_rule {name}", "gated_delta_rule", partial(_check, subject, variant), _SECONDS)


def _check(subject: Subject, variant: Variant) -> Outcome:
    torch = import_torch()
    dtype = subject.sixteen_bit_dtype(variant.prefers_bfloat16)
    small = (3, 4, 1) if variant.shape[2] == 1 else (1, 2, 70)  # the relative error of two scalars would be luck
    shape = batch, heads, length = subject.size(variant.shape, small)
    keys = torch.randn(2, batch, heads // variant.group, length, variant.depth) + 0.3
    q, k = torch.nn.functional.normalize(keys, dim=-1).to(dtype)
    v, d_out = torch.randn(2, *shape, variant.width).to(dtype)
    log_decay = torch.rand(*shape, *[variant.depth] * variant.decays_by_channel) * -0.03
    if length > 1:
        log_decay[:, 0, length // 2] = -torch.inf
    tokens = [q, k, v, log_decay, torch.rand(shape), d_out]
    offsets = [torch.tensor([0, 3, 3, length - 1], dtype=torch.int32)] if variant.is_packed else []
    *tokens, d_out = (x[0].transpose(0, 1) if offsets else x for x in tokens)
    state, d_state = torch.randn(2, 3 if offsets else batch, heads, variant.depth, variant.width)

    def both_passes(function: Callable[..., Any], *tensors: Any) -> list[Any]:
        inputs = [x.detach().requires_grad_() for x in tensors[:6]]
        results = function(*inputs, *tensors[8:])
        return [*(x.detach() for x in results), *torch.autograd.grad(results, inputs, tensors[6:8])]

    def ours(*inputs: Any) -> Any:
        return gated_delta_rule(*inputs[:5], return_state=True, **dict(zip(NAMES[5:], inputs[5:], strict=False)))

    tensors = *tokens, state, d_out, d_state
    exact = both_passes(recurrence, *(x.double() for x in tensors), *offsets)
    names, tolerance = ("out", "state", *(f"d_{name}" for name in NAMES[:6])), 1.5 * torch.finfo(dtype).eps
    runs = subject.runs(partial(both_passes, ours), *tensors, *offsets)
    return judge(runs, *(Expected(name, each, tolerance) for name, each in zip(names, exact, strict=True)))
