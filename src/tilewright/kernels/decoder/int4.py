"""Rounding a matrix to four bits, in the order that `tw.packed` widens fastest; and widening it again for a prompt."""

from functools import reduce
from operator import add

import tilewright as tw
from tilewright.kernels.decoder.configs import INT4_GROUP, INT4_IN_A_WORD

_ROWS, _WORDS, _LARGEST = 64, INT4_GROUP // INT4_IN_A_WORD, 15


@tw.kernel
def round_to_int4(matrix: tw.Tensor, words: tw.Tensor, scales: tw.Tensor, zeros: tw.Tensor) -> None:
    """To the nearest of 16 even steps from a group's least weight to its greatest. Zero is always one of them."""
    for i, group in tw.tasks(words.grid(_ROWS, _WORDS), band=1):
        row, word = tw.indices(tw.zeros((_ROWS, _WORDS)))
        first = group * INT4_GROUP + word // 4 * 32 + word % 4 * 2
        places = [first + place % 4 * 8 + place // 4 for place in range(INT4_IN_A_WORD)]
        values = [matrix[i * _ROWS + row, column].astype(tw.float32) for column in places]
        low, high = min(values).min(1, keepdims=True, initial=0.0), max(values).max(1, keepdims=True, initial=0.0)
        zero_or_nan = reduce(add, (each * 0 for each in values)).sum(1, keepdims=True)  # a NaN must not be rounded away
        scale = ((high - low) / _LARGEST + zero_or_nan).astype(scales.dtype)
        unit = tw.where(scale > 0, scale, 1.0).astype(tw.float32)
        zero = tw.clamp(tw.rint(-low / unit), 0, _LARGEST)
        codes = [tw.clamp(tw.rint(each / unit) + zero, 0, _LARGEST).astype(tw.uint32) for each in values]
        packed = reduce(add, (code << 4 * place for place, code in enumerate(codes)))
        tw.store(words.tile(packed.shape, (i, group)), packed.view(words.dtype))
        tw.store(scales.T.tile(scale.shape, (i, group)), scale)
        tw.store(zeros.T.tile(zero.shape, (i, group)), zero.astype(zeros.dtype))


@tw.kernel
def widen_int4(words: tw.Tensor, scales: tw.Tensor, zeros: tw.Tensor, matrix: tw.Tensor) -> None:
    for place in tw.tasks(matrix.grid(_ROWS, INT4_GROUP), band=1):
        codes = tw.packed(words.tile((_ROWS, _WORDS), place), tw.uint4, interleaved=True)
        like = codes.astype(matrix.dtype)
        scale, zero = (tw.load(each.T.tile((_ROWS, 1), place), like=like) for each in (scales, zeros))
        tw.store(matrix.tile(codes.shape, place), tw.dequantize(codes, scale, zero))
