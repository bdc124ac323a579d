"""The router: a softmax and a top-k of each token's logits in one kernel, and their gradient."""

from math import inf, nan

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape

WARPS = 4


def _logits(logits: tw.Tensor, shape: Shape, i: Index) -> tuple[tw.Value, tw.Value]:
    """And where they are no padding. That is NaN, which a stable sort puts after every real expert."""
    values = tw.load(logits.tile(shape, (i, 0))).astype(tw.float32)
    is_real = tw.indices(values)[1] < logits.shape[1]
    return tw.where(is_real, values, nan), is_real


def _softmax_terms(values: tw.Value, is_counted: tw.Value) -> tuple[tw.Value, tw.Value]:
    """Each row's largest, and the sum of its exponentials below that."""
    largest = tw.where(is_counted, values, -inf).max(1, keepdims=True)
    return largest, tw.where(is_counted, tw.exp(values - largest), 0).sum(1, keepdims=True)


@tw.kernel(warps=WARPS, blocks_per_sm=4)
def route(
    logits: tw.Tensor, experts: tw.Tensor, weights: tw.Tensor, *, shape: Shape, top: int, normalize: bool
) -> None:
    """`top` is a power of two, and no less than the results' width."""
    for i in tw.tasks(logits.grid(*shape)[0]):
        values, is_real = _logits(logits, shape, i)
        largest, total = _softmax_terms(values, is_real)
        best, chosen = tw.topk(values, top, 1)
        shares = tw.exp(best - tw.convert(largest, like=best)) / tw.convert(total, like=best)
        if normalize:
            shares /= tw.where(tw.indices(shares)[1] < weights.shape[1], shares, 0).sum(1, keepdims=True)
        tw.store(experts.tile(chosen.shape, (i, 0)), chosen)
        tw.store(weights.tile(shares.shape, (i, 0)), shares.astype(weights.dtype))


@tw.kernel(warps=WARPS, blocks_per_sm=4)
def route_gradient(
    logits: tw.Tensor, experts: tw.Tensor, d_weights: tw.Tensor, d_logits: tw.Tensor, *, shape: Shape, normalize: bool
) -> None:
    for i in tw.tasks(logits.grid(*shape)[0]):
        values, is_real = _logits(logits, shape, i)
        gradient, is_chosen = tw.zeros(shape, like=values), tw.zeros(shape, tw.bool_, like=values)
        for choice in range(experts.shape[1]):
            expert, given = (tw.load(x.tile((shape[0], 1), (i, choice)), like=values) for x in (experts, d_weights))
            is_this = tw.indices(values)[1] == expert
            gradient, is_chosen = tw.where(is_this, given.astype(tw.float32), gradient), is_chosen | is_this
        is_counted = is_chosen if normalize else is_real
        largest, total = _softmax_terms(values, is_counted)
        shares = tw.where(is_counted, tw.exp(values - largest) / total, 0)
        result = shares * (gradient - (shares * gradient).sum(1, keepdims=True))
        tw.store(d_logits.tile(shape, (i, 0)), result.astype(d_logits.dtype))
