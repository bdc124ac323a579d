"""Fits the cost model's constants to timings, by Gauss-Newton steps on the logarithms of both."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from statistics import geometric_mean

import numpy as np

from tilewright import dtypes
from tilewright.kernels.gemm.costs import Model, Times
from tilewright.kernels.gemm.timings import Timing, estimates_for
from tilewright.kernels.gemm.tunings import Constants, Factors, Tuning

_STEPS, _LONGEST_STEP, _NUDGE = 12, 0.3, 1e-4
_COUNTED = "in_fours", "in_eights"  # the driver tells these
# How firmly a number that the timings say little about is held: a constant at its old value, and a factor at 1.
_CONSTANT_PRIOR, _FACTOR_PRIORS = 0.3, Factors(0.5, 0.2, 0.2, 0.12, 0.07, 0.12)
_USUAL_ERROR = 0.03  # beyond it, a timing counts by its error and not by the square
_COMMON = 0.8  # this share of an error that all of a shape's options have is forgiven, since it changes no choice


class _Errors:
    """Of the estimates against the timings. Those near a shape's best count most."""

    def __init__(self, model_with: Callable[[Tuning], Model], timings: Sequence[Timing]) -> None:
        self.model_with, self.shapes = model_with, list(dict.fromkeys(each.shape for each in timings))
        numbers = {shape: number for number, shape in enumerate(self.shapes)}
        self.shape = np.array([numbers[each.shape] for each in timings])
        self.option = np.array([each.option for each in timings])
        self.measured = np.array([each.microseconds for each in timings])
        self.best = np.full(len(self.shapes), np.inf)
        np.minimum.at(self.best, self.shape, self.measured)
        self.weights = (self.best[self.shape] / self.measured) ** 4

    def estimated(self, tuning: Tuning) -> Times:
        model = self.model_with(tuning)
        table = np.zeros((len(self.shapes), len(model.options)))
        for row, shape in zip(table, self.shapes, strict=True):
            times = estimates_for(model, shape)
            row[: len(times)] = times
        return table[self.shape, self.option]

    def of(self, tuning: Tuning) -> Times:
        return np.log(self.estimated(tuning) / self.measured)

    def forgiven(self, columns: Times) -> Times:
        sums = np.zeros((len(self.shapes), columns.shape[1]))
        np.add.at(sums, self.shape, columns * self.weights[:, None])
        means = sums / np.bincount(self.shape, self.weights)[:, None]
        return columns - _COMMON * means[self.shape]


def fit(model_with: Callable[[Tuning], Model], start: Tuning, timings: Sequence[Timing], steps: int = _STEPS) -> Tuning:
    errors, options = _Errors(model_with, timings), model_with(start).options
    free = [name for name in Constants._fields if name not in _COUNTED]
    names = list(dict.fromkeys(option.config.name(dtypes.float16) for option in options))
    owner = np.array([names.index(option.config.name(dtypes.float16)) for option in options])[errors.option]
    kinds, rows = len(Factors._fields), np.arange(len(timings))

    def tuning_of(logs: Times, digits: int = 17) -> Tuning:
        values = [float(f"{value:.{digits}g}") for value in np.exp(logs)]
        factors = {name: Factors(*values[len(free) + i * kinds :][:kinds]) for i, name in enumerate(names)}
        constants = start.constants._replace(**dict(zip(free, values, strict=False)))
        return replace(start, constants=constants, factors=factors)

    def slope(logs: Times, here: Times, nudged: int | slice) -> Times:
        moved = logs.copy()
        moved[nudged] += _NUDGE
        return (errors.of(tuning_of(moved)) - here) / _NUDGE

    logs = first = np.r_[np.log([getattr(start.constants, name) for name in free]), np.zeros(len(names) * kinds)]
    priors = np.r_[[_CONSTANT_PRIOR] * len(free), [prior for _, prior in product(names, _FACTOR_PRIORS)]] ** 2
    for _ in range(steps):
        here, slopes = errors.of(tuning_of(logs)), np.zeros((len(timings), len(logs)))
        for number in range(len(free)):
            slopes[:, number] = slope(logs, here, number)
        for kind in range(len(free), len(free) + kinds):  # a timing depends on one configuration, so all move at once
            slopes[rows, kind + owner * kinds] = slope(logs, here, slice(kind, None, kinds))
        slopes, left = errors.forgiven(slopes), errors.forgiven(here[:, None])[:, 0]
        weighted = slopes.T * (errors.weights / np.maximum(np.abs(left) / _USUAL_ERROR, 1))
        step = np.linalg.solve(weighted @ slopes + np.diag(priors), weighted @ left + priors * (logs - first))
        logs = logs - np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    return tuning_of(logs, 4)


def share_of_best(model_with: Callable[[Tuning], Model], tuning: Tuning, timings: Sequence[Timing]) -> float:
    """The mean speed of the timed option that the model likes best, against the fastest."""
    errors = _Errors(model_with, timings)
    estimated = errors.estimated(tuning)
    chosen = (np.where(errors.shape == number, estimated, np.inf).argmin() for number in range(len(errors.shapes)))
    return geometric_mean(errors.best / errors.measured[list(chosen)])
