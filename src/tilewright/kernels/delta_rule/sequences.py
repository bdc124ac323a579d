"""Where each sequence lies: in its own row of the batch, or packed end to end in one row (varlen).

Every sequence starts a new chunk. Scratch memory is `[batch, heads, slots, ...]`, with a slot for each chunk.
"""

from dataclasses import dataclass

import tilewright as tw
from tilewright.kernels.common.types import Index


@dataclass(frozen=True)
class Sequence:
    row: Index
    length: Index
    start: tw.Value | None = None  # in a packed batch
    first_slot: Index = 0

    def of(self, tensor: tw.Tensor, head: Index | slice) -> tw.Tensor:
        """Its tokens, from `[batch, heads, tokens, ...]`."""
        start = self.start
        part: tw.Tensor = tensor[self.row, head] if start is None else tensor[0, head, start : start + self.length]
        return part


@dataclass(frozen=True)
class Place:
    """One chunk of one head. A `column` counts tiles."""

    sequence: Sequence
    head: Index
    chunk: Index

    @property
    def slot(self) -> tuple[Index, Index, Index]:
        return self.sequence.row, self.head, self.sequence.first_slot + self.chunk

    def exists(self, n: int) -> tw.Value | bool:
        return (self.chunk >= 0) & (self.chunk < tw.cdiv(self.sequence.length, n))

    def of_keys(self, group: tw.Value) -> "Place":
        return Place(self.sequence, self.head // group, self.chunk)

    def tokens(self, tensor: tw.Tensor, shape: tuple[int, ...], column: Index) -> tw.GlobalTile:
        return self.sequence.of(tensor, self.head).tile(shape, (self.chunk, column))

    def scratch(self, tensor: tw.Tensor, shape: tuple[int, ...], column: Index) -> tw.GlobalTile:
        return tensor.tile(shape, (*self.slot, 0, column))

    def store(self, tensor: tw.Tensor, column: Index, tile: tw.Value) -> None:
        (n, width), start, tile = tile.shape, self.sequence.start, tile.astype(tensor.dtype)
        if start is not None and (self.chunk + 1) * n <= self.sequence.length:  # TMA cannot store to a slice
            corner = [(start * 0 + first).astype(tw.uint32) for first in (start + self.chunk * n, column * width)]
            tw.store(tensor.tile(tile.shape, at=(0, self.head, *corner)), tile, once=True)
        else:
            tw.store(self.tokens(tensor, tile.shape, column), tile, once=True)

    def store_vector(self, tensor: tw.Tensor, vector: tw.Value) -> None:
        tw.store(self.sequence.of(tensor, self.head).tile(vector.shape, self.chunk), vector.astype(tensor.dtype))


def sequence_at(offsets: tw.Tensor | None, number: Index, tokens: tw.Value, chunk: int) -> Sequence:
    if not offsets:
        return Sequence(number, tokens)
    start, stop = (_offset(offsets, each, tokens) for each in (number, number + 1))
    return Sequence(0, tw.maximum(stop - start, 0), start, start // chunk + number)


def owner_of(offsets: tw.Tensor | None, row: Index, slot: Index, tokens: tw.Value, chunk: int) -> Sequence:
    """The last sequence that starts by that slot. The slot may lie outside it, and is then unused."""
    if not offsets:
        return Sequence(row, tokens)
    low, high = 0 * slot, offsets.shape[0] - 1
    while high - low > 1:
        middle = (low + high) >> 1
        has_started = _offset(offsets, middle, tokens) // chunk + middle <= slot
        low, high = tw.where(has_started, middle, low), tw.where(has_started, high, middle)
    return sequence_at(offsets, low, tokens, chunk)


def chunk_in_slot(
    offsets: tw.Tensor | None, row: Index, head: Index, slot: Index, tokens: tw.Value, chunk: int
) -> Place:
    sequence = owner_of(offsets, row, slot, tokens, chunk)
    return Place(sequence, head, slot - sequence.first_slot)


def _offset(offsets: tw.Tensor, number: Index, tokens: tw.Value) -> tw.Value:
    return tw.minimum(tw.maximum(offsets[number], 0), tokens).astype(tw.int32)


@tw.kernel
def zero_unowned(offsets: tw.Tensor, result: tw.Tensor, *, rows: int = 16, columns: int = 128) -> None:
    """The tokens before the first offset and from the last on, in `[1, heads, tokens, size]`."""
    first, last = (_offset(offsets, each, result.shape[2]) for each in (0, offsets.shape[0] - 1))
    for part in (result[0, :, :first], result[0, :, last:]):
        for place in tw.tasks(part.grid(rows, columns), band=1):
            tw.store(part.tile((rows, columns), place), 0)
