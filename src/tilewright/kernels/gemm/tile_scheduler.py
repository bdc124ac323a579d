"""The GEMM's tile scheduler: the order in which tiles are computed, which decides what they share in L2.

It counts in groups of tiles, with one tile for each block of a cluster.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import Any

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape

Place = tuple[Index, ...]  # the batch indices, then the tile's row and column

BAND = 8


def in_bands(number: tw.Value, rows: tw.Value, columns: tw.Value, side: int = BAND) -> tuple[tw.Value, tw.Value]:
    """Column by column within a band of rows, so that one wave shares its operands in L2.

    A few rows that are left over join the last band: on their own, neighbouring tiles would share little.
    """
    last = tw.maximum((rows + side // 2) // side - 1, 0)
    band = tw.minimum(number // (tw.minimum(rows, side) * columns), last)
    within, height = number - band * side * columns, tw.where(band < last, side, rows - last * side)
    column, row = divmod(tw.maximum(within, 0), tw.maximum(height, 0))
    return band * side + row, column


def in_bands_of_columns(number: tw.Value, rows: tw.Value, columns: tw.Value) -> tuple[tw.Value, tw.Value]:
    column, row = in_bands(number, columns, rows)
    return row, column


def triangle_count(rows: Any, columns: object = None) -> Any:
    return rows * (rows + 1) // 2


def _triangle_row(number: tw.Value) -> tw.Value:
    square = 2 * number.astype(tw.float32) + 1
    guess = (square * tw.rsqrt(square, fast=True)).astype(number.dtype)  # the row, or the next
    is_next: tw.Value = triangle_count(guess) > number
    return tw.where(is_next, guess - 1, guess)


def lower_triangle(number: tw.Value, rows: tw.Value, columns: tw.Value) -> tuple[tw.Value, tw.Value]:
    """In bands too: the rectangle left of the diagonal, then the band's own small triangle."""
    top = _triangle_row(number) // BAND * BAND
    within, height = number - triangle_count(top), tw.minimum(rows - top, BAND)
    column, row = divmod(within, height)
    rest = tw.maximum(within - top * height, 0)
    last_row, is_left = _triangle_row(rest), column < top
    return top + tw.where(is_left, row, last_row), tw.where(is_left, column, top + rest - triangle_count(last_row))


@tw.kernel
def list_places(places: tw.Tensor, rows: tw.Value, columns: tw.Value, *, order: Callable[..., Any]) -> None:
    number = tw.block_index(0) * tw.warp_count() * 32 + tw.thread_index()
    if number < places.shape[0]:
        for axis, index in enumerate(order(number, rows, columns)):
            places[number, axis] = index.astype(tw.int64) if isinstance(index, tw.Value) else index


@dataclass(frozen=True)
class Schedule:
    """`order(number, rows, columns)` gives a row and a column, for each number below `count(rows, columns)`."""

    order: Callable[[tw.Value, tw.Value, tw.Value], tuple[Index, Index]] = in_bands
    count: Callable[[Any, Any], Any] = mul
    finer: Place = (1, 1)  # each place in the order stands for this many groups, down and across

    def groups(self, c: tw.Tensor, group: Shape) -> Any:
        *batch, rows, columns = c.grid(*group)
        return prod(batch) * self.count(rows, columns)

    def place_of_group(self, c: tw.Tensor, group: Shape, number: Index) -> Place:
        sizes = *c.shape[:-2], *map(tw.cdiv, c.shape[-2:], map(mul, group, self.finer))
        # Knowing that nothing is negative, the compiler divides much more cheaply.
        whole, *batch, rows, columns = (tw.maximum(x, 0) for x in (number, *sizes))
        (whole, part), (down, across), indices = divmod(whole, mul(*self.finer)), self.finer, list[Index]()
        if batch:
            matrix, whole = divmod(whole, tw.maximum(self.count(rows, columns), 0))
            for size in batch[:0:-1]:
                matrix, index = divmod(matrix, size)
                indices.insert(0, index)
            indices.insert(0, matrix)
        row, column = self.order(whole, rows, columns)
        return *indices, row * down + part // across, column * across + part % across
