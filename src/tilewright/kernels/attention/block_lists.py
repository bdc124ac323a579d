"""Block-sparse attention: which blocks of scores a mask hides wholly, which partly, and which not at all.

Each row of blocks lists the columns that it sees something of, and each column likewise its rows. A list is two
vectors: how many listed blocks lie before each block, and then the listed ones, each as `2 * index + is_partial`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.errors import InvalidTypeError
from tilewright.kernels.common.types import Index

MaskFunction = Callable[..., tw.Value]

SIDE = 128  # of the least block, which every tile's sides divide
_HIDDEN, _WHOLE, _PARTIAL = range(3)
_STRIP = 16, SIDE  # that a warp classifies at once
_LISTED_AT_ONCE = 256


def seen_by(function: MaskFunction, like: tw.Value, *arguments: Any) -> tw.Value:
    seen = function(*arguments)
    if not isinstance(seen, tw.Value) or seen.dtype is not tw.bool_:
        raise InvalidTypeError(f"A mask function must return booleans that follow from its indices, not {seen!r}.")
    return tw.full(like.shape, seen, like=like)


@tw.kernel(warps=4, blocks_per_sm=5)
def classify_blocks(
    classes: tw.Tensor,
    mask: tw.Tensor | None,
    inputs: tuple[Any, ...],
    sizes: tuple[tw.Value, tw.Value],
    growth: tw.Value,
    *,
    function: MaskFunction | None,
) -> None:
    """`classes` is `[batch, heads, rows, columns]`, for blocks whose side is `growth * SIDE`. A warp takes each."""

    def look_at(sequence: tw.Value, head: tw.Value, place: tuple[Index, Index]) -> tuple[tw.Value, tw.Value]:
        """Whether any score of a strip is seen, and whether any is hidden or changed."""
        values = tw.full(_STRIP, True)
        if mask:
            values = tw.load(mask[sequence, head].tile(_STRIP, place), fill=-inf if mask.dtype.is_float else False)
        seen, is_plain = (values != -inf, values == 0) if values.dtype.is_float else (values, values)
        starts, within = [index * side for index, side in zip(place, _STRIP, strict=True)], tw.indices(values)
        last = [size - 1 - start for size, start in zip(sizes, starts, strict=True)]
        if function:  # past an edge, it gets the last index again
            indices = (start + _at_most(own, most) for start, own, most in zip(starts, within, last, strict=True))
            allowed = seen_by(function, seen, sequence, head, *indices, *inputs)
            seen, is_plain = seen & allowed, is_plain & allowed
        if mask:
            is_plain |= (within[0] > last[0]) | (within[1] > last[1])
        return tw.any_in_warp(seen), tw.any_in_warp(~is_plain)

    with tw.warp_scope():
        down, across = (tw.cdiv(size, side) for size, side in zip(sizes, _STRIP, strict=True))
        for sequence, head, i, j in tw.tasks(classes.shape, band=1, among="groups"):
            has_seen: Any = False
            has_others: Any = False
            strips = growth * (SIDE // _STRIP[0])
            for column in range(j * growth, tw.minimum((j + 1) * growth, across)):
                for row in range(i * strips, tw.minimum((i + 1) * strips, down)):
                    any_seen, any_other = look_at(sequence, head, (row, column))
                    has_seen, has_others = has_seen | any_seen, has_others | any_other
                    if has_seen and has_others:
                        break
            if tw.thread_index() == 0:
                kind = tw.where(has_seen, tw.where(has_others, _PARTIAL, _WHOLE), _HIDDEN)
                classes[sequence, head, i, j] = kind.astype(classes.dtype)


def _at_most(index: tw.Value, most: tw.Value) -> tw.Value:
    """Unsigned, so the compiler knows that it stays small, and works out the likes of `i // 128` once for a strip."""
    return tw.minimum(index.astype(tw.uint32), most.astype(tw.uint32)).astype(tw.int32)


@tw.kernel(warps=1, blocks_per_sm=16)
def list_blocks(classes: tw.Tensor, by_rows: tw.Tensor, by_columns: tw.Tensor) -> None:
    for kinds, lists in ((classes, by_rows), (classes.T, by_columns)):
        for line in tw.tasks(kinds.shape[:3], band=1):
            before, listed, count = lists[*line, 0], lists[*line, 1], 0 * line[0]
            for part in range(tw.cdiv(before.shape[0], _LISTED_AT_ONCE)):
                kind = tw.load(kinds.tile(_LISTED_AT_ONCE, (*line, part)))
                is_listed = tw.where(kind == _HIDDEN, 0, 1)
                places = count + tw.cumsum(is_listed, 0) - is_listed
                tw.store(before.tile(_LISTED_AT_ONCE, part), places)
                index = part * _LISTED_AT_ONCE + tw.indices(kind)[0]
                # The hidden ones fill the list from its end, so that no entry is left unwritten.
                at = tw.where(kind == _HIDDEN, listed.shape[0] - 1 - (index - places), places)
                listed[tw.where(index < listed.shape[0], at, -1)] = 2 * index + (kind == _PARTIAL)
                count += is_listed.sum()


class Blocks(NamedTuple):
    """The lists for one pass."""

    lists: tw.Tensor  # [batch, heads, lines, 2, blocks + 1]
    growth: tw.Value

    def line(self, sequence: Index, head: Index, first: Index, side: int) -> "Line":
        """That of the queries or keys from `first` on. The tiles along it have that side."""
        number = tw.minimum(first // (self.growth * SIDE), self.lists.shape[2] - 1)
        return Line(self.lists[sequence, head, number], tw.maximum(self.growth * (SIDE // side), 1))


@dataclass(frozen=True)
class Line:
    """The tiles of its listed blocks are numbered by their position, from 0 on."""

    lists: tw.Tensor
    tiles_per_block: tw.Value

    def tiles_before(self, tile: Index) -> tw.Value:
        block, within = divmod(tw.maximum(tile, 0), self.tiles_per_block)
        before, through = (self.lists[0, tw.minimum(block + n, self.lists.shape[1] - 1)] for n in (0, 1))
        position: tw.Value = before * self.tiles_per_block + within * (through - before)
        return position

    def tile_at(self, position: Index) -> tuple[tw.Value, tw.Value]:
        """Its index, and whether it must be masked."""
        number, within = divmod(tw.maximum(position, 0), self.tiles_per_block)
        entry = self.lists[1, number]
        return (entry >> 1) * self.tiles_per_block + within, entry & 1 == 1


@dataclass(frozen=True)
class Visits:
    """The tiles that one tile of queries or keys meets: `steps` positions from the `first`, `stride` apart."""

    first: Index
    steps: Index
    line: Line | None = None  # with none, a position is a tile's index
    stride: Index = 1

    @classmethod
    def within(cls, first: Index, count: Index, line: Line | None) -> "Visits":
        """Those of these tiles that are listed."""
        if not line:
            return cls(first, count)
        start = line.tiles_before(first)
        return cls(start, line.tiles_before(first + count) - start, line)

    def run(self, number: Index, count: Index) -> "Visits":
        """One of that many equal runs."""
        share = tw.cdiv(self.steps, count)
        return Visits(self.first + number * share, tw.minimum(share, self.steps - number * share), self.line)

    def every(self, count: Index, remainder: Index) -> "Visits":
        """The positions that leave this remainder."""
        skipped = (remainder - self.first) % count
        return Visits(self.first + skipped, tw.cdiv(tw.maximum(self.steps - skipped, 0), count), self.line, count)

    def position(self, step: Index) -> Index:
        return self.first + step * self.stride

    def tile_at(self, position: Index) -> tuple[Index, tw.Value | bool]:
        """Its index, and whether it must be masked."""
        return self.line.tile_at(position) if self.line else (position, True)
