"""Where a tile's sums go: to the result, or if it was cut, to parts that a second kernel merges in a fixed order."""

from math import inf
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.attention.online_softmax import OnlineSoftmax
from tilewright.kernels.attention.varlen import Span
from tilewright.kernels.common.types import Index, Shape

TERMS = 3  # of a part's row: its reference, its sum of weights, and the exponent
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
    """The tile that a share starts and does not finish."""

    head: Index
    start: Index  # of its sequence's tokens
    tokens: Index
    top: Index  # its first row in that sequence
    later: Index  # how many shares have the rest of it

    @classmethod
    def of(cls, head: Index, queries: Span, top: Index, later: Index) -> "Cut":
        assert queries.start is not None
        return cls(head, queries.start, queries.length, top, later)

    @classmethod
    def none(cls) -> "Cut":
        return cls(0, 0, 0, 0, 0)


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

    def note(self, share: Index, cut: Cut) -> None:
        if tw.thread_index() == 0:
            for number, field in enumerate(cut):
                self.cuts[share, number] = field


@tw.kernel(warps=4, blocks_per_sm=4)
def merge_parts(parts: Parts, results: Results, *, rows: int) -> None:
    """A warp takes that many rows of some columns. With fewer rows, it has more parts on their way at once."""
    shape, at_once = (rows, _MERGED_COLUMNS), _MERGED_ROWS // rows
    with tw.warp_scope():
        counts = tw.cdiv(parts.sums.shape[2], rows), parts.sums.shape[1], tw.cdiv(results.out.shape[3], shape[1])
        for band, share, column in tw.tasks(counts, band=1, among="groups"):
            cut = Cut(*[parts.cuts[share, number] for number in range(len(Cut._fields))])
            queries = Span(0, cut.tokens, cut.start, group=results.out.shape[2])
            count = cut.tokens * results.out.shape[2] - cut.top
            if band * rows >= count:
                continue
            merged, softmax = parts.load(0, share, count, shape, (band, column))
            exponent, last = parts.terms[0, share, 0, 2], share + cut.later
            for first in range(share + 1, last + 1, at_once):
                numbers = [first + n for n in range(at_once)]
                loaded = [
                    parts.load(1, tw.minimum(n, last), count * (n <= last), shape, (band, column)) for n in numbers
                ]
                largest = softmax.reference
                for _, (reference, _) in loaded:
                    largest = tw.maximum(largest, reference)
                factor = tw.exp2((softmax.reference - largest) * exponent, fast=True)
                merged, total = merged * factor, softmax.total * factor
                for sums, own in loaded:
                    weight = tw.exp2((own.reference - largest) * exponent, fast=True)
                    merged, total = merged + sums * weight, total + own.total * weight
                softmax = OnlineSoftmax(largest, total)
            place = cut.top // rows + band, column
            results.store(queries, cut.head, place, merged * softmax.gain(), softmax, exponent)
