"""What happens to attention's scores: windows, masks, a user's function and dropout. Both passes use it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from math import inf
from typing import Any, Literal, NamedTuple

import tilewright as tw
from tilewright.errors import InvalidTypeError
from tilewright.kernels.attention.block_lists import Blocks, MaskFunction, Visits, seen_by
from tilewright.kernels.attention.learnt_inputs import Learnt, Read
from tilewright.kernels.attention.varlen import Span
from tilewright.kernels.common.types import LOG2_E, Dropout, Index, Shape

ScoreFunction = Callable[..., tw.Value]
LEAST_PLAIN_SCALE = 1e-20  # the plain path divides by it, and takes the largest product for the largest score


class Applied(NamedTuple):
    """A user's function, as it was traced."""

    result: tw.Value
    argument: tw.Value
    reads: list[Read]  # of its inputs that get a gradient


class Rules(NamedTuple):
    """A query at position p sees the keys from `p - left` to `p + right`; None is no limit."""

    scale: tw.Value
    left: tw.Value | None = None
    right: tw.Value | None = None
    from_end: tw.Value | bool = False  # whether the last query has the last key's position, or the first the first's
    mask: tw.Tensor | None = None  # [batch, heads, queries, keys], or without the queries if they all share a row
    dropout: Dropout | None = None
    inputs: tuple[Any, ...] = ()  # of the score function and the mask function
    blocks: Blocks | None = None
    sinks: tw.Tensor | None = None  # [batch, heads, queries, 1]


@dataclass(frozen=True)
class Scoring:
    """The rules for one head of one sequence. `top` and `start` are a tile's first query and first key."""

    rules: Rules
    function: ScoreFunction | None
    queries: Span
    keys: Span
    head: Index
    is_real: tw.Value | bool
    mask_function: MaskFunction | None = None

    @property
    def rescales(self) -> bool:
        """Whether `changed` applies the scale. If not, it is left to the exponent, where it costs nothing."""
        return rescales(self.rules, self.function)

    @property
    def exponent(self) -> tw.Value | float:
        """Weights are `exp2(exponent * scores)`."""
        return LOG2_E if self.rescales else self.rules.scale * LOG2_E

    @property
    def shift(self) -> Index:
        """The first query's position among the keys."""
        return tw.where(self.rules.from_end, self.keys.length - self.queries.length, 0)

    def key_tiles(self, top: Index, shape: Shape) -> Visits:
        """Those that some of these queries see."""
        seen, (first, count) = self.keys.length * self.is_real, self.queries.tokens_in(top, shape[0])
        band = _reach(first + self.shift, (count, shape[1]), self.rules.left, self.rules.right, seen)
        return self._listed(*band, top, shape[1])

    def query_tiles(self, start: Index, shape: Shape) -> Visits:
        """Likewise, the queries that see some of these keys."""
        seeing = self.queries.length * (self.is_real & (start < self.keys.length))
        band = _reach(start - self.shift, (shape[1], shape[0]), self.rules.right, self.rules.left, seeing)
        return self._listed(*band, start, shape[0])

    def _listed(self, first: Index, count: Index, own: Index, side: int) -> Visits:
        blocks = self.rules.blocks
        return Visits.within(first, count, blocks.line(self.queries.sequence, self.head, own, side) if blocks else None)

    def _indices(self, like: tw.Value, top: Index, start: Index) -> tuple[Index, ...]:
        """What a user's function is told."""
        (row, column), sequence = tw.indices(like), tw.where(self.is_real, self.queries.sequence, 0)
        return sequence, self.head, top + row, start + column

    def changed(
        self,
        products: tw.Value,
        top: Index,
        start: Index,
        is_masked: tw.Value | bool,
        sums: tuple[tw.Tensor | None, ...] = (),
    ) -> tuple[tw.Value, Applied | None]:
        """The scores, after a user's function and an additive mask. `sums` are for the gradients of its inputs."""
        rules, applied = self.rules, None
        scores = products * rules.scale if self.rescales else +products
        if self.function:
            reads: list[Read] = []
            inputs = [Learnt(x, own, reads) if own else x for x, own in zip_longest(rules.inputs, sums)]
            result = self.function(scores, *self._indices(scores, top, start), *inputs)
            if not isinstance(result, tw.Value) or not result.dtype.is_float or result.shape != scores.shape:
                raise InvalidTypeError(f"A score function must return floats of the scores' shape, not {result!r}.")
            scores, applied = result.astype(tw.float32), Applied(result, scores, reads)
        if rules.mask and rules.mask.dtype.is_float and is_masked:
            scores += tw.load(self.mask_tile(rules.mask, scores.shape, top, start), like=scores)
        return scores, applied

    def sink(self, like: tw.Value, tile: Index) -> tw.Value:
        """A column of scores for that tile of queries."""
        assert self.rules.sinks
        return sink_scores(self.queries.of(self.rules.sinks, self.head), like, tile, self.exponent)

    def mask_tile(self, mask: tw.Tensor, shape: tuple[int, ...], top: Index, start: Index) -> tw.GlobalTile:
        if mask.ndim == 3:
            return mask.tile((1, shape[1]), (self.queries.sequence, self.head, start // shape[1]))
        return mask.tile(shape, (self.queries.sequence, self.head, top // shape[0], start // shape[1]))

    def hidden(
        self, scores: tw.Value, top: Index, start: Index, is_masked: tw.Value | bool, fill: float = -inf
    ) -> tw.Value:
        """With `fill` wherever the window, a boolean mask or a mask function hides the key."""
        mask, function = self.rules.mask, self.mask_function
        if mask and not mask.dtype.is_float and is_masked:
            scores = tw.where(tw.load(self.mask_tile(mask, scores.shape, top, start), like=scores), scores, fill)
        if function and is_masked:
            seen = seen_by(function, scores, *self._indices(scores, top, start), *self.rules.inputs)
            scores = tw.where(seen, scores, fill)
        left, right, columns = self.rules.left, self.rules.right, scores.shape[1]
        first, rows = self.queries.tokens_in(top, scores.shape[0])
        position, room = first + self.shift - start, self.keys.length * self.is_real - start
        is_cut = room < columns
        if right is not None:
            is_cut |= position + right < columns - 1
        if left is not None:
            is_cut |= position + rows - 1 - left > 0
        if is_cut:  # most tiles lie wholly inside
            row, column = tw.indices(scores)
            if self.queries.group is not None:
                row = self.queries.token_of(top + row) - first  # type: ignore[assignment]
            seen = column < (room if right is None else tw.minimum(room, position + right + 1 + row))
            if left is not None:
                seen &= column >= position - left + row
            scores = tw.where(seen, scores, fill)
        return scores

    def kept(self, like: tw.Value, top: Index, start: Index) -> tw.Value:
        """Which weights dropout keeps."""
        assert self.rules.dropout
        (seed, threshold, _), (row, column) = self.rules.dropout, tw.indices(like)
        return tw.random_bits(seed[0], self.queries.sequence, self.head, top + row, start + column) >= threshold


def sink_scores(sinks: tw.Tensor, like: tw.Value, tile: Index, exponent: tw.Value | float) -> tw.Value:
    return tw.load(sinks.tile((like.shape[0], 1), (tile, 0)), like=like).astype(tw.float32) * (LOG2_E / exponent)


def precision_for(dtype: tw.DType) -> Literal["ieee", "split"]:
    return "split" if dtype is tw.float32 else "ieee"


def rescales(rules: Rules, function: ScoreFunction | None) -> bool:
    return bool(function or (rules.mask and rules.mask.dtype.is_float))


def _reach(
    own: Index, shape: tuple[Index, int], before: tw.Value | None, after: tw.Value | None, length: Index
) -> tuple[Index, Index]:
    """The tiles along the columns that the band through these rows touches."""
    rows, side = shape
    stop = length if after is None else tw.minimum(own + rows + after, length)
    first = 0 if before is None else tw.maximum(own - before, 0) // side
    return first, tw.maximum(tw.cdiv(stop, side) - first, 0)
