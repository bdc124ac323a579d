"""Picks a configuration, and how to cut the last tiles along the depth, from a model of the time that each takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from tilewright.language.functions import cdiv
from tilewright.ops.gemm_configs import Config

SCRATCH_BYTES = 64_000_000


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    element_size: int
    sum_size: int
    rate: float  # multiply-adds of one SM in a microsecond, at best
    groups: Callable[[int, int], int]  # of a matrix's groups of tiles, from their rows and columns


class Choice(NamedTuple):
    config: Config
    whole: int  # groups computed in one piece
    cut: int = 0  # groups cut along the depth,
    pieces: int = 1  # into this many pieces
    length: int = 0  # of this many steps


def choices(problem: Problem, config: Config, sms: int) -> Iterator[Choice]:
    groups = problem.batch * problem.groups(cdiv(problem.m, config.group[0]), cdiv(problem.n, config.group[1]))
    yield Choice(config, groups)
    at_once, steps = slots(config, sms), cdiv(problem.k, config.k)
    cut = groups % at_once
    for wanted in sorted({waves * at_once // cut for waves in (1, 2, 3)}) if cut and steps else ():
        length = cdiv(steps, wanted)
        pieces = cdiv(steps, length)
        if pieces > 1 and cut * pieces * prod(config.group) * problem.sum_size <= SCRATCH_BYTES:
            yield Choice(config, groups - cut, cut, pieces, length)


def slots(config: Config, sms: int) -> int:
    return max(sms * config.blocks_per_sm // prod(config.cluster), 1)


def microseconds(problem: Problem, choice: Choice, sms: int) -> float:
    config = choice.config
    at_once = slots(config, sms)
    step = config.m * config.n * config.k * config.blocks_per_sm / config.speed / problem.rate
    time = cdiv(choice.whole, at_once) * (cdiv(problem.k, config.k) * step + 1)
    if choice.cut:
        time += cdiv(choice.cut * choice.pieces, at_once) * (choice.length * step + 1) + 8
    return time


def pick(problem: Problem, configs: Sequence[Config], sms: int) -> Choice:
    every = (choice for config in configs for choice in choices(problem, config, sms))
    return min(every, key=lambda choice: microseconds(problem, choice, sms))
