"""Where a tile's sums go: to the result, or if it was cut, to parts that a second kernel merges in a fixed order."""

from math import inf
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.attention.online_softmax import OnlineSoftmax
from tilewright.kernels.attention.varlen import Span
from tilewright.kernels.common.types import Index, Shape

TERMS = 3  # of a part's row: its reference, its sum of weights, and the exponent
MERGING_WARPS = 16  # in an SM
_MERGED_ROWS, _MERGED_COLUMNS = 16, 128  # that a warp loads at once, over all parts


class Results(NamedTuple):
    """Both are `[tokens, heads, group, columns]`."""

    out: tw.Tensor
    log_sum_exp: tw.Tensor | None

    def store(
        self,
        queries: Span,
        head: Index,
        place: tuple[Index, Index],
        values: tw.Value,
        softmax: OnlineSoftmax,
        exponent: tw.Value | float,
    ) -> None:
        tw.store(queries.of(self.out, head).tile(values.shape, place), values.astype(self.out.dtype))
        if self.log_sum_exp and place[1] == 0:
            column = queries.of(self.log_sum_exp, head).tile((values.shape[0], 1), (place[0], 0))
            tw.store(column, softmax.statistics(exponent)[0])


class Cut(NamedTuple):
    """The tile that a share goes on with."""

    head: Index
    start: Index  # of its sequence's tokens
    tokens: Index
    top: Index  # its first row in that sequence
    first: Index  # the share that starts it
    later: Index  # how many shares have the rest of it

    @classmethod
    def of(cls, head: Index, queries: Span, top: Index, first: Index, later: Index) -> "Cut":
        assert queries.start is not None
        return cls(head, queries.start, queries.length, top, first, later)

    @classmethod
    def none(cls) -> "Cut":
        return cls(0, 0, 0, 0, 0, 0)


class Parts(NamedTuple):
    """Along the first axis: the part with which a share starts a tile, and that with which it goes on with one."""

    sums: tw.Tensor  # [2, shares, rows, width]
    terms: tw.Tensor  # [2, shares, rows, TERMS]
    cuts: tw.Tensor  # a `Cut` for each share

    def store(
        self,
        share: Index,
        goes_on: tw.Value,
        rows: Index,
        sums: tw.Value,
        softmax: OnlineSoftmax,
        exponent: tw.Value | float,
    ) -> None:
        side, column = goes_on.astype(tw.int32), (sums.shape[0], 1)
        tw.store(self.sums[side, share, :rows].tile(sums.shape, (0, 0)), sums)
        for number, term in enumerate((*softmax, exponent)):
            tw.store(self.terms[side, share, :rows].tile(column, (0, number)), tw.full(column, term, like=sums))

    def load(
        self, side: int, share: Index, rows: Index, shape: Shape, place: tuple[Index, Index]
    ) -> tuple[tw.Value, OnlineSoftmax]:
        sums, terms = tw.load(self.sums[side, share, :rows].tile(shape, place)), self.terms[side, share, :rows]
        columns = [terms.tile((shape[0], 1), (place[0], number)) for number in range(2)]
        return sums, OnlineSoftmax(tw.load(columns[0], like=sums, fill=-inf), tw.load(columns[1], like=sums))

    def merged(
        self, cut: Cut, rows: Index, shape: Shape, place: tuple[Index, Index]
    ) -> tuple[tw.Value, OnlineSoftmax, tw.Value]:
        """A piece of a tile that has that many rows; with the exponent."""
        merged, softmax = self.load(0, cut.first, rows, shape, place)
        exponent, last, at_once = self.terms[0, cut.first, 0, 2], cut.first + cut.later, _MERGED_ROWS // shape[0]
        for first in range(cut.first + 1, last + 1, at_once):
            numbers = [first + n for n in range(at_once)]
            loaded = [self.load(1, tw.minimum(n, last), rows * (n <= last), shape, place) for n in numbers]
            largest = softmax.reference
            for _, (reference, _) in loaded:
                largest = tw.maximum(largest, reference)
            factor = tw.exp2((softmax.reference - largest) * exponent, fast=True)
            merged, total = merged * factor, softmax.total * factor
            for sums, own in loaded:
                weight = tw.exp2((own.reference - largest) * exponent, fast=True)
                merged, total = merged + sums * weight, total + own.total * weight
            softmax = OnlineSoftmax(largest, total)
        return merged, softmax, exponent

    def note(self, share: Index, cut: Cut) -> None:
        if tw.thread_index() == 0:
            for number, field in enumerate(cut):
                self.cuts[share, number] = field


@tw.kernel(warps=4, blocks_per_sm=MERGING_WARPS // 4)
def merge_parts(parts: Parts, results: Results, per_share: tw.Value, *, rows: int) -> None:
    """The shares that go on with a tile divide its merging, each with `per_share` warps, so all load as much.

    A warp takes that many `rows` of some columns at a time. With fewer, it has more parts on their way at once.
    """
    shape, group = (rows, _MERGED_COLUMNS), results.out.shape[2]
    across = tw.cdiv(results.out.shape[3], shape[1])
    with tw.warp_scope():
        for warp, share in tw.tasks((per_share, parts.cuts.shape[0]), band=1, among="groups"):
            cut = Cut(*[parts.cuts[share, number] for number in range(len(Cut._fields))])
            count = tw.minimum(cut.tokens * group - cut.top, parts.sums.shape[2])
            piece = warp * cut.later + share - cut.first - 1
            while cut.later > 0 and piece < tw.cdiv(count, rows) * across:
                band, column = divmod(piece, across)
                sums, softmax, exponent = parts.merged(cut, count, shape, (band, column))
                queries, place = Span(0, cut.tokens, cut.start, group=group), (cut.top // rows + band, column)
                results.store(queries, cut.head, place, sums * softmax.gain(), softmax, exponent)
                piece += per_share * cut.later
