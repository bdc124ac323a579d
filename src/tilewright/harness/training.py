"""Times both passes of a layer against several rivals, with the memory that each takes.

The calls are eager, since some rivals synchronise, and last so long that the host keeps ahead.
"""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, shape_text
from tilewright.harness.timing import check_error, in_turns

Function = Callable[..., Any]
CHECKED_ROWS = 256
# At the power limit the clock swings by a tenth over some tenths of a second, and remembers the rival that ran before.
_LEAD_SECONDS, _TURN_SECONDS, _ROUNDS = 0.1, 0.6, 3


class Timed(NamedTuple):
    name: str
    seconds: float
    peak_bytes: int
    error: float


class Race(NamedTuple):
    shape: tuple[int, ...]
    case: str
    entries: list[Timed]  # ours first
    skipped: list[Skipped]


def installed(module: str) -> Any:
    """The module, or None without its package."""
    return importlib.util.find_spec(module.partition(".")[0]) and importlib.import_module(module)


def gradient_of_first(torch: Any, layer: Function, inputs: Sequence[Any], d_out: Any) -> Any:
    """Works out those of all the floats among `inputs`."""
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    out = layer(*leaves)
    return torch.autograd.grad(out, [each for each in leaves if each.requires_grad], d_out)[0]


def _seconds(torch: Any, step: Callable[[], Any]) -> float:
    """The mean of steps that fill a turn, once the GPU has come to its working clock."""
    seconds = _mean_seconds(torch, step, 1)
    for span in (_LEAD_SECONDS, _TURN_SECONDS):
        seconds = _mean_seconds(torch, step, ceil(span / seconds))
    return seconds


def _mean_seconds(torch: Any, step: Callable[[], Any], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


def race(
    torch: Any,
    shape: tuple[int, ...],
    case: str,
    steps: Mapping[str, Callable[[], Any]],
    exact: Any,
    allowed_error: float,
) -> Race:
    """The first step is ours. Each gives a tensor whose first rows should be `exact`."""

    def tried(name: str) -> Timed:
        steps[name]()  # which compiles
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), steps[name]()
        peak = torch.cuda.max_memory_allocated() - before
        return Timed(name, 0, peak, float((result[: len(exact)] - exact).norm() / exact.norm()))

    def rival(name: str) -> Timed:
        with trying_rival(torch):
            return tried(name)

    ours, *others = steps
    check_error((first := tried(ours)).error, allowed_error, f"{case} at {shape}")
    lines = [first, *(or_skipped(torch, shape, name, partial(rival, name)) for name in others)]
    entries = [line for line in lines if isinstance(line, Timed)]
    seconds = in_turns([partial(_seconds, torch, steps[entry.name]) for entry in entries], _ROUNDS)
    timed = [entry._replace(seconds=each) for entry, each in zip(entries, seconds, strict=True)]
    return Race(shape, case, timed, [line for line in lines if isinstance(line, Skipped)])


def table_of_races(title: str, summary: str, races: Sequence[Race | Skipped], notes: Sequence[str] = ()) -> Table:
    run = [each for each in races if isinstance(each, Race)]
    rows = [
        [
            *(shape_text(shape), case, name, f"{seconds * 1e3:.2f}", ratio_text(seconds / entries[0].seconds)),
            *(f"{peak_bytes / 1e9:.2f}", error_text(error)),
        ]
        for shape, case, entries, _ in run
        for name, seconds, peak_bytes, error in entries
    ]
    ratios = [min(x.seconds for x in each.entries[1:]) / each.entries[0].seconds for each in run if each.entries[1:]]
    headings = "Shape", "Case", "By", "ms", "Over ours", "Peak GB", "Error"
    skips = skips_in([*races, *(line for each in run for line in each.skipped)])
    return Table(title, headings, rows, [*skips, *notes], [Ratios(summary, "the best rival", ratios)] if ratios else [])
