"""The activation's derivative, and the gradient of the router's weights.

As an epilogue it would spill, and wait for its loads with the tensor cores idle.
"""

import tilewright as tw
from tilewright.kernels.moe.gates import Gate, Settings
from tilewright.layouts import ThreadLayout

_SLAB = 8, 256  # a row for each warp


@tw.kernel(warps=8, blocks_per_sm=3)
def gate_gradient(
    bounds: tw.Tensor, choices: tw.Tensor, weights: tw.Tensor, kept: tw.Tensor, settings: Settings, hidden: tw.Tensor,
    d_kept: tuple[tw.Tensor, ...], of_bias: tw.Tensor | None, d_weights: tw.Tensor | None, *, gate: Gate,
) -> None:  # fmt: skip
    """`hidden` comes with the output's gradient times `w_down`, and is left with the activation times the weight.

    The dot product of those two is the weight's gradient, so the experts' outputs need not be kept for it.
    `d_kept` has two halves, or one tensor in which they alternate. What belongs to choices is a column.
    """
    used, layout = bounds[bounds.shape[0] - 1], ThreadLayout.spread(_SLAB, tw.warp_count(), vector=8)
    choices, hidden, column = choices[:used], hidden[:used], (_SLAB[0], 1)
    for i in tw.tasks(tw.cdiv(used, _SLAB[0])):
        terms = tw.zeros(_SLAB, like=layout)
        weight = tw.load(weights[choices].tile(column, (i, 0)), like=terms).astype(tw.float32)
        for j in range(hidden.grid(*_SLAB)[1]):
            given = [tw.load(x.tile(_SLAB, (i, j)), like=terms) for x in (hidden, kept[0, :used], kept[1, :used])]
            gradient, *halves = (each.astype(tw.float32) for each in given)
            activated, *slopes = gate.function(*halves, *settings)
            terms += gradient * activated
            results = [(gradient * weight * slope).astype(hidden.dtype) for slope in slopes]
            for out, result in zip(d_kept, [tw.interleave(*results)] if gate.is_interleaved else results, strict=True):
                tw.store(out.tile(result.shape, (i, j)), result)
            tw.store(hidden.tile(_SLAB, (i, j)), (activated * weight).astype(hidden.dtype))
        if d_weights:
            total = terms.sum(1, keepdims=True)
            total += tw.load(of_bias[choices].tile(column, (i, 0)), like=total) if of_bias else 0
            tw.store(d_weights[choices].tile(column, (i, 0)), total.astype(d_weights.dtype))
