"""fp8 for training: a matrix and its transpose, in blocks of 128 x 128.

Tensor cores read fp8 only along the depth, and the backward pass multiplies along the other axis. So both orders in
memory are written, from one reading of whatever the values are worked out from.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.gemm.steps import SCALE_BLOCK
from tilewright.kernels.gemm.tile_scheduler import Place, in_bands
from tilewright.kernels.quantize.fp8 import LARGEST, finite_magnitudes, in_patches, rounded, scale_for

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
    sources: tuple[tw.Tensor, ...], outputs: tuple[BothWays, ...], *, function: Callable[..., Sequence[tw.Value]],
    by_rows: bool,
) -> None:  # fmt: skip
    """`function` takes a block of each source, and gives one for each output. It must turn zeros into zeros.

    A block has one scale. With `by_rows`, each of its rows has its own, except in the transpose.
    """
    layout = in_patches(BLOCK, tw.warp_count())
    rows, columns = (tw.maximum(count, 0) for count in sources[0].grid(*BLOCK))
    for number in tw.tasks(rows * columns):
        i, j = in_bands(number, rows, columns, _BAND)
        loaded = [tw.load(each.tile(BLOCK, (i, j)), like=layout) for each in sources]
        if (later := number + tw.block_count()) < rows * columns:  # the memory then works while the block does
            for each in sources:
                tw.prefetch(each.tile(BLOCK, in_bands(later, rows, columns, _BAND)))
        for values, out in zip(function(*(x.astype(tw.float32) for x in loaded)), outputs, strict=True):
            store_both_ways(values, out, i, j, by_rows)


def store_both_ways(values: tw.Value, out: BothWays, i: tw.Value, j: tw.Value, by_rows: bool) -> None:
    def quantized(largest: tw.Value) -> tuple[tw.Value, tw.Value]:
        scale = scale_for(largest, LARGEST[tw.float8_e4m3fn])
        return rounded(values, 1 / scale, tw.float8_e4m3fn), scale

    largest = finite_magnitudes(values).max(1 if by_rows else None, keepdims=True)
    results = quantized(largest)
    if out.matrix:
        _store(out.matrix, (i, j), results)
    if out.transpose:
        results = quantized(largest.max(keepdims=True)) if by_rows else results
        _store(out.transpose, (j, i), [each.T for each in results])


def _store(out: Blocks, place: Place, results: Sequence[tw.Value]) -> None:
    for tensor, tile in zip(out, results, strict=True):
        tw.store(tensor.tile(tile.shape, place), tile, once=True)
