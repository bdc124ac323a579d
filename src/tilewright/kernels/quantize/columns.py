"""Rounds a row-major matrix to column-major fp8, with scales along its columns."""

from functools import reduce

import tilewright as tw
from tilewright.kernels.gemm.tile_scheduler import Place
from tilewright.kernels.quantize.fp8 import LARGEST, Shape, finite_magnitudes, in_patches, rounded, scale_for


@tw.kernel(warps=16)
def quantize_column_blocks(x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor, *, tile: Shape) -> None:
    """A scale for each column of each tile."""
    for place in tw.tasks(x.grid(*tile), band=8):
        values = tw.load(x.tile(tile, place), like=in_patches(tile, tw.warp_count()))
        scale = scale_for(finite_magnitudes(values).max(0, keepdims=True), LARGEST[out.dtype])
        tw.store(scales.tile(scale.shape, place), scale, once=True)
        tw.store(out.tile(tile, place), rounded(values, 1 / scale, out.dtype))


def _by_patch(magnitudes: tw.Value) -> tw.Value:
    """The largest of each 8 rows, which one thread has."""
    for _ in range(3):
        magnitudes = tw.maximum(*tw.deinterleave(magnitudes, 0))
    return magnitudes


@tw.kernel
def quantize_columns(x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor, *, tile: Shape, stages: int) -> None:
    """A cluster shares a strip of columns, so that the strips under way stay in the L2 for their second reading."""
    layout, blocks, (steps, strips) = in_patches(tile, tw.warp_count()), tw.cluster_shape()[1], x.grid(*tile)
    for j, first in tw.tasks((strips, blocks), band=1):
        own, largest = tw.cdiv(steps - first, blocks), _by_patch(tw.zeros(tile, like=layout))

        def down_and_up(step: tw.Value | int) -> Place:
            return first + tw.minimum(step, 2 * own - 1 - step) * blocks, j

        stream = tw.stream(lambda step: x.tile(tile, down_and_up(step)), 2 * own, stages=stages)

        def taken() -> tw.Value:
            values: tw.Value = tw.load(stream.take(), like=layout)
            stream.release()
            return values

        for _ in range(own):
            largest = tw.maximum(largest, _by_patch(finite_magnitudes(taken())))
        scale = scale_for(reduce(tw.maximum, tw.cluster_gather(largest.max(0, keepdims=True))), LARGEST[out.dtype])
        if first == 0:
            tw.store(scales.tile(scale.shape, (0, j)), scale, once=True)
        inverse = 1 / scale
        for step in range(own, 2 * own):
            tw.store(out.tile(tile, down_and_up(step), evict="first"), rounded(taken(), inverse, out.dtype))
