"""A report's cases for `sample`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.sampling.formulas import fault_in
from tilewright.kernels.sampling.op import sample

_SECONDS = 120
# The type, the shape on a GPU and simulated, and the settings.
_CASES: dict[str, tuple[str, tuple[int, int], tuple[int, int], dict[str, Any]]] = {
    "temperature": ("float16", (50000, 300), (24, 300), {"temperature": 0.7}),
    "top-k, unaligned": ("bfloat16", (300, 50257), (6, 1001), {"top_k": 40}),
    "top-p": ("float32", (20000, 1000), (24, 1000), {"top_p": 0.6}),
    "top-p, few rows": ("float32", (4, 128256), (2, 70000), {"top_p": 0.9}),
    "all filters": ("bfloat16", (48, 300000), (6, 1000), {"top_k": 5000, "top_p": 0.8, "min_p": 0.01}),
}


def cases(subject: Subject) -> Iterator[Case]:
    for name, (dtype, on_gpu, simulated, settings) in _CASES.items():
        check = partial(check_sample, subject, dtype, subject.size(on_gpu, simulated), settings)
        yield Case(f"sample {dtype}, {name}", "sample", check, _SECONDS)


def check_sample(subject: Subject, dtype: str, shape: tuple[int, int], settings: dict[str, Any]) -> Outcome:
    torch = import_torch()
    logits = (2 * torch.randn(shape)).to(getattr(torch, dtype))
    logits[:, ::7] = -torch.inf
    runs = subject.runs(lambda x, seeds: [sample(x, seeds=seeds, **settings)], logits, torch.arange(shape[0]))
    first, *others = (tokens for (tokens,) in runs)
    if not all(torch.equal(first, other) for other in others):
        return Outcome("wrong", "The same seeds gave other tokens in a later run.")
    fault = fault_in(torch, first, logits, **settings)
    return Outcome("wrong", fault) if fault else Outcome("passed")
