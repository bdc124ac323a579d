"""A stable counting sort of the tokens' choices by expert. Each choice becomes one row of the experts' products.

Atomics would give the rows another order in each run, and the weights' gradients other bits.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.grouped_gemm.row_tiles import Rows, RowTiles

WARPS, _LANES = 8, 32
_COUNTS_AT_ONCE = 16  # blocks' counts, whose loads are in flight together


def check_expert(expert: tw.Value, count: tw.Value) -> None:
    tw.check((expert >= -1) & (expert < count), "`experts` has the number", expert, "and there are", count, "experts")


class Routing(NamedTuple):
    tokens: tw.Tensor  # for each row
    rows: tw.Tensor  # for each choice, or -1
    choices: tw.Tensor | None = None  # for each row


class Choices(NamedTuple):
    """Each warp has `share` of them, in order."""

    experts: tw.Tensor  # [tokens * top]
    expert_count: tw.Value
    share: tw.Value

    def own(self) -> range:
        first = (tw.block_index() * WARPS + tw.warp_index()) * self.share
        return range(first, tw.minimum(first + self.share, self.experts.shape[0]), _LANES)

    def expert(self, choice: tw.Value) -> tw.Value:
        """Or -1."""
        expert: Any = -1
        if choice < self.experts.shape[0]:
            check_expert(given := self.experts[choice], self.expert_count)
            expert = tw.where((given >= 0) & (given < self.expert_count), given, -1).astype(tw.int32)
        return expert  # type: ignore[no-any-return]

    def counted(self, capacity: int) -> tw.SharedTile:
        """How many each warp has of each expert."""
        counts = tw.shared((WARPS, capacity), tw.int32)
        tw.store(counts, 0)
        tw.sync()
        for first in self.own():
            if (expert := self.expert(first + tw.lane_index())) >= 0:
                tw.atomic_add(counts, (tw.warp_index(), expert), 1)
        tw.sync()
        return counts


def _lanes_alike(expert: tw.Value, capacity: int) -> tw.Value:
    """A bit for each lane with the same expert."""
    lanes = tw.ballot(expert >= 0)
    for bit in range((capacity - 1).bit_length()):
        is_set = (expert >> bit) & 1 == 1
        with_bit = tw.ballot(is_set)
        lanes &= tw.where(is_set, with_bit, ~with_bit)
    return lanes


@tw.kernel(warps=WARPS)
def count_choices(choices: Choices, of_blocks: tw.Tensor, *, capacity: int) -> None:
    counts = choices.counted(capacity)
    tw.store(of_blocks.tile(capacity, (tw.block_index(), 0)), sum(tw.load(counts[warp]) for warp in range(WARPS)))


@tw.kernel(warps=WARPS)
def sort_choices(
    choices: Choices, top: tw.Value, of_blocks: tw.Tensor | None, routing: Routing,
    tiles: RowTiles, *, capacity: int, height: int,
) -> None:  # fmt: skip
    """One block needs no `of_blocks`. `capacity` is a power of two, and no less than the number of experts."""
    next_rows, block = choices.counted(capacity), tw.block_index()
    of_warps = [tw.load(next_rows[warp]) for warp in range(WARPS)]
    before, sizes = tw.zeros(capacity, tw.int32), tw.zeros(capacity, tw.int32)
    if of_blocks:
        every = of_blocks.flatten(capacity)
        for first in range(0, of_blocks.shape[0], _COUNTS_AT_ONCE):
            for number in range(_COUNTS_AT_ONCE):
                counts = tw.load(every.tile(capacity, first + number), like=sizes)
                before, sizes = before + tw.where(first + number < block, counts, 0), sizes + counts
    else:
        sizes = sum(of_warps, sizes)
    stops = tw.cumsum(sizes, 0)
    before += stops - sizes
    tw.sync()
    for warp, counts in enumerate(of_warps):
        tw.store(next_rows[warp], before)
        before += counts
    tw.sync()
    for first in choices.own():
        _place(choices, first + tw.lane_index(), next_rows, top, routing)
    if block == 0:
        expert = tw.indices(sizes)[0]
        tiles.bounds[expert + 1] = stops
        count = tiles.write(Rows(expert, stops - sizes, stops), 0, height)
        if tw.thread_index() == 0:
            tiles.bounds[0], tiles.listed[0] = 0, count


def _place(choices: Choices, choice: tw.Value, next_rows: tw.SharedTile, top: tw.Value, routing: Routing) -> None:
    """Gives each lane's choice the next row of its expert, in the order of the lanes."""
    expert, warp, lane = choices.expert(choice), tw.warp_index(), tw.lane_index().astype(tw.uint32)
    alike, row = _lanes_alike(expert, next_rows.shape[1]), -1
    if expert >= 0:
        row = next_rows[warp, expert] + (alike.bit_count() - (alike >> lane).bit_count()).astype(tw.int32)
    with tw.warp_scope():
        tw.sync()
        if expert >= 0 and alike >> lane == 1:
            next_rows[warp, expert] = row + 1
        tw.sync()
    if choice < choices.experts.shape[0]:
        routing.rows[choice] = row
    if expert >= 0:
        routing.tokens[row] = choice // top
        if routing.choices:
            routing.choices[row] = choice
