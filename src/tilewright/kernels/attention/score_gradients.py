"""The start of a step of the backward pass: the weights again, and the gradient of the scores."""

from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.gradient_sums import BackwardTiling
from tilewright.kernels.attention.scores import Scoring, precision_for
from tilewright.kernels.common.types import Index

Operands = tuple[tw.SharedTile, tw.SharedTile]  # with a row for each query, and for each key
Where = tuple[Index, Index, tw.Value | bool]  # the first query, the first key, and whether a mask applies

_REFERENCE, _MEAN, _LOG_TOTAL = range(3)


class Gradients(NamedTuple):
    q_sums: tw.Tensor  # float32 [batch, heads * copies, padded tokens, depth], to add to
    k: tw.Tensor
    v: tw.Tensor
    mask: tw.Tensor | None = None  # float32, to add to
    inputs: tuple[tw.Tensor | None, ...] = ()  # likewise, for each of the score function's


@dataclass(frozen=True)
class ScoreGradients:
    tiling: BackwardTiling
    scoring: Scoring
    gradients: Gradients
    terms: tw.SharedTile  # as `prepare_rows` leaves them
    has_means: tw.Value | None

    def of(self, for_scores: Operands, for_weights: Operands, where: Where) -> list[tw.Value]:
        """The weights that the forward pass used, and the gradient of the scaled products, in the operands' type."""
        (query, key), (d_output, value), side, parts = for_scores, for_weights, self._side, []
        first = self._term(_REFERENCE, 0) if self.tiling.overlaps else None  # or it would queue behind the MMAs' reads
        products = tw.dot(query, key.T, precision=precision_for(query.dtype), **self._layout)
        for part in range(self.tiling.parts):
            rows = d_output[part * side : (part + 1) * side]
            d_weights = tw.dot(rows, value.T, precision=precision_for(query.dtype), **self._layout)
            reference = first if first is not None and part == 0 else self._term(_REFERENCE, part)
            own, place = products.tile(d_weights.shape, (part, 0)), (where[0] + part * side, *where[1:])
            parts.append([x.astype(query.dtype) for x in self._through_softmax(own, d_weights, reference, part, place)])
        return [tw.concatenate(each) for each in zip(*parts, strict=True)]

    @property
    def _side(self) -> int:
        return self.tiling.m // self.tiling.parts

    @property
    def _layout(self) -> dict[str, Any]:
        """Held transposed, products end up in the registers that the next ones take them from."""
        return {"warps": self.tiling.key_split[::-1], "transposed": True}

    def _term(self, number: int, part: int) -> tw.Value:
        like = tw.accumulator((self._side, self.tiling.n), **self._layout).layout.T
        return tw.load(self.terms.tile(self._side, number * self.tiling.parts + part), like=like)[:, None]

    def _through_softmax(
        self, products: tw.Value, d_weights: tw.Value, reference: tw.Value, part: int, where: Where
    ) -> tuple[tw.Value, tw.Value]:
        scoring, gradients, overlaps, (top, start, _) = self.scoring, self.gradients, self.tiling.overlaps, where
        scores, applied = scoring.changed(products, *where, gradients.inputs)
        if applied:
            scores = tw.where(reference == inf, 0, scores)  # a user's function need not be finite past the last query
        # Hiding is a branch. One on the accumulator itself makes ptxas serialise the MMAs; and ptxas waits for the
        # second product as soon as it is past the last branch.
        exponents = (scores - reference if overlaps else scoring.hidden(scores - reference, *where)) * scoring.exponent
        early_mean = self._term(_MEAN, part) if overlaps else None  # into the references' registers
        weights = tw.exp2(exponents - self._term(_LOG_TOTAL, part) if scoring.rescales else exponents, fast=True)
        weights = used = scoring.hidden(weights, *where, fill=0.0) if overlaps else weights
        d_weights, mean = +d_weights, self._term(_MEAN, part) if early_mean is None else early_mean
        mean = mean if self.has_means is None else tw.where(self.has_means, mean, 0)
        if dropout := scoring.rules.dropout:
            kept = scoring.kept(weights, top, start)
            used, d_weights = tw.where(kept, weights, 0), tw.where(kept, d_weights * dropout.gain, 0)
        d_scores = weights * (d_weights - mean)
        if gradients.mask:
            tw.store(scoring.mask_tile(gradients.mask, scores.shape, top, start), d_scores, reduce="add", once=True)
        if applied:
            result, argument, reads = applied
            for read in reads:
                read.add_gradient(tw.where(weights == 0, 0, d_scores * tw.derivative(result, read.value)))
            d_scores = tw.where(weights == 0, 0, d_scores * tw.derivative(result, argument))
        return used, d_scores
