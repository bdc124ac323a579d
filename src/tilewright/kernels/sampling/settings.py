"""A row's settings, as a kernel reads them."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E, LOWEST, Index

GREATEST = -LOWEST[tw.float32]
MOST = {"temperature": GREATEST, "top_k": 2**63 - 1, "top_p": 1.0, "min_p": 1.0}  # the least of each is 0

PerRow = tw.Value | tw.Tensor  # one number for all the rows, or a vector


def of_row(setting: PerRow, row: Index) -> tw.Value:
    return setting[row] if isinstance(setting, tw.Tensor) else setting


class Rule(NamedTuple):
    """One row's settings, each within its range. None leaves a filter's code out."""

    temperature: tw.Value
    top_k: tw.Value | None = None
    top_p: tw.Value | None = None
    min_p: tw.Value | None = None

    @property
    def scale(self) -> tw.Value:
        """From a difference of logits to a power of two. It is positive and finite at any temperature."""
        return tw.minimum(LOG2_E / tw.where(self.temperature > 0, self.temperature, 1.0), GREATEST)


class Settings(NamedTuple):
    temperature: PerRow
    top_k: PerRow | None = None
    top_p: PerRow | None = None
    min_p: PerRow | None = None

    def rule(self, row: Index) -> tuple[Rule, tw.Value | bool]:
        """Also says whether all were in range. One that is not becomes the nearest that is, and a NaN becomes 0."""
        found: list[Any] = []
        were_in_range: tw.Value | bool = True
        for name, setting in self._asdict().items():
            value = None if setting is None else of_row(setting, row)
            if value is not None:
                value = value.astype(tw.int64 if name == "top_k" else tw.float32)
                were_in_range &= (value >= 0) & (value <= MOST[name])
                value = tw.minimum(tw.maximum(value, 0), MOST[name])
            found.append(value)
        return Rule(*found), were_in_range


class Noise(NamedTuple):
    """A row's random numbers, which depend on these two alone."""

    seed: tw.Value
    position: tw.Value

    def bits(self, draw: Index, index: Index) -> tw.Value:
        return tw.random_bits(self.seed, self.position, draw, index)
