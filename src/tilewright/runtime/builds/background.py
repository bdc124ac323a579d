"""Builds kernels side by side, each in a process of its own: tracing is Python, and a thread would hold up the caller.

A process leaves its kernel in the disk cache, and says nothing. If it fails, whoever needs the kernel builds it again,
and so meets the error.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tilewright.caches import Lock
from tilewright.cuda.driver import Device
from tilewright.cuda.stopwatch import is_capturing
from tilewright.errors import InvalidValueError

Jobs = Mapping[Path, Callable[[], object]]  # each writes that entry of the cache, and can be pickled

_WORKER = "import os, pickle, sys; os.nice(5); sys.path[:] = sys.argv[1:]; pickle.load(sys.stdin.buffer)(); os._exit(0)"
_THREAD = "tilewright builds"
_POLLING_SECONDS = 0.005
_REPEATS_OF_A_TIMING = 3

_queued: dict[Path, bytes] = {}
_running: dict[Path, subprocess.Popen[bytes]] = {}
_had_their_turn: set[Path] = set()  # so a build that fails is not tried for ever
_lock = Lock()


def cores() -> int:
    return len(os.sched_getaffinity(0))


def most_jobs(*, is_waiting: bool = False) -> int:
    """A caller that is waiting for a build has no use for the other half of the cores."""
    given = os.environ.get("TILEWRIGHT_BUILD_JOBS") or str(cores() if is_waiting else max(cores() // 2, 1))
    if not given.isdecimal():
        raise InvalidValueError(f"TILEWRIGHT_BUILD_JOBS is a whole number of processes, not {given!r}.")
    return int(given)


def submit(jobs: Jobs) -> None:
    with _lock:
        _queued.update(
            {path: pickle.dumps(job) for path, job in jobs.items() if path not in _running.keys() | _had_their_turn}
        )
        is_moving = any(thread.name == _THREAD for thread in threading.enumerate())
        if unfinished(list(_queued), most_jobs()) and _queued and not is_moving:
            threading.Thread(target=_keep_moving, name=_THREAD, daemon=True).start()


def _keep_moving() -> None:
    while _queued:
        time.sleep(10 * _POLLING_SECONDS)
        unfinished((), most_jobs())


def unfinished(paths: Collection[Path], at_once: int) -> list[Path]:
    """It also starts what there is room for, these first."""
    with _lock:
        for path in [path for path, process in _running.items() if process.poll() is not None]:
            del _running[path]
            _had_their_turn.add(path)
        while _queued and len(_running) < at_once:
            path = next((path for path in paths if path in _queued), next(iter(_queued)))
            job = _queued.pop(path)
            try:
                if not path.exists():  # another rank may have built it since
                    _running[path] = _started(job)
            except OSError:  # there is no room for a process, or no interpreter to run
                _had_their_turn.add(path)
        return [path for path in paths if path in _running or path in _queued]


def _started(job: bytes) -> subprocess.Popen[bytes]:
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        raise FileNotFoundError  # Python is embedded in another program
    command, one_thread = [sys.executable, "-P", "-c", _WORKER, *sys.path], {"OPENBLAS_NUM_THREADS": "1"}
    silent = subprocess.DEVNULL
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, env=os.environ | one_thread
    )
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(job)
    return process


def take_over(path: Path) -> None:
    """For a caller that needs the kernel now: it waits for a process that has started, and else builds it itself."""
    with _lock:
        _queued.pop(path, None)
    while path in _running and unfinished([path], most_jobs(is_waiting=True)):
        time.sleep(_POLLING_SECONDS)


def await_all() -> None:
    while unfinished([*_queued, *_running], cores()):
        time.sleep(_POLLING_SECONDS)


def run_all(jobs: Jobs, report: Callable[[int], object]) -> None:
    """On all cores. `report` is told how many have ended."""
    _had_their_turn.difference_update(jobs)
    submit(jobs)
    while left := unfinished(jobs, cores()):
        report(len(jobs) - len(left))
        time.sleep(_POLLING_SECONDS)
    report(len(jobs))


class Awaited:
    """The kernels of a plan that a stand-in serves for meanwhile."""

    _latest: tuple[object, int] = None, 0  # a stand-in's call, and how often in a row it has come

    def __init__(self, jobs: Jobs, device: Device) -> None:
        self._paths, self._device, self._at_once = list(jobs), device, most_jobs()
        submit(jobs)

    def are_due(self, inputs: Sequence[object], held: object, addresses: Sequence[int], stream: int) -> bool:
        """Once they are built; or at once for a graph, which would keep the stand-in, and for a loop that is timed."""
        if self._paths:
            call, (latest, count) = (self, tuple(inputs), tuple(addresses)), Awaited._latest
            Awaited._latest = call, (count := count + 1 if call == latest else 1)
            if count >= _REPEATS_OF_A_TIMING or is_capturing(self._device, stream):
                _had_their_turn.update(self._paths)
            self._paths = [path for path in unfinished(self._paths, self._at_once) if path not in _had_their_turn]
        return not self._paths


@atexit.register
def _let_builds_end() -> None:
    with _lock:
        _queued.clear()
    for process in list(_running.values()):
        process.wait()


def _forget_the_parents() -> None:
    _queued.clear()
    _running.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
