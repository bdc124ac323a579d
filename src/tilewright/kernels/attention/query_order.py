"""The order in which a tile of keys meets the tiles of queries, in the backward pass.

A group's queries and their sums are together too large for L2, so the tasks of one key head must want the same ones
at the same time. Each tile of queries therefore comes for all the heads before the next one does. Under a causal mask
a task's first tile of keys goes down from the last query, and its second up from its own diagonal: whenever a task
turns, it joins those that turned before.
"""

from dataclasses import dataclass

import tilewright as tw
from tilewright.kernels.attention.block_lists import Visits
from tilewright.kernels.common.types import Index

Visit = tuple[Index, Index]  # a tile's position, and a head's number in its group


@dataclass(frozen=True)
class QueryOrder:
    """`visits` counts each tile once for each head, and has the tiles' line."""

    visits: Visits
    first_head: Index
    heads: Index

    @classmethod
    def of(
        cls, tiles: Visits, first_head: Index, heads: Index, share: tuple[Index, Index] | None, round_: Index
    ) -> "QueryOrder":
        """`share` is the number of splits, and this task's."""
        visits = Visits(tiles.first * heads, tiles.steps * heads, tiles.line)
        if share:  # each head gives the odd tiles to another split
            visits = visits.every(share[0], share[1] + first_head)
        if isinstance(heads, tw.Value):
            descends = round_ % 2 == 0
            first = tw.where(descends, visits.position(visits.steps - 1), visits.first)
            visits = Visits(first, visits.steps, visits.line, tw.where(descends, -visits.stride, visits.stride))
        return cls(visits, first_head, heads)

    def visit(self, step: Index) -> Visit:
        return divmod(tw.maximum(self.visits.position(step), 0), tw.maximum(self.heads, 1))

    @property
    def stride(self) -> Visit:
        return divmod(self.visits.stride, tw.maximum(self.heads, 1))

    def after(self, visit: Visit, stride: Visit) -> Visit:
        """The next step's, with no division."""
        wraps = (member := visit[1] + stride[1]) >= self.heads
        return visit[0] + stride[0] + wraps, member - wraps * self.heads

    def at(self, visit: Visit) -> tuple[Index, Index, tw.Value | bool]:
        """The head, the tile's index, and whether it must be masked."""
        return self.first_head + visit[1], *self.visits.tile_at(visit[0])
