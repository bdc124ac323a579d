"""Memory layouts: where each element of a tile lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from tilewright.errors import InvalidValueError
from tilewright.layouts.kinds import Layout
from tilewright.layouts.thread import Table

CHUNK = 16  # the bytes that a swizzle moves as one
SWIZZLE_WIDTHS = (128, 64, 32)

Strides = tuple[tuple[int, int], ...]


def swizzle_mask(width: int) -> int:
    """The address bits that a swizzle of `width` bytes may flip."""
    return max(width - CHUNK, 0)


def swizzled(address: Any, width: int) -> Any:
    """Permutes the 16-byte chunks of each `width` bytes by the number of their 128-byte line."""
    return address ^ ((address >> 3) & swizzle_mask(width)) if width else address


@dataclass(frozen=True)
class MemoryLayout(Layout):
    """Shape and stride, then an XOR swizzle.

    Each axis is a list of `(size, stride)` pairs, the fastest first, with strides in elements.
    `swizzle` is the width of the hardware's pattern in bytes, or 0 for none.
    """

    axes: tuple[Strides, ...]
    element_size: int
    swizzle: int = 0

    _kind = "memory layout"

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", tuple(tuple((n, s) for n, s in axis) for axis in self.axes))
        if self.swizzle not in (0, *SWIZZLE_WIDTHS):
            raise InvalidValueError(f"A swizzle is 0, 32, 64 or 128 bytes wide, not {self.swizzle}.")
        if any(not axis or any(size < 1 or stride < 0 for size, stride in axis) for axis in self.axes):
            raise InvalidValueError(f"Sizes must be positive and strides not negative: {self.axes}.")

    @classmethod
    def for_tile(
        cls, shape: Sequence[int], element_size: int, *, along: int = -1, swizzle: int | None = None
    ) -> MemoryLayout:
        """A shared tile as TMA and wgmma want it: panels as wide as the swizzle, contiguous on axis `along`.

        The swizzle defaults to the widest that divides a row.
        """
        if len(shape) == 1 and not swizzle:
            return cls((((shape[0], 1),),), element_size)
        if len(shape) != 2:
            raise InvalidValueError(f"A shared tile has two axes, or one and no swizzle; got {tuple(shape)}.")
        if along % 2 == 0:
            return cls.for_tile(shape[::-1], element_size, swizzle=swizzle).T
        rows, columns = shape
        row_bytes = columns * element_size
        if swizzle is None:
            swizzle = next((width for width in SWIZZLE_WIDTHS if row_bytes % width == 0), 0)
        if swizzle and row_bytes % swizzle:
            raise InvalidValueError(f"A {swizzle}-byte swizzle does not divide a row of {row_bytes} bytes.")
        panel = swizzle // element_size or columns
        # Every panel starts where the pattern does.
        panel_rows = -(-rows // 8) * 8 if swizzle else rows
        return cls((((rows, panel),), ((panel, 1), (columns // panel, panel_rows * panel))), element_size, swizzle)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(size for size, _ in axis) for axis in self.axes)

    @property
    def T(self) -> MemoryLayout:
        return replace(self, axes=self.axes[::-1])

    @property
    def size_bytes(self) -> int:
        """From the first element to the end of the last."""
        last = sum((size - 1) * stride for axis in self.axes for size, stride in axis)
        return (last + 1) * self.element_size

    @property
    def period(self) -> int:
        """The bytes after which the swizzle repeats, and so the alignment that a tile needs."""
        return 8 * self.swizzle or CHUNK

    @property
    def contiguous_axis(self) -> int:
        return min(range(len(self.axes))[::-1], key=lambda axis: self.axes[axis][0][1])

    def linear_offset(self, position: Sequence[Any]) -> Any:
        """Bytes from the start, before the swizzle. Takes ints, arrays or a kernel's values."""
        offset: Any = 0
        for index, (*inner, (_, outer_stride)) in zip(position, self.axes, strict=True):
            for size, stride in inner:
                offset = offset + index % size * (stride * self.element_size)
                index = index // size
            offset = offset + index * (outer_stride * self.element_size)
        return offset

    def offset(self, position: Sequence[Any]) -> Any:
        """Bytes from the start of the tile to the element at `position`."""
        return swizzled(self.linear_offset(position), self.swizzle)

    def offsets(self) -> Table:
        """The byte offset of every element, in the tile's shape."""
        return np.asarray(self.offset(list(np.indices(self.shape))), np.int64)
