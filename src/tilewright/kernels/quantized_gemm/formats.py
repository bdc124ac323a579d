"""The formats of weights, and the private order that they are packed in.

The rows come in panels of 64, and a panel's columns in chunks, of 32 four-bit codes or 16 eight-bit ones. A chunk has
four words for each row. Word `t` has the pairs of columns `8 * j + 2 * t` and the next, one in each half, which is
what one thread gives an MMA. So a step's weights lie in one piece, and ldmatrix reads them without bank conflicts.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

import tilewright as tw

PANEL_ROWS, ROW_WORDS = 64, 4
CHUNK_WORDS = PANEL_ROWS * ROW_WORDS
SLAB = 64  # columns: a packed row is a whole number of these, and their one-byte scales are stored as one element
LONGEST_SPAN = 256  # the most columns that one stored scale stands for, unless it is the whole row's
_IN_BOTH_HALVES = 0x10001


@dataclass(frozen=True)
class Format:
    name: str
    places: tuple[tuple[int, ...], ...]  # for each pair of a word: where a code's bits lie in its half, lowest first
    exponent_bits: int = 0  # none in an integer
    group: int | None = None  # if the format fixes it, and then it has one-byte scales of this type:
    scale_type: tw.DType | None = None

    @property
    def bits(self) -> int:
        return len(self.places[0])

    @property
    def chunk(self) -> int:
        """Its columns."""
        return ROW_WORDS * 32 // self.bits

    @property
    def middle(self) -> int:
        """The zero point of integers that were given none."""
        return 1 << self.bits - 1

    def scale_bytes(self) -> list[int]:
        """Where each of a slab's one-byte scales lies in their element: neighbours are in its two halves."""
        assert self.group
        count = SLAB // self.group
        return [number % 2 * (count // 2) + number // 2 for number in range(count)]

    def words(self, columns: int) -> int:
        """That a panel has for so many columns."""
        return columns // self.chunk * CHUNK_WORDS


def _in_order(bits: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(range(start, start + bits)) for start in range(0, 16, bits))


# As many floats as can be are spaced as in a bfloat16, so that one shift and one mask make a pair of those.
_E2M1 = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14)
_E4M3 = (4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)
FORMATS = {
    each.name: each
    for each in (
        Format("int4", _in_order(4)),
        Format("int8", _in_order(8)),
        Format("e4m3", _E4M3, 4),
        Format("mxfp4", _E2M1, 2, 32, tw.float8_e8m0fnu),
        Format("nvfp4", _E2M1, 2, 16, tw.float8_e4m3fn),
    )
}

# A row's scales are stored times the power of two that gives the largest of them this exponent, and the row's factor
# undoes that in float32. Codes are widened to tiny floats, which such a scale brings back into range in one step.
TOP_EXPONENT = {tw.float16: 14, tw.bfloat16: 126, tw.float32: 126, tw.float8_e8m0fnu: 126, tw.float8_e4m3fn: 8}


class Weights(NamedTuple):
    """Packed weights, as a kernel takes them."""

    words: tw.Tensor  # uint32, [panel, word]
    scales: tw.Tensor  # [span of columns, row]
    zeros: tw.Tensor | None  # likewise


def moved_bits(pairs: tw.Value, sources: Iterable[int], targets: Iterable[int]) -> tw.Value:
    """Only those bits of each half of a uint32, each at its target. It takes a shift and a mask for each distance."""
    masks: dict[int, int] = defaultdict(int)
    for source, target in zip(sources, targets, strict=True):
        masks[target - source] |= _IN_BOTH_HALVES << target
    return reduce(or_, [(pairs << up if up > 0 else pairs >> -up) & mask for up, mask in masks.items()])
