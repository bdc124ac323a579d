"""One tile of queries in the forward pass: where its operands lie, and what happens to its scores at each step."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.attention.block_lists import Visits
from tilewright.kernels.attention.online_softmax import OnlineSoftmax
from tilewright.kernels.attention.scores import Scoring
from tilewright.kernels.common.types import Index


class Tiling(NamedTuple):
    m: int  # queries
    n: int  # keys
    depth: int  # of queries and keys
    width: int  # of values
    stages: int = 2
    overlaps: bool = False  # each softmax with the product before it, which pays where MMAs are asynchronous
    holds_queries: bool = False  # in registers
    ping_pong: bool = False  # the warpgroups take turns at the tensor cores
    warps: tuple[int, int] | None = None  # down and across the scores and the sums; by default all down
    sums_by_mma: bool = False  # each row's fp8 weights
    has_one_scorer: bool = False  # or only the first of those across computes scores


@dataclass(frozen=True)
class QueryTile:
    """`k` and `v` are those of its own head."""

    q: tw.Tensor
    k: tw.Tensor
    v: tw.Tensor
    scoring: Scoring
    tiling: Tiling
    index: Index
    visits: Visits

    @property
    def steps(self) -> Index:
        return self.visits.steps

    def key_tile(self, step: Index) -> Index:
        return self.visits.tile_at(self.visits.position(step))[0]

    @property
    def stages(self) -> int:
        return self.tiling.stages

    @property
    def exponent(self) -> tw.Value | float:
        return self.scoring.exponent

    def stream_queries(self) -> tw.Stream:
        span, head, shape = self.scoring.queries, self.scoring.head, (self.tiling.m, self.tiling.depth)
        return tw.stream(lambda _: span.of(self.q, head).tile(shape, (self.index, 0)), 1, stages=1)

    def take_queries(self, queries: tw.Stream) -> tw.SharedTile | tw.Value:
        query: tw.SharedTile | tw.Value = queries.take()
        if isinstance(query, tw.SharedTile) and self.tiling.holds_queries:
            scores = tw.accumulator(self.tiling[:2], warps=self.tiling.warps)
            query = tw.load(query, like=tw.operand_layout(scores, self.tiling.depth, query.dtype))
            queries.release()
        return query

    def release_queries(self, queries: tw.Stream) -> None:
        if not self.tiling.holds_queries:
            queries.release()

    def keys_at(self, step: tw.Value) -> tw.GlobalTile:
        return self.k.tile((self.tiling.n, self.tiling.depth), (self.key_tile(step), 0))

    def values_at(self, step: tw.Value) -> tw.GlobalTile:
        return self.v.tile((self.tiling.n, self.tiling.width), (self.key_tile(step), 0))

    def stage_at(self, step: tw.Value) -> tuple[tw.GlobalTile, ...]:
        return self.keys_at(step), self.values_at(step)

    def operands(self, stage: tuple[tw.SharedTile, ...], step: Index) -> tuple[tw.SharedTile, tw.SharedTile]:
        """The keys and the values."""
        return stage[0], self.cleaned(stage[1], step)

    def cleaned(self, values: tw.SharedTile, step: Index) -> tw.SharedTile:
        """With nothing in the rows that no query sees, which a weight of zero would not hide."""
        return values

    def _corner(self, step: Index) -> tuple[Index, Index]:
        return self.index * self.tiling.m, self.key_tile(step) * self.tiling.n

    def scores(self, products: tw.Value, step: Index) -> tw.Value:
        """After a user's function and the masks."""
        tile, is_masked = self.visits.tile_at(self.visits.position(step))
        where = self.index * self.tiling.m, tile * self.tiling.n, is_masked
        return self.scoring.hidden(self.scoring.changed(products, *where)[0], *where)

    def with_sink(
        self, softmax: OnlineSoftmax, like: tw.Value, counts: tw.Value | bool
    ) -> tuple[OnlineSoftmax, tw.Value]:
        """One more score, whose value is zero, if it `counts` in this part of the keys; and the factor for the sums."""
        softmax, _, factor = softmax.step(tw.where(counts, self.scoring.sink(like, self.index), -inf), self.exponent)
        return softmax, factor

    def after_dropout(self, weights: tw.Value, step: Index) -> tw.Value:
        if not self.scoring.rules.dropout:
            return weights
        return tw.where(self.scoring.kept(weights, *self._corner(step)), weights, 0)
