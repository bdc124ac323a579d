"""`tilewright report`."""

import json
import platform
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright import __version__
from tilewright.cli.bench import OPS, figures_of
from tilewright.cuda import driver, nvrtc
from tilewright.errors import InvalidValueError, PerformanceWarning
from tilewright.harness.families import offered
from tilewright.harness.gpu import first_gpu, torch_with_gpu
from tilewright.harness.isolation import Child
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.output import check_writable, print_table
from tilewright.harness.subjects import Subject, import_torch
from tilewright.targets import as_target, nearest_target

_BENCHMARK_SECONDS = 1800
_MOST_HANGS = 3  # in a group, since each costs minutes
_SHOWN_FAILURES = 10
_SIMULATE_HINT = "With no GPU, `tilewright report --simulate sm_90` runs small cases in the simulator."


def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where the report goes.")] = Path("tilewright-report.json"),
    simulate: Annotated[
        str | None, typer.Option(metavar="TARGET", help="Run small cases in the simulator, and no benchmark.")
    ] = None,
    only: Annotated[str, typer.Option(metavar="PATTERN", help="Only the cases whose names have a match.")] = "",
    bench: Annotated[bool, typer.Option(help="Run the benchmark after the checks.")] = True,
) -> None:
    """Check the instructions and ops on this GPU, run the benchmark, and write a report to send us."""
    check_writable(out)
    subject = Subject(as_target(simulate).name, True) if simulate else _gpu()
    cases = [case for part in offered("conformance", "cases") for case in part(subject)]
    if bench and not simulate:
        cases += [Case(f"bench {op}", op, partial(_benchmark, op), _BENCHMARK_SECONDS, True) for op in OPS]
    if not write_report(out, _setting(subject), _matching(cases, only)):
        raise typer.Exit(1)


def _gpu() -> Subject:
    device = first_gpu(_SIMULATE_HINT)
    torch_with_gpu()
    return Subject(nearest_target(device.capability).name, False)


def _matching(cases: list[Case], pattern: str) -> list[Case]:
    try:
        matching = [case for case in cases if re.search(pattern, case.name)]
    except re.error as error:
        raise InvalidValueError(f"--only takes a regular expression, and {pattern!r} is not one: {error}.") from None
    if not matching:
        groups = ", ".join(dict.fromkeys(case.name.split()[0].partition(".")[0] for case in cases))
        raise InvalidValueError(f"No case's name has a match for {pattern!r}.", f"The names start with: {groups}.")
    return matching


def _setting(subject: Subject) -> dict[str, Any]:
    setting: dict[str, Any] = {"target": subject.target, "simulated": subject.is_simulated}
    if not subject.is_simulated:
        device = driver.device(0)
        setting |= {"gpu": device.name, "capability": device.capability, "sms": device.sms}
        setting["gpu_bytes"] = int(driver.call("cuDeviceTotalMem", device.handle))
        with suppress(OSError):  # which WSL and some containers lack
            setting["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
        setting |= {"driver_cuda": "{}.{}".format(*driver.version()), "nvrtc": "{}.{}".format(*nvrtc.version())}
    setting |= {"tilewright": __version__, "torch": str(import_torch().__version__)}
    setting |= {package: metadata.version(package) for package in ("cuda-bindings", "numpy")}
    return setting | {"python": platform.python_version(), "cpu": platform.machine()}


def _benchmark(op: str) -> Outcome:
    torch = torch_with_gpu()
    torch.cuda.empty_cache()  # a benchmark may start processes of its own
    tables = figures_of(torch, op)
    if not any(table.rows for table in tables):
        return Outcome("skipped", tables[0].title)
    return Outcome("passed", details={"tables": [asdict(table) for table in tables]})


def write_report(out: Path, setting: dict[str, Any], cases: list[Case]) -> bool:
    """Gives whether nothing failed. The file is written after each case, in case the machine goes down."""
    typer.echo(", ".join(f"{name} {value}" for name, value in setting.items()))
    ended: list[tuple[Case, Outcome]] = []
    entries: list[dict[str, Any]] = []

    def save() -> None:
        whole = {"setting": setting, "not_run": [case.name for case in cases[len(entries) :]], "cases": entries}
        out.write_text(json.dumps(whole, indent=1) + "\n")

    save()
    with closing(Child(import_torch)) as child:
        for case in cases:
            start, reason = time.monotonic(), _reason_to_skip(case, ended)
            outcome = Outcome("skipped", reason) if reason else child.run(partial(_seeded, case.work), case.seconds)
            ended.append((case, outcome))
            entry = {"name": case.name, "status": outcome.status, "seconds": round(time.monotonic() - start, 1)}
            entries.append(_without_paths(entry | {"reason": outcome.reason} | outcome.details))
            save()
            typer.echo(f"[{len(ended)}/{len(cases)}] {case.name}: {outcome.status}")
    _summarise(ended)
    typer.echo(f"Wrote {out}. It holds no user names, host names or paths.")
    return not any(outcome.is_failure for _, outcome in ended)


def _reason_to_skip(case: Case, ended: list[tuple[Case, Outcome]]) -> str:
    hangs = sum(outcome.status == "hung" for other, outcome in ended if other.group == case.group)
    is_hopeless = hangs >= (1 if case.is_benchmark else _MOST_HANGS)
    return f"{hangs} of the cases of {case.group} hung before it." if is_hopeless else ""


def _seeded(work: Callable[[], Outcome]) -> Outcome:
    """Also notes spills, which another compiler or chip may bring."""
    import_torch().manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PerformanceWarning)
        outcome = work()
    notes = sorted({str(each.message) for each in caught if each.category is PerformanceWarning})
    return replace(outcome, details=outcome.details | {"warnings": notes}) if notes else outcome


def _without_paths(value: Any) -> Any:
    """Messages from torch and the driver may name files, and so their owner."""
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_paths(each) for each in value]
    if not isinstance(value, str):
        return value
    return re.sub(r"""(?<=')/[^'\n]+(?=')|(?<=")/[^"\n]+(?=")|(?<![\w)\]])/[^\s'"]+""", "<path>", value)


def _summarise(ended: list[tuple[Case, Outcome]]) -> None:
    counts: dict[str, Counter[str]] = {}
    for case, outcome in ended:
        counts.setdefault("bench" if case.is_benchmark else case.group, Counter())[outcome.status] += 1
    print_table(("group", "cases"), [(group, _listed(count.items())) for group, count in counts.items()])
    for line in _failures(ended):
        typer.echo(line)


def _listed(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts)


def _failures(ended: list[tuple[Case, Outcome]]) -> Iterator[str]:
    failures = [(case, outcome) for case, outcome in ended if outcome.is_failure]
    for case, outcome in failures[:_SHOWN_FAILURES]:
        yield f"{case.name}: {outcome.status}. {outcome.reason.splitlines()[0]}"
    if len(failures) > _SHOWN_FAILURES:
        yield f"The report has {len(failures) - _SHOWN_FAILURES} more failures."
    if any(outcome.status == "rounds otherwise" for _, outcome in failures):
        yield "Where an instruction rounds otherwise, the simulator's model needs mending; the GPU is not at fault."
