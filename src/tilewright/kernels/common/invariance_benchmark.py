"""What `batch_invariant=True` costs an op, against the same call without it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright.errors import CudaError
from tilewright.harness.skipping import or_skipped, skips_in
from tilewright.harness.tables import Ratios, Table, ratio_text, shape_text, speed_text
from tilewright.harness.timing import check_error, device_seconds

_CALLS = 8


class Trial(NamedTuple):
    shape: tuple[int, ...]
    case: str
    inputs: Callable[[], Sequence[Any]]  # the first has the rows
    function: Callable[..., Any]
    exact: Callable[..., Any]
    row_axis: int = 0


def measure(torch: Any, trial: Trial) -> list[float]:
    """Seconds with the keyword, and without. Each call has inputs of its own, which keeps weights out of the L2."""
    sets, what = [trial.inputs() for _ in range(_CALLS)], f"{trial.case} at {trial.shape}"
    (rows, *others), invariant = sets[0], partial(trial.function, batch_invariant=True)
    together, exact = invariant(rows, *others), trial.exact(*(each.double() for each in sets[0]))
    check_error(float((together - exact).norm() / exact.norm()), 2 * torch.finfo(together.dtype).eps, what)
    alone = invariant(rows.narrow(trial.row_axis, -1, 1).contiguous(), *others)
    if changed := round(float((alone != together.narrow(trial.row_axis, -1, 1)).sum())):
        raise CudaError(f"{what} is not batch invariant: {changed} elements of its last row have other bits alone.")
    del together, exact
    return device_seconds(torch, [lambda i: invariant(*sets[i]), lambda i: trial.function(*sets[i])], _CALLS)


def cost_table(torch: Any, op: str, trials: Iterable[Trial]) -> Table:
    lines = [(each, or_skipped(torch, each.shape, each.case, partial(measure, torch, each))) for each in trials]
    timed = [(trial, seconds[0], seconds[1]) for trial, seconds in lines if isinstance(seconds, list)]
    rows = [
        [shape_text(trial.shape), trial.case, speed_text(1e6 * own), speed_text(1e6 * usual), ratio_text(usual / own)]
        for trial, own, usual in timed
    ]
    summary = [Ratios(f"{op}, batch invariant", "the default", [usual / own for _, own, usual in timed])] * bool(timed)
    headings = "Shape", "Case", "µs", "By default", "Ratio"
    return Table(f"{op} with `batch_invariant=True`", headings, rows, skips_in(line for _, line in lines), summary)
