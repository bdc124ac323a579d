"""The Fourier transform of a block of a real sequence, by two matrix products with a twiddle between them.

The block is seen as a matrix, row by row. Its columns are transformed, and then its rows. A spectrum is a complex
tile of the same shape, with its frequencies in an order that only the inverse needs to know.

A padded transform is that of the block followed by as many zeros, at the odd multiples of half a frequency. Those
come in conjugate pairs, so half of them say everything, and the doubled length costs nothing.
"""

from math import pi, prod
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.layouts import ThreadLayout

Spectrum = tw.Complex[tw.Value]
SharedPair = tw.Complex[tw.SharedTile]
_TABLE_TILE = 2, 64


class Blocking(NamedTuple):
    shape: tuple[int, int]  # a block, as a matrix
    shares_twiddles: bool = False  # as float16 in shared memory, where registers are short


class Tables(NamedTuple):
    """Each is `[2, rows, columns]`: the real part, then the imaginary."""

    down: tw.Tensor  # transforms the columns
    twiddles: tw.Tensor
    across: tw.Tensor  # transforms the rows


def _complex_tile(table: tw.Tensor, shape: tuple[int, int], *index: tw.Value | int) -> tw.Complex[tw.GlobalTile]:
    return tw.Complex(table[0], table[1]).tile(shape, index)


@tw.kernel(warps=4)
def make_tables(tables: Tables, *, is_padded: bool) -> None:
    rows, columns = tables.twiddles.shape[1:]
    side = max(rows, columns)
    for i, j in tw.tasks([tw.cdiv(side, n) for n in _TABLE_TILE], band=1):
        row, column = tw.indices(tw.zeros(_TABLE_TILE))
        row, column = row + i * _TABLE_TILE[0], column + j * _TABLE_TILE[1]
        odd, period = (2 * row + 1, 4 * rows) if is_padded else (row, rows)
        for table, frequency, steps in zip(tables, (odd, odd, row), (period, period * columns, columns), strict=True):
            roots = tw.exp(tw.Complex(0, frequency * column % steps / steps * (-2 * pi)))
            tw.store(_complex_tile(table, _TABLE_TILE, i, j), roots.astype(table.dtype))


def shared_pair(shape: tuple[int, int], dtype: tw.DType) -> SharedPair:
    return tw.Complex(tw.shared(shape, dtype), tw.shared(shape, dtype))


def fetch_block(matrix: tw.SharedTile, tensor: tw.Tensor, *block: Index) -> None:
    tw.copy_async(tw.reshape(matrix, prod(matrix.shape)), tensor.tile(prod(matrix.shape), block))


def send_block(matrix: tw.SharedTile, tensor: tw.Tensor, *block: Index) -> None:
    tw.copy(tensor.tile(prod(matrix.shape), block), tw.reshape(matrix, prod(matrix.shape)))


def load_interleaved(tile: tw.GlobalTile | tw.SharedTile, like: ThreadLayout | tw.Value) -> Spectrum:
    """Each real part lies beside its imaginary one, so that one access moves both."""
    return tw.Complex(*tw.deinterleave(tw.load(tile, like=like).astype(tw.float32)))


def store_interleaved(tile: tw.GlobalTile | tw.SharedTile, z: Spectrum) -> None:
    tw.store(tile, tw.interleave(z.real, z.imag).astype(tile.dtype))


def _swapped(z: Spectrum) -> Spectrum:
    """Between two of these, which cost nothing, a forward transform is an inverse one."""
    return tw.Complex(z.imag, z.real)


class Fourier:
    """Loads the tables. Sync before its first use."""

    def __init__(self, tables: Tables, blocking: Blocking) -> None:
        self._down, self._across = (shared_pair((side, side), tables.down.dtype) for side in blocking.shape)
        for matrix, table in ((self._down, tables.down), (self._across, tables.across)):
            tw.copy(matrix, _complex_tile(table, matrix.shape, 0, 0))
        twiddles = tw.load(_complex_tile(tables.twiddles, blocking.shape, 0, 0), like=tw.accumulator(blocking.shape))
        self._twiddles = shared_pair(blocking.shape, tw.float16) if blocking.shares_twiddles else twiddles
        if blocking.shares_twiddles:
            tw.store(self._twiddles, twiddles.astype(tw.float16))

    def forward(self, block: tw.SharedTile, before: tw.SharedTile | None = None) -> Spectrum:
        """`before` is the block at the places just below zero, which takes a padded transform."""
        columns: Any = tw.dot(self._down, block if before is None else before)
        if before is not None:
            row, _ = tw.indices(columns.real)
            sign = 1.0 - 2 * (row % 2)  # a block's delay is a quarter turn, one way or the other
            columns.set(tw.Complex(-sign * columns.imag, sign * columns.real))
            tw.mma(columns, self._down, block)
        return self._along_rows(columns * self._twiddles)

    def inverse(self, spectrum: Spectrum, spare: SharedPair) -> tw.Value:
        """The block, times its length. It overwrites `spare`, after a sync."""
        tw.sync()  # so early that the compiler cannot keep a forward transform's tables in registers
        columns = _swapped(self._along_rows(_swapped(spectrum)) * self._twiddles)
        tw.store(spare, columns.astype(spare.dtype))
        tw.sync()
        block = tw.dot(self._down.real.T, spare.real)
        tw.mma(block, self._down.imag.T, spare.imag)
        return block

    def _along_rows(self, z: Spectrum) -> Spectrum:
        if self._across.dtype != tw.float16:
            return tw.dot(z.astype(self._across.dtype), self._across)
        # A spectrum can lie far outside float16's range, so each row is brought to 1 for the product.
        peak = tw.maximum(tw.maximum(abs(z.real), abs(z.imag)).max(1, keepdims=True), 1e-30)
        return tw.dot((z * tw.reciprocal(peak, fast=True)).astype(tw.float16), self._across) * peak
