"""What unrelated kernels have in common."""

from collections.abc import Sequence
from math import e, log2
from typing import NamedTuple

import tilewright as tw

Index = tw.Value | int
Shape = tuple[int, ...]

LOG2_E = log2(e)
LOWEST = {tw.float32: -3.4028234663852886e38, tw.float64: -1.7976931348623157e308}  # that is finite


class Dropout(NamedTuple):
    seed: tw.Tensor
    threshold: tw.Value  # an element is kept if its random bits are at least this
    gain: tw.Value


def place_of(number: Index, counts: Sequence[Index]) -> list[Index]:
    """Its index along each axis. Knowing that nothing is negative, the compiler divides more cheaply."""
    place: list[Index] = []
    for count in counts[:0:-1]:
        number, index = divmod(tw.maximum(number, 0), tw.maximum(count, 0))
        place.insert(0, index)
    return [number, *place]


def corner_of(shape: Shape, place: Sequence[Index]) -> tuple[tw.Value, ...]:
    """A tile's first row and column. They are unsigned, so that TMA may store any part of it."""
    return tuple(tw.maximum(index, 0).astype(tw.uint32) * side for index, side in zip(place, shape, strict=True))
