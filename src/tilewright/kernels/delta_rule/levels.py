"""The decays between the tokens of one block of 16, when each channel has its own. One warp does it, in registers.

The decay between two tokens then lies inside their product, `sum(q[i] * k[j] * decay(j, i))`. To make that a matrix
product it is split at a token between them, so that neither factor exceeds 1. The block is halved again and again: a
pair belongs to the *level* that first parts it, and is split at that cut. Each level is one product for all its pairs.

An exponent is a sum of log decays over a run of tokens, and is taken as a product with a matrix of ones and zeros. No
sum is subtracted from another and no decay is divided by, so any strength of decay is as accurate as none.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E
from tilewright.kernels.delta_rule.inverse import BLOCK

LEVELS = range(1, BLOCK.bit_length())  # level 0 is the diagonal, where nothing decays
_RESET = -1024  # an exponent that leaves nothing


class Runs(NamedTuple):
    """Masks with a row for each token, and a column for each token whose decay is in that row's run."""

    token: tw.Value
    other: tw.Value

    @staticmethod
    def of_block() -> "Runs":
        return Runs(*tw.indices(tw.accumulator((BLOCK, BLOCK))))

    def transposed(self) -> "Runs":
        return Runs(self.other, self.token)

    def from_start(self) -> tw.Value:
        return self.other <= self.token

    def to_end(self) -> tw.Value:
        return self.other > self.token

    def to_cut(self, level: int) -> tw.Value:
        """From the cut to a token after it, or from a token before it to the cut."""
        half = (1 << level) >> 1
        return ((self.token ^ self.other) < half) & ((self.other <= self.token) ^ ((self.token & half) == 0))

    def are_parted(self, level: int) -> tw.Value:
        """Whether the two tokens are a pair of that level."""
        apart = self.token ^ self.other
        return (apart >= (1 << level) >> 1) & (apart < 1 << level)


def ones_at(mask: tw.Value, dtype: tw.DType) -> tw.Value:
    return tw.where(mask, 1.0, 0.0).astype(dtype)


class Exponents:
    """Some channels of a block's log decays: as two terms, if the operands' type has 16 bits."""

    def __init__(self, log_decay: tw.SharedTile, dtype: tw.DType) -> None:
        logs = tw.load(log_decay, like=tw.accumulator(log_decay.shape, transposed=True))
        rest = tw.clamp(logs.astype(tw.float32) * LOG2_E, _RESET, -_RESET)
        self.across = tw.exp2(rest.sum(0, keepdims=True))  # the decay over the whole block
        self._terms = [rest.astype(dtype)]
        if dtype.size == 2:
            self._terms.append((rest - self._terms[0].astype(tw.float32)).astype(dtype))

    def decay_over(self, runs: tw.Value, *, transposed: bool = False) -> tw.Value:
        ones, total = ones_at(runs, self._terms[0].dtype), tw.accumulator(self._terms[0].shape, transposed=transposed)
        for term in reversed(self._terms):
            tw.mma(total, ones, term)
        return tw.exp2(total, fast=True)
