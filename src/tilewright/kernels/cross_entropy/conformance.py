"""A report's cases for `linear_cross_entropy`: both passes against float64."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.both_passes import judge_both_passes
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.cross_entropy.op import linear_cross_entropy
from tilewright.kernels.cross_entropy.reference import exact_loss

_FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "mean": ("bfloat16", {}),
    "of each token, with every term": (
        "float16",
        {"reduction": "none", "softcap": 8.0, "z_loss": 1e-3, "label_smoothing": 0.1},
    ),
}


def _check(subject: Subject, dtype: str, settings: dict[str, Any]) -> Outcome:
    torch, (tokens, hidden, vocabulary) = import_torch(), subject.size((4000, 264, 7001), (40, 72, 201))
    x, weight = torch.randn(tokens, hidden), torch.randn(vocabulary, hidden) * 2 / hidden**0.5
    x[::9] *= 20  # whose labels' logits lie too far below the largest to serve as references
    labels = torch.randint(vocabulary, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, -100)
    learnt = {"x": x.to(getattr(torch, dtype)), "weight": weight.to(getattr(torch, dtype))}
    ours, exact = (partial(each, **settings) for each in (linear_cross_entropy, exact_loss))
    return judge_both_passes(subject, ours, exact, learnt, labels, tolerance=torch.finfo(learnt["x"].dtype).eps)


def cases(subject: Subject) -> Iterator[Case]:
    for name, form in _FORMS.items():
        yield Case(f"linear_cross_entropy, {name}", "linear_cross_entropy", partial(_check, subject, *form), 600)
