"""Picks a configuration, and what to do with a last wave that is mostly empty, from a model of their times.

Times are in microseconds. The constants were fitted to some 600 timings of 55 shapes on an H100, where the
model's choice was on average within 2% of the best. Other GPUs are taken to have the same proportions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from tilewright.language.functions import cdiv
from tilewright.ops.gemm_configs import Config

SCRATCH_BYTES = 64_000_000

_THROTTLING = 0.3  # how much longer a step takes when every SM is busy, and the clock drops
_STEP, _TILE, _CLUSTERS, _LAUNCH = 0.056, 0.2, 0.4, 1.1
_TAIL_FILLED = 1.03  # a last wave that is left half empty gives some of its time back, as a higher clock
_SPLIT_LINES = 2.2  # how much longer loads take if rows do not start on a cache line
# Bytes in a microsecond, for each SM.
_FROM_L2, _FROM_BUSY_L2, _INTO_SM = 385_000, 200_000, 110_000
_FROM_MEMORY, _STORED, _ADDED_UP = 19_500, 73_000, 15_400


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    element_size: int
    sum_size: int
    result_size: int
    rate: float  # multiply-adds of one SM in a microsecond, at best
    rows_start_lines: bool
    groups: Callable[[int, int], int]  # of tiles in one matrix, from their rows and columns


class Choice(NamedTuple):
    config: Config
    whole: int  # the groups that it computes
    tail: Config | None = None  # for the rest, in a launch of their own:
    cut: int = 0  # this many of its groups,
    pieces: int = 1  # each in this many pieces along the depth


def _at_once(config: Config, sms: int) -> int:
    return max(sms * config.blocks_per_sm // prod(config.cluster), 1)


def choices(problem: Problem, config: Config, sms: int, tails: Sequence[Config] = ()) -> Iterator[Choice]:
    """With one launch, and then with the last wave's groups in smaller tiles or pieces that fill the GPU."""
    groups = problem.batch * problem.groups(cdiv(problem.m, config.group[0]), cdiv(problem.n, config.group[1]))
    yield Choice(config, groups)
    left = groups % _at_once(config, sms)
    for tail in dict.fromkeys((config, *(tails if groups > left else ()))) if left and problem.k else ():
        if config.group[0] % tail.group[0] or config.group[1] % tail.group[1]:
            continue
        cut, steps = left * prod(config.group) // prod(tail.group), cdiv(problem.k, tail.k)
        for wanted in sorted({max(waves * _at_once(tail, sms) // cut, 1) for waves in (1, 2)}):
            pieces = cdiv(steps, cdiv(steps, wanted))
            scratch = left * prod(config.group) * pieces * problem.sum_size
            if scratch <= SCRATCH_BYTES if pieces > 1 else tail is not config:
                yield Choice(config, groups - left, tail, cut, pieces)


def _overlapped(a: float, b: float) -> float:
    """The time of two things done at once: the longer, and a little more where they are close."""
    return float((a**4 + b**4) ** 0.25)


def _waves(problem: Problem, config: Config, sms: int, tasks: int, steps: int, stored_size: int) -> float:
    waves = cdiv(tasks, _at_once(config, sms))
    busy = tasks / max(waves, 1) / _at_once(config, sms)
    rows, columns, depth = min(config.m, problem.m), min(config.n, problem.n), config.k * problem.element_size
    multiplying = config.m * config.n * config.k / (problem.rate * config.speed) * (1 + _THROTTLING * busy)
    fetched = (rows / config.cluster[1] + columns / config.cluster[0]) * depth
    loading = fetched * (1 / _FROM_L2 + busy / _FROM_BUSY_L2) * (1 if problem.rows_start_lines else _SPLIT_LINES)
    step = max(_overlapped(multiplying, loading) + _STEP, (rows + columns) * depth / _INTO_SM)
    sharing = min(config.blocks_per_sm, cdiv(tasks, sms))
    return waves * sharing * (steps * step + _TILE + rows * columns * stored_size / _STORED)


def microseconds(problem: Problem, choice: Choice, sms: int) -> float:
    (config, whole, tail, cut, pieces), (batch, m, n, k) = choice, problem[:4]
    on_chip, adding = _waves(problem, config, sms, whole, cdiv(k, config.k), problem.result_size), 0.0
    if tail:
        stored_size = problem.sum_size if pieces > 1 else problem.result_size
        last = _waves(problem, tail, sms, cut * pieces, cdiv(cdiv(k, tail.k), pieces), stored_size)
        on_chip = (on_chip + last) * _TAIL_FILLED + 2 * _LAUNCH if whole else last
        if pieces > 1:
            adding = _LAUNCH * (3 if whole else 1) + cut * pieces * prod(tail.group) * problem.sum_size / (
                _ADDED_UP * sms
            )
    moved = batch * ((m + n) * k * problem.element_size + m * n * problem.result_size)
    return _overlapped(on_chip, moved / (_FROM_MEMORY * sms)) + adding + _CLUSTERS * (prod(config.cluster) > 1)


def pick(problem: Problem, configs: Sequence[Config], sms: int, tails: Sequence[Config] = ()) -> Choice:
    """`tails` may serve for a last wave. Trying them takes time, so only the first configuration does."""
    every = (
        each for config in configs for each in choices(problem, config, sms, tails if config is configs[0] else ())
    )
    return min(every, key=lambda choice: microseconds(problem, choice, sms))
