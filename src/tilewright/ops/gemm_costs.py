"""Picks a configuration, and how to cut the last tiles along the depth, from a model of the time that each takes.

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
_STEP, _TILE, _CLUSTERS, _SECOND_LAUNCH = 0.056, 0.2, 0.4, 1.1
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
    whole: int  # groups computed in one piece
    cut: int = 0  # groups cut along the depth,
    pieces: int = 1  # into this many pieces


def clusters_at_once(config: Config, sms: int) -> int:
    return max(sms * config.blocks_per_sm // prod(config.cluster), 1)


def choices(problem: Problem, config: Config, sms: int) -> Iterator[Choice]:
    """With nothing cut, and then with the last wave's groups cut to fill one, two or three waves."""
    groups = problem.batch * problem.groups(cdiv(problem.m, config.group[0]), cdiv(problem.n, config.group[1]))
    yield Choice(config, groups)
    at_once, steps = clusters_at_once(config, sms), cdiv(problem.k, config.k)
    cut = groups % at_once
    for wanted in sorted({waves * at_once // cut for waves in (1, 2, 3)}) if cut and steps else ():
        pieces = cdiv(steps, cdiv(steps, wanted))
        if pieces > 1 and cut * pieces * prod(config.group) * problem.sum_size <= SCRATCH_BYTES:
            yield Choice(config, groups - cut, cut, pieces)


def _overlapped(a: float, b: float) -> float:
    """The time of two things done at once: the longer, and a little more where they are close."""
    return float((a**4 + b**4) ** 0.25)


def _waves(problem: Problem, config: Config, sms: int, tasks: int, steps: int, stored_size: int) -> float:
    waves = cdiv(tasks, clusters_at_once(config, sms))
    busy = tasks / max(waves, 1) / clusters_at_once(config, sms)
    rows, columns, depth = min(config.m, problem.m), min(config.n, problem.n), config.k * problem.element_size
    multiplying = config.m * config.n * config.k / (problem.rate * config.speed) * (1 + _THROTTLING * busy)
    fetched = (rows / config.cluster[1] + columns / config.cluster[0]) * depth
    loading = fetched * (1 / _FROM_L2 + busy / _FROM_BUSY_L2) * (1 if problem.rows_start_lines else _SPLIT_LINES)
    step = max(_overlapped(multiplying, loading) + _STEP, (rows + columns) * depth / _INTO_SM)
    sharing = min(config.blocks_per_sm, cdiv(tasks, sms))
    return waves * sharing * (steps * step + _TILE + rows * columns * stored_size / _STORED)


def microseconds(problem: Problem, choice: Choice, sms: int) -> float:
    (config, whole, cut, pieces), (batch, m, n, k) = choice, problem[:4]
    steps = cdiv(k, config.k)
    on_chip = _waves(problem, config, sms, whole, steps, problem.result_size)
    on_chip += _waves(problem, config, sms, cut * pieces, cdiv(steps, pieces), problem.sum_size)
    on_chip *= _TAIL_FILLED if cut and whole else 1
    moved = batch * ((m + n) * k * problem.element_size + m * n * problem.result_size)
    adding = cut and _SECOND_LAUNCH + cut * pieces * prod(config.group) * problem.sum_size / (_ADDED_UP * sms)
    return _overlapped(on_chip, moved / (_FROM_MEMORY * sms)) + adding + _CLUSTERS * (prod(config.cluster) > 1)


def pick(problem: Problem, configs: Sequence[Config], sms: int) -> Choice:
    every = (choice for config in configs for choice in choices(problem, config, sms))
    return min(every, key=lambda choice: microseconds(problem, choice, sms))
