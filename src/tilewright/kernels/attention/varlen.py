"""Where each sequence of a batch lies: in its own row, in a part of a cache, or packed end to end (varlen)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index


@dataclass(frozen=True)
class Span:
    """The queries of one sequence, or its keys, in tensors of `[batch, heads, tokens, ...]`."""

    sequence: Index
    length: Index
    start: Index | None = None  # in a packed batch
    room: Index | None = None  # in a cache that is not full: the tokens that there is room for
    group: Index | None = None  # if each token has a row for each of that many heads, in `[tokens, head, group, ...]`

    def of(self, tensor: tw.Tensor, head: Index, *, with_room: bool = False) -> tw.Tensor:
        if self.group is not None and self.start is not None:
            grouped: tw.Tensor = tensor[self.start : self.start + self.length, head].flatten(self.group)
            return grouped
        rows: tw.Tensor = tensor[self.sequence if self.start is None else 0, head]
        if self.start is None and (self.room is None or with_room):
            return rows
        first = 0 if self.start is None else self.start
        part: tw.Tensor = rows[first : first + self.length]
        return part

    def tiles(self, side: int) -> Index:
        return tw.cdiv(self.length if self.room is None else self.room, side)

    def token_of(self, row: Index) -> Index:
        return row if self.group is None else tw.maximum(row, 0) // self.group

    def tokens_in(self, top: Index, rows: int) -> tuple[Index, Index]:
        """The first token of these rows, and how many they have."""
        first = self.token_of(top)
        return first, rows if self.group is None else self.token_of(top + rows - 1) - first + 1

    def padded(self, head: Index, side: int, tile: Index) -> tuple[Index, Index, Index]:
        """A tile's place in scratch memory, where every sequence starts a new tile."""
        return (
            (self.sequence, head, tile)
            if self.start is None
            else (0, head, self.start // side + self.sequence + 1 + tile)
        )


class Batch(NamedTuple):
    """In a packed batch, the tokens before the first offset and after the last are sequences -1 and `count`."""

    query_offsets: tw.Tensor | None = None
    key_offsets: tw.Tensor | None = None
    key_lengths: tw.Tensor | None = None

    def queries(self, q: tw.Tensor, sequence: Index) -> Span:
        return (
            packed_span(self.query_offsets, q.shape[2], sequence) if self.query_offsets else Span(sequence, q.shape[2])
        )

    def keys(self, k: tw.Tensor, sequence: Index) -> Span:
        if self.key_lengths:
            return Span(sequence, clamped(self.key_lengths[sequence], k.shape[2]), room=k.shape[2])
        return packed_span(self.key_offsets, k.shape[2], sequence) if self.key_offsets else Span(sequence, k.shape[2])

    def is_real(self, sequence: Index) -> tw.Value | bool:
        return (sequence >= 0) & (sequence < self.query_offsets.shape[0] - 1) if self.query_offsets else True


def clamped(number: tw.Value, most: tw.Value) -> tw.Value:
    return tw.minimum(tw.maximum(number, 0), most).astype(tw.int32)


def start_of(offsets: tw.Tensor, tokens: tw.Value, sequence: Index) -> tw.Value:
    inside = clamped(offsets[tw.minimum(tw.maximum(sequence, 0), offsets.shape[0] - 1)], tokens)
    return tw.where(sequence < 0, 0, tw.where(sequence < offsets.shape[0], inside, tokens))


def last_at_most(
    number: Index, first_of: Callable[[Index, tw.Value], tw.Value], offsets: tw.Tensor, tokens: tw.Value
) -> tuple[Index, Index]:
    """The last sequence whose first number is at most this one, and their difference.

    `first_of` takes a sequence and its first token. Sequence -1 starts at 0.
    """
    low, high, first = 0 * number - 1, offsets.shape[0], 0 * number
    while high - low > 1:
        middle = (low + high) >> 1
        is_before = (own := first_of(middle, clamped(offsets[middle], tokens))) <= number
        low, high, first = (
            tw.where(is_before, middle, low),
            tw.where(is_before, high, middle),
            tw.where(is_before, own, first),
        )
    return low, number - first


def packed_span(offsets: tw.Tensor, tokens: tw.Value, sequence: Index, group: Index | None = None) -> Span:
    start, stop = (start_of(offsets, tokens, number) for number in (sequence, sequence + 1))
    return Span(sequence, tw.maximum(stop - start, 0), start, group=group)
