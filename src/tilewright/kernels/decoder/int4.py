"""Rounding a matrix to four bits, for `pack_weights`."""

import tilewright as tw
from tilewright.kernels.decoder.configs import INT4_GROUP

_TILE, _LARGEST = (64, INT4_GROUP), 15


@tw.kernel
def round_to_int4(matrix: tw.Tensor, codes: tw.Tensor, scales: tw.Tensor, zeros: tw.Tensor) -> None:
    """To the nearest of 16 even steps from a group's least weight to its greatest. Zero is always one of them."""
    for place in tw.tasks(matrix.grid(*_TILE), band=1):
        values = tw.load(matrix.tile(_TILE, place)).astype(tw.float32)
        low, high = values.min(1, keepdims=True, initial=0.0), values.max(1, keepdims=True, initial=0.0)
        zero_or_nan = (values * 0).sum(1, keepdims=True)  # a NaN must not be rounded away
        scale = ((high - low) / _LARGEST + zero_or_nan).astype(scales.dtype)
        unit = tw.where(scale > 0, scale, 1.0).astype(tw.float32)
        zero = tw.clamp(tw.rint(-low / unit), 0, _LARGEST)
        code = tw.clamp(tw.rint(values / unit) + zero, 0, _LARGEST)
        for tensor, tile in ((codes, code), (scales, scale), (zeros, zero)):
            tw.store(tensor.tile(tile.shape, place), tile.astype(tensor.dtype))
