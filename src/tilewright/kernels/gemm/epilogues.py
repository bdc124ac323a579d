"""The GEMM's epilogue: it stores a tile of sums, after functions of each element, or as a triangle and its mirror."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Any

import tilewright as tw
from tilewright.errors import InvalidTypeError
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.gemm.tile_scheduler import Place

Inputs = tuple[Any, ...]  # tensors and numbers
ElementwiseFunction = Callable[..., tw.Value]


def add(x: tw.Value, bias: tw.Value) -> tw.Value:
    return x + bias


def multiply(x: tw.Value, factor: tw.Value) -> tw.Value:
    return x * factor


def scaled(x: tw.Value, of_rows: tw.Value, of_columns: tw.Value) -> tw.Value:
    return x * of_rows * of_columns


@dataclass(frozen=True)
class Epilogue:
    """Passes the tile through each function in turn. Each takes its own number of the inputs, loaded to match."""

    functions: tuple[tuple[ElementwiseFunction, int], ...] = ()
    varies: tuple[tuple[bool, bool], ...] = ()  # for each input: whether down the rows, and whether along them
    part: Shape | None = None  # the most stored at once: the first stores start early, and inputs fit in registers

    def _input_tiles(self, shape: Shape, corner: Place, inputs: Inputs) -> list[Any]:
        *batch, top, left = corner
        return [
            x.tile(
                (shape[0] if down else 1, shape[1] if along else 1),
                at=(*batch, top if down else 0, left if along else 0),
            )
            if isinstance(x, tw.Tensor)
            else x
            for x, (down, along) in zip(inputs, self.varies, strict=True)
        ]

    def prefetch(self, c: tw.Tensor, shape: Shape, place: Place, inputs: Inputs) -> None:
        for tile in self._input_tiles(shape, _corner(shape, place), inputs):
            if isinstance(tile, tw.GlobalTile) and tile.shape == shape:
                tw.prefetch(tile)

    def store(self, c: tw.Tensor, place: Place, total: tw.Value, inputs: Inputs) -> None:
        *batch, top, left = corner = _corner(total.shape, place)
        early = self._loaded_early(total, corner, inputs)
        for rows, columns in parts(total.shape, self.part or total.shape):
            given = tuple(part_of(x, rows, columns) for x in early)
            self._store_part(c, (*batch, top + rows.start, left + columns.start), part_of(total, rows, columns), given)

    def _loaded_early(self, total: tw.Value, corner: Place, inputs: Inputs) -> Inputs:
        """Vectors are loaded whole, under the last MMAs, unless they would crowd the registers."""
        if not self.varies or sum(along for _, along in self.varies) > 1 or (True, True) in self.varies:
            return inputs
        return tuple(_loaded(tile, total) for tile in self._input_tiles(total.shape, corner, inputs))

    def _store_part(self, c: tw.Tensor, corner: Place, value: tw.Value, inputs: Inputs) -> None:
        shape = value.shape
        left = [_loaded(tile, value) for tile in self._input_tiles(shape, corner, inputs)]
        for function, count in self.functions:
            value, left = function(value, *left[:count]), left[count:]
            if not isinstance(value, tw.Value) or value.shape != shape:
                raise InvalidTypeError(f"An epilogue must return a tile of the shape that it is given, not {value!r}.")
        tw.store(c.tile(shape, at=corner), value.astype(c.dtype), once=True)


def _corner(shape: Shape, place: Place) -> Place:
    """Unsigned, so that TMA may store a part that is not on a grid of its own shape."""
    *batch, i, j = place
    return *batch, _as(tw.uint32, i) * shape[0], _as(tw.uint32, j) * shape[1]


def _as(dtype: tw.DType, index: Index) -> Index:
    return index.astype(dtype) if isinstance(index, tw.Value) else index


def parts(shape: Shape, largest: Shape) -> list[tuple[slice, ...]]:
    return list(product(*map(_cuts, shape, largest)))


def _cuts(side: int, longest: int) -> list[slice]:
    """Into long runs, which store fastest, and then powers of two."""
    cuts, start = [], 0
    while start < side:
        length = longest if side - start >= longest else 1 << (side - start).bit_length() - 1
        cuts.append(slice(start, start + length))
        start += length
    return cuts


def part_of(given: Any, rows: slice, columns: slice) -> Any:
    if not isinstance(given, tw.Value) or not given.shape:
        return given
    cuts = [cut if whole > 1 else slice(0, 1) for cut, whole in zip((rows, columns), given.shape, strict=True)]
    units = [gcd(cut.start, cut.stop, whole) for cut, whole in zip(cuts, given.shape, strict=True)]
    if all(cut.stop - cut.start == unit for cut, unit in zip(cuts, units, strict=True)):
        return given.tile(units, [cut.start // unit for cut, unit in zip(cuts, units, strict=True)])
    return given[cuts[0], cuts[1]]


def _loaded(given: Any, like: tw.Value) -> Any:
    if not isinstance(given, tw.GlobalTile):
        return given
    value = tw.load(given, like=like)
    return value.astype(tw.float32) if value.dtype.is_narrow_float else value


@dataclass(frozen=True)
class TriangleEpilogue(Epilogue):
    """`alpha * total + beta * c` on and below the diagonal. The inputs are alpha and beta, which may be None."""

    side: int = 1  # of the square groups of tiles
    mirrored: bool = False
    sums_alike: bool = True  # whether an element and its mirror add the same products in the same order

    def prefetch(self, c: tw.Tensor, shape: Shape, place: Place, inputs: Inputs) -> None:
        if inputs[1] is not None:
            tw.prefetch(c.tile(shape, place))

    def _store_part(self, c: tw.Tensor, corner: Place, value: tw.Value, inputs: Inputs) -> None:
        (alpha, beta), shape = inputs, value.shape
        tile, mirror = c.tile(shape, at=corner), c.T.tile(shape, at=corner)
        top, left = (_as(tw.int32, start) for start in corner[-2:])

        def updated(mask: tw.Value | None = None) -> tw.Value:
            new: tw.Value = value * alpha
            if beta is not None:
                new += tw.load(tile, like=value, mask=mask).astype(value.dtype) * beta
            return new.astype(c.dtype)

        if self.mirrored and beta is None and self.sums_alike:  # a square on the diagonal is then symmetric as it is
            result = updated()
            tw.store(tile, result, once=True)
            if top // self.side != left // self.side:
                tw.store(mirror, result, once=True)
        elif top >= left + shape[1]:
            result = updated()
            tw.store(tile, result, once=True)
            if self.mirrored:
                tw.store(mirror, result, once=True)
        elif top + shape[0] > left:
            row, column = tw.indices(value)
            below = (top - left) + row - column
            result = updated(below >= 0)
            tw.store(tile, result, mask=below >= 0)
            if self.mirrored:
                tw.store(mirror, result, mask=below > 0)
