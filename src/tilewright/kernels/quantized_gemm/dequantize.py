"""Packed weights to 16-bit floats, two at a time, in the registers that an MMA takes them from.

A code's bits are masked into a float whose other exponent bits are zero. That is the code's value times a tiny power of
two, with no bias to take away. Multiplying by the scale, which is stored large, then rounds the weight once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.quantized_gemm.formats import (
    CHUNK_WORDS,
    PANEL_ROWS,
    ROW_WORDS,
    SLAB,
    TOP_EXPONENT,
    Format,
    Weights,
    moved_bits,
)
from tilewright.layouts import Factor, ThreadLayout

_PAIRS = 8  # the columns in which each of four threads has a pair
_SIGN = 15

Widening = Callable[[tw.Value, Sequence[int]], tw.Value]  # from words, and the places of one pair's bits in them


class _Float(NamedTuple):
    fraction: int  # its bits
    bias: int


_FLOATS = {tw.float16: _Float(10, 15), tw.bfloat16: _Float(7, 127)}


@dataclass(frozen=True)
class Encoding:
    """What a kernel must know of packed weights as it is compiled."""

    format: Format
    span: int  # the columns that one element of the scales is for

    def tiles(self, weights: Weights, shape: Shape, index: Sequence[Index], evict: Any = None) -> list[tw.GlobalTile]:
        """For a stream: all that makes up one tile of the weights, whose sides are multiples of 64."""
        (rows, columns), (i, j) = shape, index
        words = weights.words.tile((rows // PANEL_ROWS, self.format.words(columns)), (i, j), evict=evict)
        spans, at = max(columns // self.span, 1), j // max(self.span // columns, 1)
        return [words, *(each.tile((spans, rows), (at, i)) for each in weights[1:] if each is not None)]

    def gain(self, dtype: tw.DType) -> float:
        """`widened` gives the weights times this, and over their row's factor."""
        fraction, bias = _FLOATS[dtype]
        if self.format.exponent_bits:
            return 2.0 ** (TOP_EXPONENT[dtype] - bias + (1 << self.format.exponent_bits - 1) - 1)
        return 2.0**-fraction if dtype is tw.bfloat16 else 2.0 ** (TOP_EXPONENT[dtype] + 1 - fraction)

    def widened(self, tiles: Sequence[tw.SharedTile], like: ThreadLayout, dtype: tw.DType) -> Iterator[tw.Value]:
        """The weights in those tiles, `like.shape[1]` columns at a time. Each is worked out only as it is asked for.

        `like` is that of `tw.operand_layout`, or another in which threads hold whole pairs, 8 columns apart.
        """
        (words, *of_groups), pieces = tiles, list[tw.Value]()
        group, column = self.format.group or self.span, 0
        for chunk in self._chunks(words, like):
            for places in self.format.places:
                if column % self.span == 0:
                    number = column // self.span
                    stored, *zeros = (tw.load(each[number : number + 1].T, like=chunk) for each in of_groups)
                    scales = self._scales(stored, dtype)
                if column % group == 0:
                    number = column % self.span // group
                    widen = self._widening(scales[:, number : number + 1], *zeros)
                pieces.append(widen(chunk, places))
                column += _PAIRS
                if column % like.shape[1] == 0:
                    yield tw.concatenate(pieces, 1)
                    pieces = []

    def _chunks(self, words: tw.SharedTile, like: ThreadLayout) -> Iterator[tw.Value]:
        """Each is `[rows, 4]`. Four matrices are loaded together, as ldmatrix can."""

        def stored(factors: Sequence[Factor]) -> tuple[Factor, ...]:
            return tuple(map(_in_chunk, factors))

        own = tuple(factor for factor in stored(like.registers) if factor.axis is not None)
        shape, rows = (words.shape[0], 2 * CHUNK_WORDS), like.shape[0]
        layout = ThreadLayout(shape, (*own, Factor(2, 1, CHUNK_WORDS)), stored(like.lanes), stored(like.warps))
        for number in range(words.shape[1] // shape[1]):
            both = tw.load(words.tile(shape, (0, number)), like=layout)
            yield from (tw.reshape(both.tile((shape[0], CHUNK_WORDS), (0, i)), (rows, ROW_WORDS)) for i in range(2))

    def _scales(self, stored: tw.Value, dtype: tw.DType) -> tw.Value:
        """A column for each group of the span, in that type and with its top exponent."""
        (fraction, bias), kind = _FLOATS[dtype], self.format.scale_type
        if kind is tw.float8_e4m3fn:  # the packer has moved their signs into the codes
            targets = range(fraction - 3, fraction + 4)
            first, second = (moved_bits(stored, range(low, low + 7), targets) for low in (0, 8))
            tiny = tw.interleave(first, second).view(dtype)
            return _times_power_of_two(tiny, TOP_EXPONENT[dtype] - TOP_EXPONENT[kind] + bias - 7)
        if kind is tw.float8_e8m0fnu:  # each is a bfloat16's exponent
            both = stored.astype(tw.uint32)
            stored = ((both << 7 | both << 15) & 0x7F807F80).view(tw.bfloat16)
        if stored.dtype is dtype:
            return stored
        return (stored.astype(tw.float32) * 2.0 ** (TOP_EXPONENT[dtype] - TOP_EXPONENT[stored.dtype])).astype(dtype)

    def _widening(self, scale: tw.Value, zero: tw.Value | None = None) -> Widening:
        """For one group. Its own arithmetic is done here, once."""
        dtype, form = scale.dtype, self.format
        fraction, bias = _FLOATS[dtype]
        if form.exponent_bits:
            last = fraction + form.exponent_bits
            return partial(_floats, (*range(last - form.bits + 1, last), _SIGN), scale)
        least, starts = 1 - bias - fraction, range(0, 8, form.bits)  # the exponent of a subnormal's lowest bit
        if zero is None and dtype is tw.bfloat16:
            # The zero point is a power of two, so its product with the scale is exact, and one FMA does it all.
            factors = {start: _times_power_of_two(scale, -start) for start in starts}
            return partial(_integers, dtype, factors, scale * (-form.middle * 2.0**least), None)
        unit = 2.0 ** (least + bias)  # the most that one FMA can make of that bit
        if zero is None:
            offset: Any = -form.middle * unit
        elif zero.dtype.is_integer:
            offset = zero.astype(tw.uint16).view(dtype) * -(2.0**bias)
        else:
            offset = (zero.astype(tw.float32) * -unit).astype(dtype)
        scale = _times_power_of_two(scale, -bias if dtype is tw.bfloat16 else 0)
        return partial(_integers, dtype, {start: 2.0 ** (bias - start) for start in starts}, offset, scale)


def _floats(targets: Sequence[int], scale: tw.Value, words: tw.Value, places: Sequence[int]) -> tw.Value:
    return moved_bits(words, places, targets).view(scale.dtype) * scale


def _integers(
    dtype: tw.DType, factors: dict[int, Any], offset: Any, scale: Any, words: tw.Value, places: Sequence[int]
) -> tw.Value:
    """The low byte of either type counts evenly, on through the subnormals. So a code needs no shift within it."""
    start = places[0] % 8
    centred = tw.fma(moved_bits(words, places, range(start, start + len(places))).view(dtype), factors[start], offset)
    return centred if scale is None else centred * scale


def _times_power_of_two(x: tw.Value, exponent: int) -> tw.Value:
    """By factors that its type holds, so that they go two at a time."""
    most = _FLOATS[x.dtype].bias
    if exponent > most:
        return _times_power_of_two(x * 2.0**most, exponent - most)
    return x * 2.0**exponent if exponent else x


def _in_chunk(factor: Factor) -> Factor:
    """A digit of a weight's row or column, as one of its word's place among the panels. Some stay within the word."""
    size, axis, step = factor
    if axis == 0:
        return Factor(size, 1, step * ROW_WORDS) if step < PANEL_ROWS else Factor(size, 0, step // PANEL_ROWS)
    return Factor(size, 1, step // 2) if axis == 1 and 2 <= step < _PAIRS else Factor(size)


@tw.kernel(warps=4, blocks_per_sm=4)
def dequantize_columns(
    weights: Weights, factors: tw.Tensor | None, out: tw.Tensor, first: tw.Value, *, encoding: Encoding
) -> None:
    """The weights from column `first` on, which is a multiple of 128, as far as `out` reaches.

    Without `factors`, they are as `Encoding.widened` gives them.
    """
    shape = rows, columns = PANEL_ROWS, 2 * SLAB
    lanes, warps = (Factor(4, 1, 2), Factor(8, 0, 1)), (Factor(4, 0, 16),)
    like = ThreadLayout((rows, SLAB), (Factor(2, 1, 1), Factor(2, 0, 8), Factor(SLAB // 8, 1, 8)), lanes, warps)
    steps_in_task = 8
    for i, j in tw.tasks(out.grid(rows, steps_in_task * columns), band=1):
        start, skipped = j * steps_in_task, first // columns
        factor = tw.load(factors.T.tile((rows, 1), (i, 0)), like=like) / encoding.gain(out.dtype) if factors else 1
        steps = tw.minimum(out.grid(*shape)[1] - start, steps_in_task)
        stream = tw.stream(lambda step: encoding.tiles(weights, shape, (i, skipped + start + step)), steps, stages=2)
        for step, tiles in enumerate(stream):
            for number, part in enumerate(encoding.widened(tiles, like, out.dtype)):
                place = i, (start + step) * 2 + number
                tw.store(out.tile(like.shape, place), (part.astype(tw.float32) * factor).astype(out.dtype), once=True)
