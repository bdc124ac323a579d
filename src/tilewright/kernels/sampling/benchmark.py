"""`sample` against FlashInfer, where that is installed, and against torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tilewright.errors import CudaError
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Ratios, Table, ratio_text, shape_text, speed_text
from tilewright.harness.timing import device_seconds
from tilewright.kernels.sampling.formulas import fault_in
from tilewright.kernels.sampling.op import sample
from tilewright.kernels.sampling.rivals import by_flashinfer, by_torch, has_flashinfer


class Work(NamedTuple):
    shape: tuple[int, int]
    spread: float  # the logits' deviation: 2 leaves a quarter of them in a nucleus of 0.9, and 6 a few dozen
    settings: dict[str, Any]
    is_narrow: bool = False  # whether the logits have 16 bits

    @property
    def case(self) -> str:
        return ", ".join([f"spread {self.spread:g}", *(f"{name} {value}" for name, value in self.settings.items())])


_TOP_P, _BOTH = {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}
DESIGNED_FOR = [Work((rows, 128256), spread, _TOP_P) for rows in (1, 64) for spread in (2, 6)]
OTHERS = [
    *(Work((rows, 128256), 2, _BOTH) for rows in (1, 64)),
    *(Work((64, 128256), 2, each) for each in ({"temperature": 0}, {"temperature": 0.7}, {"min_p": 0.05})),
    Work((64, 128256), 0.5, {"top_p": 0.1}),
    Work((64, 128256), 2, {"top_k": 10000}),
    Work((5, 32000), 3, {"temperature": 0.8, "top_p": 0.95}, is_narrow=True),
    Work((37, 50257), 3, _BOTH, is_narrow=True),
    Work((200, 151936), 4, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}, is_narrow=True),
    Work((24, 262208), 3, {"top_p": 0.95}, is_narrow=True),
    Work((700, 201088), 3, _TOP_P, is_narrow=True),
]
_CALLS, _CHECKED_ROWS = 8, 64


@dataclass(frozen=True)
class SampleLine:
    work: Work
    dtype: str
    seconds: float
    of_rivals: dict[str, float]  # their seconds

    def cells(self) -> list[str]:
        rivals = [[speed_text(1e6 * each), ratio_text(each / self.seconds)] for each in self.of_rivals.values()]
        own = shape_text(self.work.shape), f"{self.dtype}, {self.work.case}", speed_text(1e6 * self.seconds)
        return [*own, *(cell for pair in rivals for cell in pair)]


def _rivals(torch: Any) -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {"FlashInfer": by_flashinfer} if has_flashinfer() else {}
    return found | {"torch": lambda logits, call, **settings: by_torch(torch, logits, **settings)}


def measure(torch: Any, work: Work, dtype: str, device: str = "cuda") -> SampleLine:
    """Every call has the same logits, which so stay in the L2 if they fit, as they do after a model's last product."""
    logits, rivals = (work.spread * torch.randn(work.shape, device=device)).to(getattr(torch, dtype)), _rivals(torch)
    tokens = sample(logits, **work.settings)
    if fault := fault_in(torch, tokens[-_CHECKED_ROWS:], logits[-_CHECKED_ROWS:], **work.settings):
        raise CudaError(f"sample at {work.shape}, {work.case}, is wrong. {fault}")
    turns = [partial(rival, logits, **work.settings) for rival in rivals.values()]
    with trying_rival(torch):
        for turn in turns:
            turn(0)
    ours, *theirs = device_seconds(torch, [lambda _: sample(logits, **work.settings), *turns], _CALLS)
    return SampleLine(work, dtype, ours, dict(zip(rivals, theirs, strict=True)))


def table_of(title: str, summary: str, rivals: list[str], lines: list[SampleLine | Skipped]) -> Table:
    timed = [line for line in lines if isinstance(line, SampleLine)]
    headings = ["Shape", "Case", "µs", *(heading for name in rivals for heading in (name, "Ratio"))]
    ratios = [Ratios(summary, name, [x.of_rivals[name] / x.seconds for x in timed]) for name in rivals if timed]
    return Table(title, headings, [line.cells() for line in timed], skips_in(lines), ratios)


def bench_sample(torch: Any) -> Iterator[Table]:
    for title, summary, works in (
        ("Top-p from logits", "`sample`, top-p", DESIGNED_FOR),
        ("Other filters and shapes, which it was not tuned on", "`sample`, other cases", OTHERS),
    ):
        types = [sixteen_bit_type(torch) if work.is_narrow else "float32" for work in works]
        pairs = zip(works, types, strict=True)
        lines = [or_skipped(torch, w.shape, w.case, partial(measure, torch, w, dtype)) for w, dtype in pairs]
        yield table_of(title, summary, list(_rivals(torch)), lines)


BENCHMARKS = {"sample": bench_sample}
