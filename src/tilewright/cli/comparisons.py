"""One line of a benchmark: an op and its rival are checked against float64, then timed in turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

import typer

from tilewright.cli.output import print_table
from tilewright.cli.timing import check_error, device_seconds
from tilewright.language.functions import cdiv

_MOST_CALLS = 16
_TURN_SECONDS = 4e-3  # a longer turn would meet the power limit


@dataclass(frozen=True)
class Comparison:
    shape: tuple[int, ...]
    case: str
    tflops: float
    rival_tflops: float
    ratio: float
    error: float
    rival_error: float

    def cells(self) -> list[str]:
        speeds = (f"{tflops:.{0 if tflops >= 100 else 1}f}" for tflops in (self.tflops, self.rival_tflops))
        errors = f"{self.error:.3e}", f"{self.rival_error:.3e}"
        return [" x ".join(map(str, self.shape)), self.case, *speeds, f"{self.ratio:.3f}", *errors]


def compare(
    torch: Any,
    shape: tuple[int, ...],
    case: str,
    *,
    inputs: Callable[[], Sequence[Any]],
    ours: Callable[..., Any],
    rival: Callable[..., Any],
    exact: Callable[..., Any],
    allowed_error: float,
    flops: float,
    checked: Callable[[Any], Any] = lambda result: result,
) -> Comparison:
    """`inputs` makes one set of arguments for the three functions. `checked` picks the part of a result that counts.

    The calls go round enough sets to miss the L2.
    """
    first = inputs()
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    count = min(max(cdiv(3 * cache_bytes, sum(x.nbytes for x in first)), 2), _MOST_CALLS)
    sets = [first, *(inputs() for _ in range(count - 1))]
    expected = checked(exact(*first))
    error, rival_error = (float((checked(each(*first)) - expected).norm() / expected.norm()) for each in (ours, rival))
    check_error(error, allowed_error, f"{case} at {shape}")
    del expected
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    rival(*first)
    end.record()
    end.synchronize()
    calls = min(max(int(_TURN_SECONDS * 1e3 / start.elapsed_time(end)), 2), _MOST_CALLS)
    rivals = [lambda call: ours(*sets[call % count]), lambda call: rival(*sets[call % count])]
    seconds, rival_seconds = device_seconds(torch, rivals, calls)
    speeds = flops / seconds / 1e12, flops / rival_seconds / 1e12, rival_seconds / seconds
    return Comparison(shape, case, *speeds, error, rival_error)


def report(
    title: str, rival: str, lines: Sequence[Comparison], *, mean_of: int = 0, errors_of: str = ""
) -> dict[str, Any]:
    """Prints a table and gives its figures, with the geometric mean of the first `mean_of` ratios.

    `errors_of` names whose errors stand beside ours, if not the rival's.
    """
    typer.echo(f"\n{title}")
    rows = [line.cells() for line in lines]
    figures: dict[str, Any] = {"lines": [asdict(line) for line in lines]}
    if mean_of:
        figures["geometric_mean"] = geometric_mean(line.ratio for line in lines[:mean_of])
        rows.insert(mean_of, ["geometric mean", "", "", "", f"{figures['geometric_mean']:.3f}"])
    print_table(("shape", "case", "TFLOP/s", rival, "ratio", "error", f"{errors_of or rival}'s error"), rows)
    return figures
