"""The short kernels around the loss's three products."""

from math import inf, nan
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import LOWEST, Index
from tilewright.kernels.cross_entropy.epilogues import Exponentials, Labels, TileSums, capped, gain_bits, slope_of_cap
from tilewright.layouts import ThreadLayout

_WARPS_RUN, _BLOCKS_RUN = 1024, 2048
_SLAB = 8, 256  # of tokens and tiles
_TILES_AT_ONCE = 32
_LEAST_PULL = 2.0**-10  # below it, the label's term cannot be divided by the row's factor


class Terms(NamedTuple):
    smoothing: tw.Value
    z_loss: tw.Value
    softcap: tw.Value | None


class Rows(NamedTuple):
    """Each is `[tokens, 1]`. A logit's gradient is `pull * exp(logit - peak) / total`, less the smoothing."""

    peaks: tw.Tensor
    totals: tw.Tensor
    pulls: tw.Tensor  # 1, and more with a z-loss
    of_labels: tw.Tensor  # the gradient of the label's own logit


class Scales(NamedTuple):
    """Each has one element."""

    divisor: tw.Tensor  # of the losses' sum
    heaviest: tw.Tensor  # of the tokens' weights, which are taken as shares of it
    of_products: tw.Tensor  # what both gradients' products are multiplied by


@tw.kernel(warps=8, blocks_per_sm=2)
def find_label_logits(
    x: tw.Tensor, weight: tw.Tensor, given: tw.Tensor, ignore_index: tw.Value, softcap: tw.Value | None, labels: Labels
) -> None:
    vocabulary = weight.shape[0]
    with tw.warp_scope():
        for token in tw.tasks(x.shape[0], among="groups"):
            label, terms = given[token], tw.zeros(_WARPS_RUN)
            is_ignored, is_known = label == ignore_index, (label >= 0) & (label < vocabulary)
            tw.check(is_ignored | is_known, "Token", token, "has label", label, "and `weight` has", vocabulary, "rows")
            row = tw.where(is_known, label, 0).astype(tw.int32)
            for j in range(tw.cdiv(x.shape[1], terms.shape[0])):
                tiles = x.tile(terms.shape, (token, j)), weight.tile(terms.shape, (row, j))
                a, b = (tw.load(tile, like=terms).astype(tw.float32) for tile in tiles)
                terms += a * b
            logit = tw.where(is_known, capped(terms.sum(), softcap), nan)
            if tw.lane_index() == 0:
                labels.columns[token, 0] = tw.where(is_ignored, -1, row)
                labels.logits[token, 0] = tw.where(is_ignored, inf, logit)


@tw.kernel(warps=8)
def find_scales(
    columns: tw.Tensor, weights: tw.Tensor | None, divisor: tw.Tensor | tw.Value | None, scales: Scales, *, bits: int
) -> None:
    """With no `divisor`, it is the count of tokens that are not ignored."""
    counts, largest = tw.zeros(_BLOCKS_RUN, tw.int32), tw.zeros(_BLOCKS_RUN)
    for i in range(tw.cdiv(columns.shape[0], _BLOCKS_RUN)):
        is_counted = tw.load(columns.tile(_BLOCKS_RUN, i), like=counts, fill=-1) >= 0
        counts += is_counted.astype(tw.int32)
        if weights:
            magnitudes = abs(tw.load(weights.tile(_BLOCKS_RUN, i), like=counts))
            largest = tw.maximum(largest, tw.where(is_counted, magnitudes, 0))
    count, heaviest = counts.sum(), largest.max()
    heaviest = tw.where(heaviest > 0, heaviest, 1)
    if divisor is None:
        divisor = count
    divisor = (divisor[0] if isinstance(divisor, tw.Tensor) else divisor).astype(tw.float32)
    if tw.thread_index() == 0:
        scales.divisor[0], scales.heaviest[0] = divisor, heaviest
        scales.of_products[0] = tw.where(count > 0, heaviest / divisor * 2.0**-bits, 0)


@tw.kernel(warps=8, blocks_per_sm=2)
def find_losses(
    labels: Labels, sums: TileSums, vocabulary: tw.Value, terms: Terms, losses: tw.Tensor, rows: Rows | None
) -> None:
    """The label's own term is kept apart, so that a confident token's loss and gradient lose no digits."""
    layout, column = ThreadLayout.spread(_SLAB, tw.warp_count(), along=0, vector=1), (_SLAB[0], 1)
    slabs, steps = sums.references.grid(*_SLAB)
    for i in tw.tasks(slabs):
        peaks, others, logits = (tw.full(_SLAB, start, tw.float32, like=layout) for start in (-inf, 0, 0))
        label, of_label = (tw.load(each.tile(column, (i, 0)), like=peaks) for each in labels)

        def references(j: Index) -> tw.Value:
            return tw.load(sums.references.tile(_SLAB, (i, j)), like=layout, fill=LOWEST[tw.float32])

        for j in range(steps):
            peaks = tw.maximum(peaks, references(j))
        peak = peaks.max(1, keepdims=True, initial=of_label)
        for j in range(steps):
            others += tw.load(sums.exponentials.tile(_SLAB, (i, j)), like=layout) * tw.exp(references(j) - peak)
            if sums.logits:
                logits += tw.load(sums.logits.tile(_SLAB, (i, j)), like=layout)
        own, rest = tw.exp(of_label - peak), others.sum(1, keepdims=True)
        total = own + rest
        loss = tw.where(peak == of_label, tw.log1p(rest), peak - of_label + tw.log(total))
        log_total = peak + tw.log(total)
        if sums.logits:
            loss += terms.smoothing * (of_label - logits.sum(1, keepdims=True) / vocabulary)
        loss += terms.z_loss * log_total * log_total
        tw.store(losses.tile(column, (i, 0)), tw.where(label < 0, 0, loss))
        if rows:
            push = 2 * terms.z_loss * log_total
            gradient = (push * own - rest) / total + terms.smoothing * (1 - 1 / vocabulary)
            if terms.softcap is not None:
                gradient *= slope_of_cap(of_label, terms.softcap)
            for out, values in zip(rows, (peak, total, 1 + push, gradient), strict=True):
                tw.store(out.tile(column, (i, 0)), values)


@tw.kernel(warps=8, blocks_per_sm=4)
def prepare_products(
    x: tw.Tensor, labels: Labels, rows: Rows, references: tw.Tensor, kept: Exponentials, smoothed: tw.Value | None,
    weights: tw.Tensor | None, heaviest: tw.Tensor, factors: tw.Tensor, scaled_x: tw.Tensor | None, *, width: int,
) -> None:  # fmt: skip
    """Makes each row of `kept`, times its factor, the logits' gradient. Mostly that changes only the label's element.

    Here `kept` is `[tokens, tiles, width]`. `smoothed` is what label smoothing takes from every gradient.
    """
    gain = 2.0 ** gain_bits(x.dtype)
    for token in tw.tasks(x.shape[0]):
        label, of_label = (each[token, 0] for each in labels)
        peak, total, pull, gradient = (each[token, 0] for each in rows)
        weight = weights[token] / heaviest[0] if weights else 1.0
        factor = tw.where(label < 0, 0, weight * pull / total)
        if label >= 0:
            element = gradient * total / pull
            if gain > 1 or smoothed is not None or peak != of_label or abs(pull) < _LEAST_PULL:
                factor = tw.maximum(abs(pull), 1)
                share = weight / factor
                less = None if smoothed is None else smoothed * share * gain
                _rescale(kept, references, token, peak, share * pull / total, less, width)
                element = gradient * share * gain
                tw.sync()
            if tw.thread_index() == 0:
                kept.values[token, label // width, label % width] = element.astype(x.dtype)
        if tw.thread_index() == 0:
            factors[token, 0] = factor
        if scaled_x:
            for j in range(tw.cdiv(x.shape[1], _BLOCKS_RUN)):
                values = tw.load(x.tile(_BLOCKS_RUN, (token, j))).astype(tw.float32)
                tw.store(scaled_x.tile(_BLOCKS_RUN, (token, j)), (values * factor).astype(x.dtype))


def _rescale(
    kept: Exponentials, references: tw.Tensor, token: tw.Value, peak: tw.Value, factor: tw.Value, less: tw.Value | None,
    width: int,
) -> None:  # fmt: skip
    """Brings all of a row's tiles to one reference."""
    shape = _TILES_AT_ONCE, width
    for i in range(tw.cdiv(references.shape[1], _TILES_AT_ONCE)):
        values = tw.load(tile := kept.values.tile(shape, (token, i, 0))).astype(tw.float32)
        reference = tw.load(references[token].tile(_TILES_AT_ONCE, i), like=values.sum(1))[:, None]
        values *= tw.exp(reference - peak) * factor
        if less is not None and kept.slopes:
            values -= less * tw.load(kept.slopes.tile(shape, (token, i, 0)), like=values).astype(tw.float32)
        elif less is not None:
            values -= less
        tw.store(tile, values.astype(tile.dtype))


@tw.kernel(warps=8)
def add_losses(losses: tw.Tensor, divisor: tw.Tensor, out: tw.Tensor) -> None:
    total = tw.zeros(_BLOCKS_RUN)
    for i in range(tw.cdiv(losses.shape[0], _BLOCKS_RUN)):
        total += tw.load(losses.tile(_BLOCKS_RUN, i), like=total)
    mean = total.sum() / divisor[0]
    if tw.thread_index() == 0:
        out[0] = mean


@tw.kernel(warps=8, blocks_per_sm=4)
def scale_into(source: tw.Tensor, factor: tw.Tensor | None, out: tw.Tensor) -> None:
    shape = 16, 256
    for place in tw.tasks(out.grid(*shape), band=1):
        values = tw.load(source.tile(shape, place)).astype(tw.float32)
        tw.store(out.tile(shape, place), (values * factor[0] if factor else values).astype(out.dtype))
