"""The sequences of a serving step: where each one's new tokens lie, how long it is, and which pages it has."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.attention.varlen import Span, clamped, last_at_most, packed_span
from tilewright.kernels.common.types import Index


class Requests(NamedTuple):
    """Tokens before the first offset and after the last are sequences -1 and `count`, which have no keys."""

    table: tw.Tensor
    lengths: tw.Tensor
    offsets: tw.Tensor | None  # with none, each sequence has one token
    tokens: tw.Value
    room: tw.Value  # for keys, in a row of the table

    def tiles(self, group: Index, m: int) -> Index:
        """How many places the list of tiles has. Each sequence starts a new one, so a few have no tile."""
        return self.tokens * group // m + self.offsets.shape[0] + 1 if self.offsets else self.tokens * tw.cdiv(group, m)

    def find(self, tile: Index, group: Index, m: int) -> tuple[Index, Index]:
        """The sequence at that place in the list, and the tile's index in it."""
        if not self.offsets:
            return divmod(tile, tw.cdiv(group, m))
        return last_at_most(tile, lambda own, start: start * group // m + own + 1, self.offsets, self.tokens)

    def sequence_of(self, token: tw.Value) -> tuple[Index, Index]:
        """With the token's index in it."""
        if not self.offsets:
            return token, 0
        return last_at_most(token, lambda _, start: start, self.offsets, self.tokens)

    def queries(self, sequence: Index, group: Index | None = None) -> Span:
        if not self.offsets:
            return Span(sequence, 1, sequence, group=group)
        return packed_span(self.offsets, self.tokens, sequence, group)

    def keys(self, sequence: Index) -> Span:
        length: Index = 0
        room = self.room
        if 0 <= sequence < self.lengths.shape[0]:
            given = self.lengths[sequence]
            fits = (given >= 0) & (given <= room)
            tw.check(fits, "Sequence", sequence, "has", given, "in `key_lengths`, and `block_table` has room for", room)
            length = clamped(given, room)
        return Span(sequence, length)

    def pages(self, sequence: Index) -> tw.Tensor:
        row: tw.Tensor = self.table[tw.minimum(tw.maximum(sequence, 0), self.table.shape[0] - 1)]
        return row

    def check_page(self, sequence: Index, entry: Index, count: tw.Value) -> None:
        page = self.pages(sequence)[entry]
        named = "is in `block_table` at", (sequence, entry), "and the cache has"
        tw.check((page >= 0) & (page < count), "Page", page, *named, count, "pages")

    def check_offsets(self) -> None:
        if self.offsets and tw.block_index() == 0:
            for at in range(tw.thread_index(), self.offsets.shape[0], 32 * tw.warp_count()):
                offset, before = self.offsets[at], self.offsets[tw.maximum(at - 1, 0)]
                rises = (offset >= tw.maximum(before, 0)) & (offset <= self.tokens)
                tw.check(
                    rises, "`query_offsets` has", offset, "at", at, "and must rise, from 0 to at most", self.tokens
                )
