"""Tries each configuration of a kernel on one call: traces it, compiles it and times it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

from tilewright.cuda import nvrtc, stopwatch
from tilewright.cuda.driver import Device
from tilewright.errors import Error, PerformanceWarning, ResourceError, UnsupportedError
from tilewright.runtime.calls import Call
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.options import compiled_keywords, grid_for
from tilewright.runtime.places import Place
from tilewright.runtime.progress import progress_bar
from tilewright.runtime.tuning.stand_ins import StandIns
from tilewright.runtime.variants import Prepared, Specialisation

if TYPE_CHECKING:
    from rich.progress import Progress

_ROUNDS, _FEWEST_ROUNDS = 15, 3
_ENOUGH_SECONDS = 0.1  # of one configuration's runs
_HOPELESS = 1.5  # times the fastest


@dataclass(frozen=True)
class Trial:
    """How one configuration did: its median `seconds`, or None and why it was `skipped`."""

    config: dict[str, Any]
    seconds: float | None
    skipped: str | None


def with_config(kernel: Kernel, keywords: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The call's grid may be a function of all the other keywords."""
    merged = keywords | config
    if callable(grid := keywords.get("grid")):
        merged["grid"] = grid(kernel._defaults | (kernel._function.__kwdefaults__ or {}) | merged)
    return merged


@dataclass
class Search:
    kernel: Kernel
    call: Call
    keywords: dict[str, Any]
    configs: list[dict[str, Any]]
    place: Place
    refusals: dict[int, Exception] = field(default_factory=dict)

    def first_that_fits(self) -> int:
        for number in range(len(self.configs)):
            if self.fits(number):
                return number
        raise self._none_fits()

    def fits(self, number: int) -> bool:
        with self._skipping(number):
            self.traced(number)
        return number not in self.refusals

    def traced(self, number: int) -> Specialisation:
        keywords = with_config(self.kernel, self.keywords, self.configs[number])
        known, arguments = self.kernel._specialised(self.call.nested(), self.place.target, compiled_keywords(keywords))
        tasks, _ = known.program.sizes.checked_counts(arguments)
        grid_for(known.facts, tasks, keywords.get("grid"), resident_clusters=2**31)  # for its refusals
        return known

    def trials(self, shows_progress: bool) -> dict[int, Trial]:
        """By each configuration's number, with the fastest first."""
        device, trials = self.place.machine, dict[int, Trial]()
        assert isinstance(device, Device)

        def measure(stream: int) -> None:
            if stopwatch.is_capturing(device, stream):
                raise UnsupportedError(
                    "A kernel cannot be tuned while a CUDA graph is captured.", "Call it once before the capture."
                )
            with progress_bar(shows_progress) as progress:
                ready = self._prepared(device, progress)
                stand_ins = StandIns(self.call, [self.traced(number).program for number in ready], device)
                with stopwatch.stopwatch(device, stream, stand_ins.resets, stand_ins.flushed) as watch:
                    timers = {
                        number: partial(watch.seconds, partial(each.launch, stand_ins.addresses))
                        for number, each in ready.items()
                    }
                    seconds = _race(timers, progress)
                for number in sorted(seconds, key=seconds.__getitem__):
                    trials[number] = Trial(dict(self.configs[number]), seconds[number], None)
            fastest = next(iter(trials))
            if shows_progress:
                skipped = f", and {len(self.refusals)} skipped" if self.refusals else ""
                progress.console.out(
                    f"{self.kernel.__name__}: {self.configs[fastest]} takes {seconds[fastest] * 1e6:,.1f} us, "
                    f"the fastest of {len(seconds)} timed{skipped}.",
                    highlight=False,
                )
            nvrtc.compile_program(self.traced(fastest).program, device.capability)  # for its warnings

        self.call.run(measure)
        return trials | {n: Trial(dict(self.configs[n]), None, _reason(e)) for n, e in sorted(self.refusals.items())}

    def _prepared(self, device: Device, progress: Progress) -> dict[int, Prepared]:
        """NVRTC lets go of the interpreter's lock, so it compiles on every core while this thread traces."""
        task = progress.add_task(f"{self.kernel.__name__}: compiling", total=len(self.configs))
        builds: dict[int, Future[nvrtc.Binary]] = {}
        ready = {}
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for number in range(len(self.configs)):
                with self._skipping(number):
                    builds[number] = pool.submit(nvrtc.compile_quietly, self.traced(number).program, device.capability)
                    builds[number].add_done_callback(lambda _: progress.advance(task))
            progress.advance(task, len(self.refusals))
            for number, build in builds.items():
                with self._skipping(number), warnings.catch_warnings(action="ignore", category=PerformanceWarning):
                    build.result()
                    keywords = with_config(self.kernel, self.keywords, self.configs[number])
                    ready[number] = self.kernel._prepare(self.call.nested(), self.place, **keywords)
        finally:
            pool.shutdown(cancel_futures=True)
        if not ready:
            raise self._none_fits()
        return ready

    @contextmanager
    def _skipping(self, number: int) -> Iterator[None]:
        try:
            yield
        except (Error, AssertionError) as error:  # an author's assert rules out constants that do not go together
            self.refusals[number] = error

    def _none_fits(self) -> Exception:
        first, *_ = self.refusals.values()
        if len({str(error) for error in self.refusals.values()}) == 1:
            return first  # the configuration is not to blame
        reasons = "\n".join(f"{self.configs[n]}: {_reason(error)}" for n, error in sorted(self.refusals.items()))
        return ResourceError(f"No configuration of {self.kernel.__name__} fits {self.place.target}.", reasons)


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or "an assert failed"


def _race(timers: Mapping[int, Callable[[], float]], progress: Progress) -> dict[int, float]:
    """They take turns, so that a GPU that is heating up slows them alike."""
    times: dict[int, list[float]] = {number: [] for number in timers}
    for timer in timers.values():
        timer()  # the first launch loads the code
    running = list(timers)
    for done in progress.track(range(1, _ROUNDS + 1), description="timing"):
        for number in running:
            times[number].append(timers[number]())
        if done >= _FEWEST_ROUNDS:
            best = min(map(median, times.values()))
            running = [n for n in running if min(times[n]) < _HOPELESS * best and sum(times[n]) < _ENOUGH_SECONDS]
    return {number: median(each) for number, each in times.items()}
