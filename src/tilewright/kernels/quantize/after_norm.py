"""An RMS norm that also leaves its result in fp8, both ways, as the linear layer after it needs it."""

import tilewright as tw
from tilewright.kernels.quantize.both_ways import BLOCK, BothWays, store_both_ways
from tilewright.kernels.quantize.fp8 import in_patches


@tw.kernel(warps=16)
def norm_and_quantize(
    x: tw.Tensor, residual: tw.Tensor | None, weight: tw.Tensor, eps: tw.Value,
    out: tw.Tensor, total: tw.Tensor | None, gains: tw.Tensor, rounded: BothWays,
) -> None:  # fmt: skip
    """A cluster shares a band of rows, so that the bands under way stay in the L2 for their second reading."""
    layout, blocks, (bands, steps) = in_patches(BLOCK, tw.warp_count()), tw.cluster_shape()[1], x.grid(*BLOCK)
    sources, clusters = [each for each in (x, residual) if each], tw.block_count() // blocks
    for i, first in tw.tasks((bands, blocks), band=1):

        def summed(j: tw.Value) -> tw.Value:
            terms = [tw.load(each.tile(BLOCK, (i, j)), like=layout).astype(tw.float32) for each in sources]
            return sum(terms[1:], terms[0]).astype((total or x).dtype).astype(tw.float32)

        squares = tw.zeros(BLOCK, like=layout)
        for j in range(first, steps, blocks):
            values = summed(j)
            squares += values * values
            if total:
                tw.store(total.tile(BLOCK, (i, j)), values.astype(total.dtype))
        gain = tw.rsqrt(sum(tw.cluster_gather(squares.sum(1, keepdims=True))) / x.shape[1] + eps)
        if first == 0:
            tw.store(gains.tile(gain.shape, (i, 0)), gain, once=True)
        for j in range(first, steps, blocks):
            values, is_row = summed(j), i * BLOCK[0] + tw.indices(gain)[0] < x.shape[0]
            if i + clusters < bands:  # the memory then works while the block does
                for each in sources:
                    tw.prefetch(each.tile(BLOCK, (i + clusters, j)))
            scale = tw.load(weight.tile(BLOCK[1], j), like=values)
            normed = (values * tw.where(is_row, gain, 0) * scale).astype(out.dtype)
            tw.store(out.tile(BLOCK, (i, j)), normed)
            store_both_ways(normed.astype(tw.float32), rounded, i, j, by_rows=True)
