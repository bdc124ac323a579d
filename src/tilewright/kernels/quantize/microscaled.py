"""Rounds matrices to MXFP8, MXFP4 or NVFP4, with a one-byte scale for each short block of a row."""

from math import inf, nan
from typing import Literal

import tilewright as tw
from tilewright.kernels.quantize.fp8 import LARGEST, MOST_PARTS, finite_magnitudes, rounded, scale_for

_BLOCKS = 8  # along a tile's rows
_RUN = 8  # elements of a block that one thread has
_LOADED_BYTES = 128  # that a thread asks for before it uses any
_LEAST_E4M3 = 2.0**-9
_LEAST_TENSOR_SCALE = 2.0**-126 / _LEAST_E4M3  # the reciprocal of the two scales' product is finite


def _power_of_two_scale(largest: tw.Value, dtype: tw.DType) -> tuple[tw.Value, tw.Value]:
    """The least under which `largest` fits `dtype`, and its reciprocal."""
    limit = tw.full(largest.shape, LARGEST[dtype], like=largest).view(tw.int32)
    # The difference of two floats' bits, rounded up to whole exponents, is that of their ratio.
    exponent = tw.maximum((largest.view(tw.int32) - limit + 0x7FFFFF) >> 23, -127)
    return (exponent + 127).astype(tw.uint8).view(tw.float8_e8m0fnu), ((127 - exponent) << 23).view(tw.float32)


def _e4m3_scale(largest: tw.Value, dtype: tw.DType, of_tensor: tw.Value) -> tuple[tw.Value, tw.Value]:
    """The nearest to what is left beside the tensor's scale, and the reciprocal of both."""
    scale = tw.maximum(largest / (LARGEST[dtype] * of_tensor), _LEAST_E4M3).astype(tw.float8_e4m3fn)
    return scale, 1 / (scale.astype(tw.float32) * of_tensor)


def _rounded(x: tw.Value, dtype: tw.DType, of_tensor: tw.Value | None) -> tuple[tw.Value, tw.Value]:
    """One block of each row, and its scale."""
    x = x.astype(tw.float32)
    # fp4 has no NaN, so there the whole block's scale must stand for one.
    magnitudes = tw.where(abs(x) < inf, abs(x), inf) if dtype.is_packed else finite_magnitudes(x)
    largest = magnitudes.max(1, keepdims=True)
    scale, inverse = (
        _power_of_two_scale(largest, dtype) if of_tensor is None else _e4m3_scale(largest, dtype, of_tensor)
    )
    if not dtype.is_packed:
        return rounded(x, inverse, dtype), scale
    return tw.pack_fp4(x * inverse, 1), tw.where(
        largest < inf, scale, tw.full(scale.shape, nan, scale.dtype, like=scale)
    )


@tw.kernel(warps=8, blocks_per_sm=2)
def quantize_microscaled(
    x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor, tensor_scale: tw.Tensor | None = None,
    parts: tw.Tensor | None = None, *, block: int, order: Literal["row", "column"],
) -> None:  # fmt: skip
    """`order` is that of `out`. For NVFP4, `parts` holds what `find_largest` found."""
    of_tensor = None
    if tensor_scale and parts:
        limit = LARGEST[out.dtype] * LARGEST[scales.dtype]
        of_tensor = scale_for(tw.load(parts.tile(MOST_PARTS, 0)).max(), limit, _LEAST_TENSOR_SCALE)
        if tw.block_index(0) == 0 and tw.thread_index() == 0:
            tensor_scale[0, 0] = of_tensor
    rows, width = 32 * tw.warp_count() * _RUN // block, block // out.dtype.numbers
    together = _LOADED_BYTES // (_RUN * x.dtype.size)
    # A block's results are too short to fill a sector, so a tile's are gathered first.
    staged = tw.shared((rows, _BLOCKS * width), out.dtype, order=order)
    staged_scales = tw.shared((rows, _BLOCKS), scales.dtype)
    for i, j in tw.tasks(x.grid(rows, _BLOCKS * block), band=1):
        for first in range(0, _BLOCKS, together):
            loaded = [tw.load(x.tile((rows, block), (i, j * _BLOCKS + first + n))) for n in range(together)]
            for number, values in enumerate(loaded, first):
                rounded, scale = _rounded(values, out.dtype, of_tensor)
                tw.store(staged.tile(rounded.shape, (0, number)), rounded)
                tw.store(staged_scales.tile(scale.shape, (0, number)), scale)
        tw.sync()
        tw.store(out.tile(staged.shape, (i, j)), tw.load(staged))
        tw.copy(scales.tile(staged_scales.shape, (i, j)), staged_scales)
        tw.sync()
