"""Timing rivals fairly on the GPU and on the host."""

import time
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from statistics import median
from typing import Any

from tilewright.errors import CudaError

TURNS = 7
_REST_SECONDS = 0.03  # lets the clock recover from the last turn's power draw
# The GPU waits this long, about a millisecond, for the host to queue a turn. An idle one would start the clock at once,
# and count the graph's launch, which can take as long as all the calls of a small product.
_HEAD_START_CYCLES = 2_000_000
_HOST_CALLS = 500
# Untimed rounds before each comparison. The first in a process finds the GPU idle, and gets about a second of them.
# They are counted, and not clocked, because ranks must all run as many.
_warm_up_rounds = chain([15], repeat(1))


def check_error(error: float, allowed: float, what: str) -> None:
    if not error <= allowed:
        raise CudaError(f"{what} is wrong: its error against float64 is {error:.3g}, and {allowed:.3g} is allowed.")


def in_turns(turns: Sequence[Callable[[], float]], rounds: int = TURNS) -> list[float]:
    """Medians, with the order reversed every other round so that none always follows the same rival."""
    seconds: list[list[float]] = [[] for _ in turns]
    for round_ in range(rounds):
        for i in range(len(turns))[:: -1 if round_ % 2 else 1]:
            seconds[i].append(turns[i]())
    return [median(times) for times in seconds]


def device_seconds(
    torch: Any,
    rivals: Sequence[Callable[[int], object]],
    calls: int,
    *,
    rounds: int = TURNS,
    rest_seconds: float = _REST_SECONDS,
    line_up: Callable[[], object] = lambda: None,
) -> list[float]:
    """For one call of each rival, which takes the call's number. A turn replays a CUDA graph of `calls` calls.

    `line_up` runs just before the clock starts.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def turn_for(rival: Callable[[int], object]) -> Callable[[], float]:
        rival(0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in range(calls):
                rival(call)
        graph.replay()

        def turn() -> float:
            torch.cuda.synchronize()
            time.sleep(rest_seconds)
            torch.cuda._sleep(_HEAD_START_CYCLES)
            line_up()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / calls

        return turn

    turns = [turn_for(rival) for rival in rivals]
    in_turns(turns, next(_warm_up_rounds))
    return in_turns(turns, rounds)


def host_seconds(torch: Any, rivals: Sequence[Callable[[], object]]) -> list[float]:
    """For one eager call of each rival. The work must be small enough for the GPU to keep up."""

    def turn_for(rival: Callable[[], object]) -> Callable[[], float]:
        def turn() -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                rival()
            return (time.perf_counter() - start) / _HOST_CALLS

        rival()
        return turn

    return in_turns([turn_for(rival) for rival in rivals])
