"""A report's cases for `gated_mlp` and `gated_activation`: both passes against float64."""

from collections.abc import Iterator
from functools import partial

from tilewright.harness.both_passes import judge_both_passes
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.gated_mlp.op import NAMES, gated_mlp
from tilewright.kernels.gated_mlp.reference import FP8_ERROR, plain_activation, plain_mlp

_SECONDS, _TOLERANCE = 600, 2**-10


def _check_layer(subject: Subject, activation: str, fp8: bool) -> Outcome:
    torch, (tokens, hidden, inner) = import_torch(), subject.size((3000, 520, 2120), (40, 72, 136))
    weights = [torch.randn(n, k) / k**0.5 for n, k in ((inner, hidden), (inner, hidden), (hidden, inner))]
    learnt = {name: each.half() for name, each in zip(NAMES, (torch.randn(tokens, hidden), *weights), strict=True)}
    layers = partial(gated_mlp, activation=activation, fp8=fp8), partial(plain_mlp, activation=activation)
    return judge_both_passes(subject, *layers, learnt, tolerance=FP8_ERROR if fp8 else _TOLERANCE)


def _check_activation(subject: Subject) -> Outcome:
    gate, up = import_torch().randn(subject.size((3000, 4240), (20, 600))).half().chunk(2, 1)
    learnt = {"gate": gate, "up": up}
    return judge_both_passes(subject, gated_activation, plain_activation, learnt, tolerance=_TOLERANCE)


def cases(subject: Subject) -> Iterator[Case]:
    for activation, fp8 in (("swiglu", False), ("geglu", False), ("swiglu", True)):
        check = partial(_check_layer, subject, activation, fp8)
        yield Case(f"gated_mlp {activation}{', fp8' * fp8}", "gated_mlp", check, _SECONDS)
    yield Case("gated_activation", "gated_activation", partial(_check_activation, subject), _SECONDS)
