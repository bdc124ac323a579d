"""Picks the tiles, and whether to split the depth or the last wave, from a model of their times in microseconds.

All the options are estimated at once, as arrays, and only by arithmetic that every host rounds alike.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.gemm.configs import l2_rate
from tilewright.kernels.gemm.split_k import ADDED_TILE
from tilewright.kernels.quantized_gemm.configs import Config, tiles_for
from tilewright.kernels.quantized_gemm.formats import Format
from tilewright.kernels.quantized_gemm.main_loop import SPLIT_UNIT
from tilewright.language.core.elementwise import cdiv
from tilewright.targets import Target

_SPLITS_THROUGH_MEMORY = 2, 3, 4, 6, 8, 12, 16
_MOST_SCRATCH_BYTES = 64 * 2**20
_INSTRUCTIONS = {"int4": 2.2, "int8": 3.0, "e4m3": 3.2, "mxfp4": 3.0, "nvfp4": 3.3}  # for a weight, in a whole loop
_MEMORY_RATE, _MEMORY_SHARE = 25_400, 0.88  # an H100's bytes for each SM, and the share of a peak that is reached
_LAUNCH, _TASK, _IN_CLUSTER = 2.0, 0.6, 0.5
_USUAL_ROWS = 16  # a batch-invariant product splits its depth as is best for so many


class Launch(NamedTuple):
    config: Config
    splits: int = 1  # besides those of the cluster; their sums pass through memory
    is_serial: bool = False  # or each task takes them all in turn


class Choice(NamedTuple):
    """Whole waves of one tile take the first rows of the weights, if any, and a launch of its own the rest."""

    first: Config | None
    first_rows: int
    config: Config
    splits: int
    is_serial: bool


class Model:
    """All that does not depend on a product's sizes. Each array has an entry for each launch."""

    def __init__(self, target: Target, sms: int, memory_rate: float | None, form: Format) -> None:
        self.configs, self.rates = tiles_for(target)
        self.sms, self.form, self.l2_rate = sms, form, l2_rate(target)
        self.memory_rate = (memory_rate or _MEMORY_RATE * sms) * _MEMORY_SHARE
        divisible = [each for each in self.configs if each.splits == 1 and each.m % ADDED_TILE[0] == 0]
        self.launches = [
            *map(Launch, self.configs),
            *(Launch(config, splits) for config in divisible for splits in _SPLITS_THROUGH_MEMORY),
            *(Launch(self.configs[0], splits, True) for splits in _SPLITS_THROUGH_MEMORY),
        ]
        rows = [(*c[:2], c.warps, c.blocks_per_sm, c.sharers, c.splits, *others) for c, *others in self.launches]
        self.columns = np.array(rows, float).T.copy()
        self.all_splits = np.array([each.config.splits * each.splits for each in self.launches])

    def times(self, m: int, n: int, k: int) -> Any:
        height, width, warps, blocks_per_sm, sharers, in_cluster, more_splits, is_serial = self.columns
        through_memory = np.where(is_serial, 1, more_splits)
        splits, units = in_cluster * through_memory, cdiv(k, SPLIT_UNIT)
        tasks = np.ceil(m / height) * np.ceil(n / (width * sharers)) * sharers * splits
        sms = np.where(in_cluster > 2, 0.9 * self.sms, self.sms)  # large clusters leave some of each GPC unused
        waves = np.ceil(tasks / (sms * blocks_per_sm))
        in_each_sm = waves * np.ceil(tasks / (waves * sms))
        depth = np.ceil(units / splits) * SPLIT_UNIT

        multiplying = height * width * depth / self.rates.multiplying
        widening = width * depth * _INSTRUCTIONS[self.form.name] / self.rates.issuing
        # The two overlap only in part, as the figures of showcase/four_bit.py suggest.
        busy = in_each_sm * np.maximum(multiplying + 0.25 * widening, 0.75 * multiplying + widening)
        one_warp = waves * (multiplying + 2 * widening) * 4 / warps  # does one thing at a time
        loading = in_each_sm * (width * self.form.bits / 8 + 2 * height / sharers) * depth / self.l2_rate
        moving = (n * k * self.form.bits / 8 + 2 * m * (n + k)) / self.memory_rate
        fourth_powers = (np.square(np.square(each)) for each in (np.maximum(busy, one_warp), loading, moving))

        sum_bytes = 4 * height * width
        ending = _TASK + np.where(splits > 1, 2, 1) * sum_bytes / self.l2_rate + _IN_CLUSTER * np.sqrt(in_cluster - 1)
        ending += is_serial * _TASK * more_splits
        scratch = np.where(through_memory > 1, tasks * sum_bytes, 0)
        adding = np.where(through_memory > 1, _LAUNCH + scratch / self.memory_rate, 0)
        total = _LAUNCH + np.sqrt(np.sqrt(sum(fourth_powers))) + waves * ending + adding
        return np.where((scratch > _MOST_SCRATCH_BYTES) | (self.all_splits > units), np.inf, total)

    def best(self, m: int, n: int, k: int, splits: int | None) -> tuple[float, Launch]:
        """Of the launches that have so many splits, or of all."""
        times = self.times(m, n, k)
        times = times if splits is None else np.where(self.all_splits == splits, times, np.inf)
        return float(times.min()), self.launches[times.argmin()]


def pick(model: Model, m: int, n: int, k: int, is_invariant: bool) -> Choice:
    """For sizes above 0. Counts of rows that no tile tells apart share one estimate."""
    unit = 8 if m <= 16 else 32 if m <= 128 else 64
    return _pick(model, cdiv(m, unit) * unit, n, k, is_invariant)


@lru_cache(4096)
def _pick(model: Model, m: int, n: int, k: int, is_invariant: bool) -> Choice:
    splits = None
    if is_invariant:
        usual = model.best(_USUAL_ROWS, n, k, None)[1]
        splits = usual.config.splits * usual.splits
    least, launch = model.best(m, n, k, splits)
    choice = Choice(None, 0, *launch)
    for number, config in enumerate(model.configs if splits in (None, 1) else ()):
        down, wave = cdiv(m, config.m), max(model.sms * config.blocks_per_sm // config.sharers, 1)
        rows = down * (n // config.group[1]) // wave * wave // down * config.group[1]
        if config.splits == 1 and config.m <= m and 0 < rows < n:
            rest, launch = model.best(m, n - rows, k, splits)
            if (time := model.times(m, rows, k)[number] + rest) < least:
                least, choice = time, Choice(config, rows, *launch)
    return choice
