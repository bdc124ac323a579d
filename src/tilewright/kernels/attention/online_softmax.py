"""The online softmax: each row's maximum and sum are kept up to date as tiles of scores come by."""

from math import inf, log
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import LOWEST

_SLACK = 8  # weights may reach 2 ** 8 before their reference moves, so the sums are seldom rescaled
_LARGE = 1024  # past this exponent, rounding the reference's product would show in the weights


class OnlineSoftmax(NamedTuple):
    """For each row: `total` is the sum of `exp2(exponent * (scores - reference))` so far."""

    reference: tw.Value | float = LOWEST[tw.float32]  # so that a row with nothing to see yet gives no NaN
    total: tw.Value | float = 0.0

    def step(
        self, scores: tw.Value, exponent: tw.Value | float, slack: int = _SLACK, lift: int = 0
    ) -> tuple["OnlineSoftmax", tw.Value, tw.Value]:
        """The new state, the weights of these scores, and the factor for all that was summed before.

        With `lift`, the weights and their total are `2 ** lift` times as large, at no cost.
        """
        largest = scores.max(1, keepdims=True)
        reference = tw.where((largest - self.reference) * exponent > slack, largest, self.reference)
        factor = tw.exp2((self.reference - reference) * exponent, fast=True)
        offset = reference * exponent
        if tw.any_in_warp(is_large := abs(offset) > _LARGE):
            scores -= tw.where(is_large, reference, 0)
        offset = tw.where(is_large, 0, offset)
        weights = tw.exp2(scores * exponent - (offset - lift if lift else offset), fast=True)
        return OnlineSoftmax(reference, self.total * factor + weights.sum(1, keepdims=True)), weights, factor

    def gain(self) -> tw.Value:
        """What makes each row's weights add up to one. A row that saw no key gets zeros."""
        return tw.where(self.total == 0, 0, tw.reciprocal(self.total, fast=True))

    def statistics(self, exponent: tw.Value | float) -> tuple[tw.Value, tw.Value, tw.Value]:
        """The log-sum-exp, and for the backward pass its two terms, which one float cannot always hold."""
        is_empty, log_total = self.total == 0, tw.log2(self.total, fast=True)
        log_sum_exp = tw.where(is_empty, -inf, self.reference * (exponent * log(2)) + log_total * log(2))
        return log_sum_exp, tw.where(is_empty, inf, self.reference), tw.where(is_empty, 0, log_total)


def rescale(sums: tw.Accumulator, factor: tw.Value) -> None:
    if tw.any_in_warp(factor != 1):
        sums *= factor
