"""A report's case for `fp8_linear`: both passes against float64."""

from collections.abc import Iterator
from functools import partial

from tilewright.harness.both_passes import judge_both_passes
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.fp8_linear.op import fp8_linear


def _check(subject: Subject) -> Outcome:
    torch, (tokens, depth, width) = import_torch(), subject.size((3000, 520, 2120), (140, 72, 136))
    learnt = {"x": torch.randn(tokens, depth), "weight": torch.randn(width, depth) / 16, "bias": torch.randn(width)}
    learnt = {name: each.half() for name, each in learnt.items()}
    return judge_both_passes(subject, fp8_linear, torch.nn.functional.linear, learnt, tolerance=0.045)


def cases(subject: Subject) -> Iterator[Case]:
    yield Case("fp8_linear", "fp8_linear", partial(_check, subject), 600)
