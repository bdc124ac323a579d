"""Picks a configuration, and whether to split the depth or the last wave, from a model of their times.

A step takes the longest of three times, and a little more where they are close: the tensor cores', the L2's, and that
of waiting for a ring of loads. Times are in microseconds. All the options are estimated at once, as arrays, and only by
arithmetic that every host rounds alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import gcd, prod
from operator import mod, mul
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.kernels.common.repacking import LINE_BYTES
from tilewright.kernels.gemm.configs import Arithmetic, Config, l2_rate, peak_rate
from tilewright.kernels.gemm.split_k import ADDED_TILE
from tilewright.kernels.gemm.steps import Step
from tilewright.kernels.gemm.tunings import Factors, Tuning
from tilewright.language.core.elementwise import cdiv
from tilewright.targets import Target

Times = Any  # a NumPy array of float64

_USUAL_STAGES, _MANY_WAVES = 6, 8.0
_USUAL_MEMORY_RATE = 25_400  # for each SM, where the device does not tell: an H100's
_ALIGNMENTS = {128: "on_lines", 64: "on_halves", 32: "on_sectors"} | dict.fromkeys((16, 8, 4, 2, 1), "off_sectors")


class Gpu(NamedTuple):
    target: Target
    sms: int
    memory_rate: float | None  # bytes in a microsecond
    tuning: Tuning


class Choice(NamedTuple):
    config: Config
    whole: int  # the groups that it computes
    tail: Config | None = None  # for the rest, in a launch of their own:
    cut: int = 0  # this many of its groups,
    splits: int = 1  # each split among this many tasks along the depth


class Option(NamedTuple):
    """A way to compute all of a product, or else the last wave that the first configuration leaves."""

    config: Config
    waves: int = 0  # that split-K is to fill, if any
    is_tail: bool = False

    @property
    def splits_depth(self) -> bool:
        """Nothing else about an option changes the order of a sum."""
        return self.waves > 0 or self.config.splits > 1


def _options(configs: tuple[Config, ...], tails: tuple[Config, ...]) -> Iterator[Option]:
    def split(config: Config, is_tail: bool) -> Iterator[Option]:
        if config.may_be_cut and not any(map(mod, config.group, ADDED_TILE)):
            yield from (Option(config, waves, is_tail) for waves in (1, 2))

    yield from map(Option, configs)
    for config in configs if tails else ():
        yield from split(config, False)
    for tail in tails:
        if tail.may_be_cut and not any(map(mod, configs[0].group, tail.group)):
            yield from [Option(tail, 0, True)] * (tail != configs[0])
            yield from split(tail, True)


def _clusters_at_once(config: Config, gpu: Gpu) -> int:
    constants = gpu.tuning.constants
    share = 1 if config.blocks <= 2 else constants.in_fours if config.blocks <= 4 else constants.in_eights
    return max(round(gpu.sms * min(share, 1)) // config.blocks, 1)


class Model:
    """All that does not depend on a product's sizes. `tails` may serve for a last wave; with none, nothing is split.

    `count` gives the groups of tiles in one matrix, from their rows and columns. Each array has an entry for each
    option, and a last one for the whole waves before a tail.
    """

    def __init__(
        self,
        gpu: Gpu,
        configs: tuple[Config, ...],
        tails: tuple[Config, ...],
        operand: DType,
        result: DType,
        arithmetic: Arithmetic = Arithmetic.PLAIN,
        count: Callable[[Any, Any], Any] = mul,
        *,
        splits_depth: bool = True,
    ) -> None:
        self.configs, self.count = configs, count
        self.options = [each for each in _options(configs, tails) if splits_depth or not each.splits_depth]
        self.first_tail = sum(not option.is_tail for option in self.options)
        entries, constants = [*self.options, Option(configs[0])], gpu.tuning.constants
        self.at_once = [_clusters_at_once(each.config, gpu) for each in entries]

        def of_each(function: Callable[[Config], Any]) -> Any:
            return np.array([function(each.config) for each in entries], float).T.copy()

        is_as_timed = arithmetic is Arithmetic.TF32 or (arithmetic is Arithmetic.PLAIN and operand.size <= 2)
        known = gpu.tuning.factors if is_as_timed and gpu.tuning.target == gpu.target.name else {}
        factors = Factors(*of_each(lambda config: known.get(config.name(operand), Factors())))
        m, n, k, down, across, splits, blocks, sharing, stages, speed, ping_pong = of_each(
            lambda c: (*c[:3], *c.cluster, c.splits, c.blocks, c.blocks_per_sm, c.stages or 0, c.speed, c.ping_pong)
        )
        waves, is_tail = np.array([each[1:] for each in entries], float).T
        l2, sum_size = l2_rate(gpu.target), Step().sum_type(operand).size
        memory = gpu.memory_rate or _USUAL_MEMORY_RATE * gpu.sms

        self.rows, self.columns, self.depth = m * down, n * across, k * splits
        self.finer = (prod(configs[0].group) / (self.rows * self.columns))[self.first_tail : -1]
        self.wave = np.array(self.at_once, float)
        self.wanted_tasks, self.sms_of_task = waves * self.wave * sharing, blocks / gpu.sms

        rate = peak_rate(gpu.target, operand, arithmetic) * constants.multiplying_rate
        self.multiplying = m * n * k / (rate * speed) * factors.multiplying
        self.throttling = self.multiplying * constants.throttling
        self.uncrowded, self.sustained = constants.uncrowded, constants.sustained

        is_scattered = (blocks > 1) | (count is not mul)  # in a triangle too, neighbours share less

        def loading(side: Times, sharers: Times, where: str) -> Times:
            alone, in_cluster, multicast = (
                getattr(constants, f"{how}_{where}") for how in ("alone", "in_cluster", "multicast")
            )
            cost = np.where(sharers > 1, multicast / sharers, np.where(is_scattered, in_cluster, alone))
            factor = factors.loading if where in ("on_lines", "on_halves") else factors.loading_off_lines
            return side * k * operand.size * cost / l2 * factor

        self.loading_a, self.loading_b = (
            {alignment: loading(side, sharers, where) for alignment, where in _ALIGNMENTS.items()}
            for side, sharers in ((m, across), (n, down))
        )
        in_flight = np.maximum(np.where(stages, stages, _USUAL_STAGES) - 1, 1) * sharing
        receiving = (m + n) * k * operand.size / (l2 * constants.receiving_rate)
        self.waiting = _overlapped(receiving, constants.latency / in_flight) * factors.waiting

        storing = m * n * np.where(waves, sum_size, result.size) / (l2 * constants.storing_rate) * factors.storing
        sending = m * n * sum_size * (splits - 1) / splits / (l2 * constants.sending_rate)
        self.ending = storing * np.where(ping_pong, constants.in_ping_pong, 1) + sending
        self.launching = storing + sending - self.ending + constants.launch * factors.launch
        self.launching += constants.clusters * (blocks > 1) + constants.second_launch * (is_tail + (waves > 0))
        self.adding = (waves > 0) * self.rows * self.columns * sum_size / (memory * constants.adding_rate)
        self.reading = operand.size / (memory * constants.memory_rate)
        self.writing = result.size * constants.written / (memory * constants.memory_rate)


def _overlapped(first: Times, second: Any, third: Times | None = None) -> Times:
    """The time of things done at once: the fourth root of the sum of their fourth powers."""
    first, second = first * first, second * second
    total = first * first + second * second
    if third is not None:
        third = third * third
        total += third * third
    return np.sqrt(np.sqrt(total))


def estimates(model: Model, batch: int, m: int, n: int, k: int, pitch_a: int, pitch_b: int) -> Times:
    """For each option that suits the product. The operands' pitches, in bytes, count only by how they are aligned."""
    tasks = model.count(np.ceil(float(m) / model.rows), np.ceil(float(n) / model.columns))
    if batch != 1:
        tasks *= batch
    groups = float(tasks[0])
    left = groups % model.at_once[0]
    has_tail = 0 < left < groups
    if has_tail:
        tasks[model.first_tail : -1], tasks[-1] = model.finer * left, groups - left
    steps = np.ceil(float(k or 1) / model.depth)
    splits = np.minimum(np.maximum(np.floor(model.wanted_tasks / tasks), 1.0), steps)
    tasks *= splits
    waves, busy = np.ceil(tasks / model.wave), tasks * model.sms_of_task
    loading = model.loading_a[gcd(pitch_a, LINE_BYTES)] + model.loading_b[gcd(pitch_b, LINE_BYTES)]
    step = _overlapped(
        model.multiplying * waves + model.throttling * busy,
        loading * (busy + waves * model.uncrowded),
        model.waiting * waves,
    )
    step += loading * busy * (model.sustained * busy / (busy + _MANY_WAVES))
    on_chip = step * np.ceil(steps / splits) + model.ending * waves
    if has_tail:
        on_chip[model.first_tail : -1] += on_chip[-1]
    moving = batch * ((m + n) * k * model.reading + m * n * model.writing)
    times = _overlapped(on_chip, moving) + model.launching + model.adding * tasks
    return times[: -1 if has_tail else model.first_tail]


def choice_of(model: Model, number: int, batch: int, m: int, n: int, k: int) -> Choice:
    """What that option comes to for these sizes."""
    config, waves, is_tail = model.options[number]
    first = model.configs[0] if is_tail else config
    rows, columns = first.group
    whole = cut = batch * model.count(cdiv(m, rows), cdiv(n, columns))
    if is_tail:
        left = whole % model.at_once[0]
        whole, cut = whole - left, left * rows * columns // prod(config.group)
    elif not waves:
        return Choice(config, whole)
    steps, wanted = cdiv(k or 1, config.k), max(waves * model.at_once[number] * config.blocks_per_sm // cut, 1)
    splits = cdiv(steps, cdiv(steps, wanted))
    if splits == 1 and config == first:
        return Choice(config, whole + cut * is_tail)
    return Choice(first, whole * is_tail, config, cut, splits)


@lru_cache(4096)
def pick(model: Model, batch: int, m: int, n: int, k: int, pitch_a: int, pitch_b: int) -> Choice:
    """For a result that is not empty."""
    return choice_of(model, int(estimates(model, batch, m, n, k, pitch_a, pitch_b).argmin()), batch, m, n, k)


def example_choices(model: Model) -> list[Choice]:
    """Between them, they launch every kernel that one of `pick`'s could. Their counts suit no real product."""
    examples = (
        Choice(model.configs[0] if is_tail else config, int(is_tail), config, 1, 2 if waves else 1)
        if waves or is_tail
        else Choice(config, 1)
        for config, waves, is_tail in model.options
    )
    return list(dict.fromkeys(examples))
