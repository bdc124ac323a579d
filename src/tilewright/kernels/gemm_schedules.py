"""Which tile of a product each task computes, and which part of the depth.

A schedule deals in groups of tiles, one tile for each block of a cluster.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import Any, NamedTuple

import tilewright as tw

Index = tw.Value | int
Place = tuple[Index, ...]  # the batch indices, then the tile's row and column
Task = tuple[tw.Value, ...]  # a number, then the block's row and column in its cluster
Shape = tuple[int, ...]

BAND = 8


def in_bands(number: tw.Value, rows: tw.Value, columns: tw.Value) -> tuple[tw.Value, tw.Value]:
    """Column by column within a band of rows, so that one wave shares its operands in L2."""
    band, within = divmod(number, tw.minimum(rows, BAND) * columns)
    column, row = divmod(within, tw.maximum(tw.minimum(rows - band * BAND, BAND), 0))
    return band * BAND + row, column


def triangle_count(rows: Any, columns: object = None) -> Any:
    return rows * (rows + 1) // 2


def _triangle_row(number: tw.Value) -> tw.Value:
    square = 2 * number.astype(tw.float32) + 1
    guess = (square * tw.rsqrt(square, fast=True)).astype(number.dtype)  # the row, or the next
    return tw.where(triangle_count(guess) > number, guess - 1, guess)


def lower_triangle(number: tw.Value, rows: tw.Value, columns: tw.Value) -> tuple[tw.Value, tw.Value]:
    """In bands too: the rectangle left of the diagonal, then the band's own small triangle."""
    top = _triangle_row(number) // BAND * BAND
    within, height = number - triangle_count(top), tw.minimum(rows - top, BAND)
    column, row = divmod(within, height)
    rest = tw.maximum(within - top * height, 0)
    last_row, is_left = _triangle_row(rest), column < top
    return top + tw.where(is_left, row, last_row), tw.where(is_left, column, top + rest - triangle_count(last_row))


class Pieces(NamedTuple):
    """The last groups are cut along the depth, and each piece is a task, so that no SM is left idle."""

    sums: tw.Tensor  # [group, piece * rows of a group, columns of a group]
    first: tw.Value  # the first group that is cut
    each: tw.Value  # how many pieces a group has

    def staggered(self, task: Task) -> Task:
        """Every other cluster takes its last task first, so that the SMs do not all store their tiles at once."""
        clusters, tasks = tw.block_count() // tw.cluster_shape()[0], self.first + self.sums.shape[0] * self.each
        earlier = tw.where(task[0] < clusters, tasks - 1 - (tasks - 1 - task[0]) % clusters, task[0] - clusters)
        return tw.where(task[0] % clusters % 2 == 1, earlier, task[0]), *task[1:]

    def includes(self, task: Task) -> tw.Value:
        return task[0] >= self.first

    def locate(self, task: Task) -> tuple[tw.Value, tw.Value]:
        """The piece and the cut group. Neighbouring tasks are at the same depth, and so share operands."""
        return divmod(tw.maximum(task[0] - self.first, 0), tw.maximum(self.sums.shape[0], 0))

    def steps(self, task: Task) -> tuple[Index, Index]:
        """The task's first step, and its stride: pieces take turns, so together they read memory in order."""
        return self.locate(task)[0], tw.where(self.includes(task), self.each, 1)

    def keep(self, task: Task, total: tw.Value) -> None:
        piece, group = self.locate(task)
        tw.store(
            self.sums.tile(total.shape, (group, piece * tw.cluster_shape()[0] + task[1], task[2])), total, once=True
        )


@dataclass(frozen=True)
class Schedule:
    """`order(number, rows, columns)` gives a row and a column, for each number below `count(rows, columns)`."""

    order: Callable[[tw.Value, tw.Value, tw.Value], tuple[Index, Index]] = in_bands
    count: Callable[[Any, Any], Any] = mul

    def tasks(self, c: tw.Tensor, tile: Shape, pieces: Pieces | None) -> Place:
        down, across = tw.cluster_shape()
        if pieces:
            return pieces.first + pieces.sums.shape[0] * pieces.each, down, across
        *batch, rows, columns = c.grid(down * tile[0], across * tile[1])
        return prod(batch) * self.count(rows, columns), down, across

    def place_of_group(self, c: tw.Tensor, group: Shape, number: tw.Value) -> Place:
        # Knowing that nothing is negative, the compiler divides much more cheaply.
        number, *batch, rows, columns = (tw.maximum(x, 0) for x in (number, *c.grid(*group)))
        if not batch:
            return self.order(number, rows, columns)
        matrix, number = divmod(number, tw.maximum(self.count(rows, columns), 0))
        inner: list[Index] = []
        for size in batch[:0:-1]:
            matrix, index = divmod(matrix, size)
            inner.insert(0, index)
        return matrix, *inner, *self.order(number, rows, columns)

    def place(self, c: tw.Tensor, tile: Shape, pieces: Pieces | None, task: Task) -> Place:
        down, across = tw.cluster_shape()
        number = tw.minimum(task[0], pieces.first) + pieces.locate(task)[1] if pieces else task[0]
        *batch, row, column = self.place_of_group(c, (down * tile[0], across * tile[1]), number)
        return *batch, row * down + task[1], column * across + task[2]
