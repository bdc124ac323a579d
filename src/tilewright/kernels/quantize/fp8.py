"""Rounds matrices to fp8, scaled so that the largest finite element of each group is the type's largest."""

from math import inf

import tilewright as tw
from tilewright.layouts import Factor, ThreadLayout

Shape = tuple[int, int]

MOST_PARTS = 1024
LARGEST = {tw.float4_e2m1fn_x2: 6.0, tw.float8_e4m3fn: 448.0, tw.float8_e5m2: 57344.0}
_WARPS_SIDE = 32
_LEAST_SCALE = 2.0**-126  # its reciprocal is finite


def finite_magnitudes(x: tw.Value) -> tw.Value:
    magnitudes = abs(x.astype(tw.float32))
    return tw.where(magnitudes < inf, magnitudes, 0)


def scale_for(largest: tw.Value, limit: float, least: float = _LEAST_SCALE) -> tw.Value:
    return tw.where(largest == 0, 1, tw.maximum(largest / limit, least))


def rounded(x: tw.Value, inverse: tw.Value, dtype: tw.DType) -> tw.Value:
    x = x.astype(tw.float32)
    return (x * inverse + x * 0).astype(dtype)  # an infinity becomes NaN, where it would saturate


def in_patches(shape: Shape, warps: int) -> ThreadLayout:
    """For a row-major tile that leaves by columns, with no exchange among threads.

    A thread has 8 rows of 4 elements, and a warp 32 x 32. So it stores whole sectors of fp8 along either axis.
    """
    across = min(shape[1] // _WARPS_SIDE, warps)
    covered = warps // across * _WARPS_SIDE, across * _WARPS_SIDE
    repeats = [Factor(side // part, axis, part) for axis, (side, part) in enumerate(zip(shape, covered, strict=True))]
    lanes, by_warp = (
        (Factor(8, 1, 4), Factor(4, 0, 8)),
        (Factor(across, 1, _WARPS_SIDE), Factor(warps // across, 0, _WARPS_SIDE)),
    )
    return ThreadLayout(shape, (Factor(4, 1, 1), Factor(8, 0, 1), *repeats), lanes, by_warp)


def _store_scaled(to: tw.GlobalTile, x: tw.Value, inverse: tw.Value, along: int) -> None:
    """`along` is the axis that is contiguous in `to`."""
    layout = ThreadLayout.spread(to.shape, tw.warp_count(), along=along)
    tw.store(to, tw.convert(rounded(x, inverse, to.dtype), like=layout))


@tw.kernel(warps=8)
def quantize_blocks(x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor, *, tile: Shape, along: int, by_rows: bool) -> None:
    """A scale for each tile, or for each of its rows."""
    for place in tw.tasks(x.grid(*tile), band=1):
        values = tw.load(x.tile(tile, place))
        largest = finite_magnitudes(values).max(1 if by_rows else None, keepdims=True)
        scale = scale_for(largest, LARGEST[out.dtype])
        tw.store(scales.tile(scale.shape, place), scale)
        _store_scaled(out.tile(tile, place), values, 1 / scale, along)


@tw.kernel(warps=8)
def quantize_rows(x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor, *, tile: Shape, along: int) -> None:
    """The second reading of a row comes from the cache."""
    bands, steps = x.grid(*tile)
    for i in tw.tasks(bands):
        largest = finite_magnitudes(tw.load(x.tile(tile, (i, 0))))
        for j in range(1, steps):
            largest = tw.maximum(largest, finite_magnitudes(tw.load(x.tile(tile, (i, j)))))
        scale = scale_for(largest.max(1, keepdims=True), LARGEST[out.dtype])
        tw.store(scales.tile(scale.shape, (i, 0)), scale)
        inverse = 1 / scale
        for j in range(steps):
            _store_scaled(out.tile(tile, (i, j)), tw.load(x.tile(tile, (i, j))), inverse, along)


@tw.kernel(warps=8)
def find_largest(x: tw.Tensor, parts: tw.Tensor, *, tile: Shape) -> None:
    """Each block finds the largest magnitude in its own tiles."""
    largest: tw.Value | float = 0.0
    for place in tw.tasks(x.grid(*tile), band=1):
        largest = tw.maximum(largest, finite_magnitudes(tw.load(x.tile(tile, place))))
    assert isinstance(largest, tw.Value)
    tw.store(parts.tile(1, tw.block_index(0)), largest.max())


@tw.kernel(warps=8)
def quantize_whole(
    x: tw.Tensor, out: tw.Tensor, scales: tw.Tensor, parts: tw.Tensor, *, tile: Shape, along: int
) -> None:
    scale = scale_for(tw.load(parts.tile(MOST_PARTS, 0)).max(), LARGEST[out.dtype])
    if tw.block_index(0) == 0 and tw.thread_index() == 0:
        scales[0, 0] = scale
    rows, columns = x.grid(*tile)
    for i, j in tw.tasks((rows, columns), band=1):
        place = rows - 1 - i, columns - 1 - j  # what find_largest read last is still in the cache
        _store_scaled(out.tile(tile, place), tw.load(x.tile(tile, place)), 1 / scale, along)
