"""A report's cases for `fft_conv`, each with its gradients."""

from collections.abc import Iterator
from functools import partial

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.fft_conv.benchmark import by_torch_fft, with_gradients
from tilewright.kernels.fft_conv.op import fft_conv

_SECONDS = 300
_TOLERANCES = {"float16": 1.5e-3, "bfloat16": 1e-2, "float32": 3e-6}
_SHAPES = {  # batch, channels, length and taps, on a GPU and simulated
    "1024": ((16, 600, 1024, 1024), (2, 1, 1024, 1024)),
    "4096": ((8, 300, 4096, 4096), (1, 1, 4096, 4096)),
    "short": ((33, 70, 200, 200), (3, 2, 200, 200)),
    "odd": ((5, 67, 1999, 700), (2, 2, 301, 70)),
    "long": ((3, 40, 14113, 9000), (1, 1, 4201, 90)),
    "tiny": ((70, 300, 50, 40), (9, 2, 13, 9)),
    "65536": ((3, 40, 65536, 65536), (1, 1, 14400, 14400)),
    "long circle": ((3, 40, 40001, 30000), (2, 1, 8200, 900)),
}
_CASES = [
    ("bfloat16", "1024", False),
    ("bfloat16", "4096", False),
    ("float16", "4096", True),
    ("float16", "short", True),
    ("float16", "odd", False),
    ("float16", "long", True),
    ("float32", "odd", True),
    ("float16", "tiny", True),
    ("bfloat16", "65536", True),
    ("float16", "long circle", False),
]


def cases(subject: Subject) -> Iterator[Case]:
    for dtype, shape, causal in _CASES:
        name = f"fft_conv {dtype}, {shape}, {'causal' if causal else 'circular'}"
        yield Case(name, "fft_conv", partial(check_fft_conv, subject, dtype, shape, causal), _SECONDS)


def check_fft_conv(subject: Subject, dtype: str, shape: str, causal: bool) -> Outcome:
    torch, (batch, channels, length, taps) = import_torch(), subject.size(*_SHAPES[shape])
    shapes = (batch, channels, length), (channels, taps), (batch, channels, length)
    inputs = [torch.randn(each).to(getattr(torch, dtype)) for each in shapes]
    reference = partial(by_torch_fft, torch, torch.float64, causal=causal)
    exact = with_gradients(torch, reference, *(each.double() for each in inputs))
    runs = subject.runs(partial(with_gradients, torch, partial(fft_conv, causal=causal)), *inputs)
    names = "out", "gradient of u", "gradient of kernel"
    return judge(runs, *(Expected(*pair, _TOLERANCES[dtype]) for pair in zip(names, exact, strict=True)))
