"""Sums over a token's rows and over an expert's. Each is in a fixed order, so it repeats bit for bit."""

import tilewright as tw
from tilewright.layouts import ThreadLayout

_RUN = 1024  # columns, which four warps load in one access each
_CHOICES_AT_ONCE = 8
_SLAB = 64, 64


@tw.kernel(warps=4, blocks_per_sm=5)
def combine(outputs: tw.Tensor, rows: tw.Tensor, weights: tw.Tensor | None, out: tw.Tensor) -> None:
    """`out[t]` is the sum of `outputs[rows[t, c]] * weights[t, c]`, over the choices that have a row."""
    for token, j in tw.tasks(out.grid(_RUN), band=1):
        total = tw.zeros((1, _RUN))
        for first in range(0, rows.shape[1], _CHOICES_AT_ONCE):
            places = [((1, 1), (token, first + number)) for number in range(_CHOICES_AT_ONCE)]
            chosen = [tw.load(rows.tile(*place), like=total, fill=-1).max() for place in places]
            terms = [tw.load(outputs.tile((1, _RUN), (row, j)), like=total) for row in chosen]
            for place, row, term in zip(places, chosen, terms, strict=True):
                weight = tw.load(weights.tile(*place), like=total).astype(tw.float32) if weights else 1.0
                total = tw.fma(term.astype(tw.float32), tw.where(row < 0, 0.0, weight), total)
        tw.store(out.tile((1, _RUN), (token, j)), total.astype(out.dtype))


@tw.kernel(warps=4, blocks_per_sm=4)
def bias_terms(gradient: tw.Tensor, biases: tw.Tensor, experts: tw.Tensor, out: tw.Tensor) -> None:
    """For each choice, the dot product of its token's gradient and its expert's bias."""
    shape = _CHOICES_AT_ONCE, _RUN // 4
    for token, i in tw.tasks(experts.grid(shape[0]), band=1):
        total, chosen = tw.zeros(shape), biases[experts[token]]
        for j in range(gradient.grid(shape[1])[1]):
            of_token = tw.load(gradient.tile((1, shape[1]), (token, j)), like=total).astype(tw.float32)
            total += tw.load(chosen.tile(shape, (i, j)), like=total).astype(tw.float32) * of_token
        tw.store(out.tile(shape[0], (token, i)), total.sum(1))


@tw.kernel(warps=8, blocks_per_sm=4)
def sum_by_expert(
    bounds: tw.Tensor, order: tw.Tensor, x: tw.Tensor, out: tw.Tensor, of_tokens: tuple[tw.Tensor, ...] = ()
) -> None:  # fmt: skip
    """`out[e]` is the sum of that expert's rows of `x`; or of `x[tokens] * weights[choices]`, given those three."""
    tokens, weights, choices = of_tokens or (None, None, None)
    layout = ThreadLayout.spread(_SLAB, tw.warp_count(), vector=8)
    for number, j in tw.tasks(out.grid(_SLAB[1]), band=1):
        expert = order[number]
        rows, total = slice(bounds[expert], bounds[expert + 1]), tw.zeros(_SLAB, like=layout)
        own = x[tokens[rows]] if tokens else x[rows]
        for i in range(own.grid(*_SLAB)[0]):
            values = tw.load(own.tile(_SLAB, (i, j)), like=total).astype(tw.float32)
            if weights and choices:
                values *= tw.load(weights[choices[rows]].tile((_SLAB[0], 1), (i, 0)), like=total).astype(tw.float32)
            total += values
        tw.store(out.tile(_SLAB[1], (expert, j)), total.sum(0).astype(out.dtype))
