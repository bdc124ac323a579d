"""fp8 for training: blocks of 128 x 128 with one scale, so that the same values serve a matrix and its transpose.

Tensor cores read fp8 only along the depth, and the backward pass multiplies along the other axis. So both orders in
memory are written, from one reading of whatever the values are worked out from.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.gemm.steps import SCALE_BLOCK
from tilewright.kernels.gemm.tile_scheduler import in_bands
from tilewright.kernels.quantize.fp8 import finite_magnitudes, in_patches, rounded
from tilewright.kernels.quantize.microscaled import power_of_two_scale

BLOCK = SCALE_BLOCK, SCALE_BLOCK
_BAND = 8


class Blocks(NamedTuple):
    values: tw.Tensor
    scales: tw.Tensor


class BothWays(NamedTuple):
    """Either may be left out."""

    matrix: Blocks | None
    transpose: Blocks | None


def unchanged(x: tw.Value) -> tuple[tw.Value, ...]:
    return (x,)


@tw.kernel(warps=16)
def quantize_both_ways(
    sources: tuple[tw.Tensor, ...], outputs: tuple[BothWays, ...], *, function: Callable[..., Sequence[tw.Value]]
) -> None:
    """`function` takes a block of each source, and gives one for each output. It must turn zeros into zeros."""
    layout = in_patches(BLOCK, tw.warp_count())
    rows, columns = (tw.maximum(count, 0) for count in sources[0].grid(*BLOCK))
    for number in tw.tasks(rows * columns):
        i, j = in_bands(number, rows, columns, _BAND)
        loaded = [tw.load(each.tile(BLOCK, (i, j)), like=layout) for each in sources]
        if (later := number + tw.block_count()) < rows * columns:  # the memory then works while the block does
            for each in sources:
                tw.prefetch(each.tile(BLOCK, in_bands(later, rows, columns, _BAND)))
        for values, (matrix, transpose) in zip(function(*(x.astype(tw.float32) for x in loaded)), outputs, strict=True):
            scale, inverse = power_of_two_scale(finite_magnitudes(values).max(keepdims=True), tw.float8_e4m3fn)
            codes = rounded(values, inverse, tw.float8_e4m3fn)
            for out, tile, place in ((matrix, codes, (i, j)), (transpose, codes.T, (j, i))):
                if out:
                    tw.store(out.values.tile(BLOCK, place), tile, once=True)
                    tw.store(out.scales.tile((1, 1), place), scale.astype(tw.float32), once=True)
