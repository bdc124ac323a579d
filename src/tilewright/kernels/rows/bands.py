"""What the norms and softmax share: bands of rows, each cut into parts along the width.

The grid's first axis runs across the parts, and is a cluster if a row has to be reduced. Its second has the bands.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeVar

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.rows.parking import AlignedRoom, UnalignedRoom, park_aligned, park_unaligned
from tilewright.layouts import ThreadLayout

Figures = tuple[Any, ...]  # what is known of each row: columns, or numbers that hold for all rows
T = TypeVar("T")


class Tiling(NamedTuple):
    layout: ThreadLayout  # of one part
    working: tw.DType
    is_ragged: bool = True  # whether parts may stick out past the end of a row
    loops: bool = False  # whether a block has several parts, and so reads them twice
    parked: int = 0  # how many, if they wait in shared memory meanwhile
    repeats: bool = True  # whether a block has several bands
    prefetches: bool = False
    is_aligned: bool = True  # whether every row starts and ends on 16 bytes
    period: int = 0  # of parked parts: after how many columns the same threads come round again


def band_numbers(x: tw.Tensor, tiling: Tiling) -> Iterable[tw.Value]:
    if not tiling.repeats:  # a loop's addresses would be worked out before the first load, and held in registers
        return [tw.block_index(1)]
    return tw.loop(tw.block_index(1), prod(x.grid(*tiling.layout.shape)[:-1]), tw.block_count(1))


def _place(number: tw.Value, sizes: Sequence[Index]) -> tuple[Index, ...]:
    if len(sizes) == 1:
        return (number,)
    outer, index = divmod(number, sizes[-1])
    return *_place(outer, sizes[:-1]), index


def _added(found: Sequence[Figures]) -> Figures:
    return tuple(sum(others, first) for first, *others in zip(*found, strict=True))


def _folded(values: tw.Value, columns: int) -> tw.Value:
    first, *others = [values[:, start : start + columns] for start in range(0, values.shape[1], columns)]
    return sum(others, first)


@dataclass(frozen=True)
class Band:
    x: tw.Tensor  # gives the shape
    tiling: Tiling
    number: tw.Value
    rooms: tuple[tuple[tw.Tensor, AlignedRoom | UnalignedRoom], ...] = ()

    def parking(self, *inputs: tw.Tensor | None) -> "Band":
        """The band, after it has copied this block's parts of the inputs to shared memory, if the tiling says so.

        They take half the room there that they would as float32 in registers, so more loads are in flight on an SM.
        """
        columns, count, given = self.tiling.layout.shape[1], self.tiling.parked, [each for each in inputs if each]
        if not count:
            return self
        if self.tiling.repeats:
            tw.sync()
        if self.tiling.is_aligned:
            tiles = [[self.tile(each, columns, self.first + i) for i in range(count)] for each in given]
            return replace(self, rooms=tuple(zip(given, park_aligned(tiles), strict=True)))
        rooms = park_unaligned([self._own_columns(each) for each in given], count * columns)
        return replace(self, rooms=tuple(zip(given, rooms, strict=True)))

    def _own_columns(self, tensor: tw.Tensor) -> list[tw.Tensor]:
        """Of each row. Rows past the last are empty."""
        rows, columns = self.tiling.layout.shape
        *leading, band = _place(self.number, self.x.grid(rows, columns)[:-1])
        matrix, last, start = tensor[tuple(leading)], self.x.shape[-2] - 1, self.first * columns
        stop = start + self.tiling.parked * columns
        return [
            matrix[tw.minimum(row, last), start : tw.where(row <= last, stop, 0)]
            for row in [band * rows + i for i in range(rows)]
        ]

    @property
    def first(self) -> tw.Value:
        """Of this block's parts. Parked ones lie side by side; otherwise the blocks take turns."""
        return tw.block_index(0) * max(self.tiling.parked, 1)

    def tile(self, tensor: tw.Tensor, columns: int, index: Index) -> tw.GlobalTile:
        shape = self.tiling.layout.shape[0], columns
        return tensor.tile(shape, (*_place(self.number, self.x.grid(*shape)[:-1]), index))

    def load(self, tensor: tw.Tensor, part: Index) -> tw.Value:
        layout = self.tiling.layout
        for parked, room in self.rooms:
            if parked is tensor:
                return room.load(part - self.first, layout)
        values = tw.load(self.tile(tensor, layout.shape[1], part), like=layout)
        if self.tiling.prefetches:
            later, count = self.number + tw.block_count(1), prod(self.x.grid(*values.shape)[:-1])
            following = Band(self.x, self.tiling, tw.where(later < count, later, self.number))
            tw.prefetch(following.tile(tensor, layout.shape[1], part))
        return values

    def store(self, tensor: tw.Tensor, part: Index, values: tw.Value) -> None:
        tw.store(self.tile(tensor, values.shape[1], part), values.astype(tensor.dtype))

    def columns_in(self, part: Index) -> tw.Value:
        side = self.tiling.layout.shape[1]
        return tw.maximum(tw.minimum(self.x.shape[-1] - part * side, side) if self.tiling.is_ragged else side, 0)

    def averaged(self, sums: tw.Value) -> tw.Value:
        """A true division would be a call, which loads cannot be moved across."""
        return sums * tw.reciprocal(self.x.shape[-1].astype(sums.dtype), fast=True)

    def masked(self, values: tw.Value, part: Index, padding: float) -> tw.Value:
        if not self.tiling.is_ragged:
            return values
        count = self.columns_in(part)
        if not self.tiling.parked or count < values.shape[1]:  # a branch pays only in a loop over parts
            values = tw.where(tw.indices(values)[1] < count, values, padding)
        return values

    def parts(self, skipped: int = 0) -> Iterable[tw.Value]:
        """This block's."""
        first, step, parked = self.first, tw.cluster_shape()[0], self.tiling.parked
        if not self.tiling.loops:
            return [first][skipped:]
        count = tw.cdiv(self.x.shape[-1], self.tiling.layout.shape[1])
        if parked:
            return tw.loop(first + skipped, tw.minimum(first + parked, count))
        return tw.loop(first + skipped * step, count, step)

    def kept(self, read: Callable[[Index], T]) -> Callable[[Index], T]:
        """`read`, but a block's only part is read once, and stays in registers."""
        if self.tiling.loops:
            return read
        values = read(self.first)
        return lambda part: values

    def in_block(self, measure: Callable[[Index], Figures], merge: Callable[[Sequence[Figures]], Figures]) -> Figures:
        found = measure(self.first)
        for part in self.parts(skipped=1):
            found = merge([found, measure(part)])
        return found

    def in_cluster(self, own: Figures, merge: Callable[[Sequence[Figures]], Figures]) -> Figures:
        found = tw.cluster_gather(own)
        return merge(found) if len(found) > 1 else own

    def block_sums(self, terms: Callable[[Index], Sequence[tw.Value]]) -> Figures:
        if not self.tiling.parked:
            return self.in_block(lambda part: tuple(each.sum(1, keepdims=True) for each in terms(part)), _added)
        # Each thread adds up its own terms of all the parts, so the block reduces only once.
        own = self.in_block(lambda part: tuple(_folded(each, self.tiling.period) for each in terms(part)), _added)
        return tuple(each.sum(1, keepdims=True) for each in own)

    def row_sums(self, terms: Callable[[Index], Sequence[tw.Value]]) -> Figures:
        return self.in_cluster(self.block_sums(terms), _added)
