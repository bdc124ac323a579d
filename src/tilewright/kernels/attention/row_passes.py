"""The short passes over attention's rows: before and after the backward pass, and after keys that were split."""

from math import inf

import tilewright as tw
from tilewright.kernels.attention.online_softmax import OnlineSoftmax
from tilewright.kernels.attention.scores import sink_scores
from tilewright.kernels.attention.tile_scheduler import TileScheduler
from tilewright.kernels.attention.varlen import Batch, Span
from tilewright.kernels.common.types import LOG2_E, Index
from tilewright.layouts import ThreadLayout


def _from_the_end(task: tuple[tw.Value, ...], counts: tuple[Index, ...]) -> list[tw.Value]:
    """Against the main pass's order, so that each kernel starts on what the one before has left in L2."""
    return [count - 1 - index for index, count in zip(task, counts, strict=True)]


def _own_sums(q_sums: tw.Tensor, queries: Span, head: Index, shape: tuple[int, int], i: Index) -> tw.GlobalTile:
    """Short sequences leave many rows unused. What the main pass adds to those is never read."""
    sequence, _, tile = queries.padded(head, shape[0], i)
    rows: tw.Tensor = q_sums[sequence, head]
    rows = rows if queries.start is None else rows[: (tile - i) * shape[0] + queries.length]
    return rows.tile(shape, (tile, 0))


@tw.kernel(warps=16, blocks_per_sm=2)
def prepare_rows(
    out: tw.Tensor, d_out: tw.Tensor, statistics: tw.Tensor, d_log_sum_exp: tw.Tensor | None, terms: tw.Tensor,
    q_sums: tw.Tensor, batch: Batch, exponent: tw.Value | None, sinks: tuple[tw.Tensor, tw.Tensor] | None = None,
    *, m: int, depth: int, width: int, copies: int = 1,
) -> None:  # fmt: skip
    """Zeroes the sums, and gives each query its terms: its reference, its weights' mean gradient, and its log total.

    Given the `exponent`, it moves the log total into the reference, which saves the backward pass a load.
    The second of `sinks` gets each row's part of their gradient.
    """
    scheduler = TileScheduler(out, batch.query_offsets, m)
    for task in tw.tasks(counts := scheduler.tasks(out.shape[1]), band=1):
        number, head, place = _from_the_end(task, counts)
        sequence, i = scheduler.find(number, place)
        queries = batch.queries(out, sequence)
        if i * m >= queries.length:
            continue
        output = tw.load(queries.of(out, head).tile((m, width), (i, 0))).astype(tw.float32)
        gradient = tw.load(queries.of(d_out, head).tile((m, width), (i, 0)), like=output)
        reference, log_total = (tw.load(queries.of(statistics, head).tile((m, 1), (i, n)), like=output) for n in (1, 2))
        for copy in tw.loop(copies):
            tw.store(_own_sums(q_sums, queries, head * copies + copy, (m, depth), i), 0)
        mean = (output * gradient).sum(1, keepdims=True)
        if d_log_sum_exp:
            mean -= tw.load(queries.of(d_log_sum_exp, head).tile((m, 1), (i, 0)), like=output)
        if sinks:
            own = LOG2_E if exponent is None else exponent
            weight = tw.exp2((sink_scores(queries.of(sinks[0], head), output, i, own) - reference) * own - log_total)
            tw.store(queries.of(sinks[1], head).tile((m, 1), (i, 0)), -weight * mean)
        if exponent is not None:
            reference += log_total / exponent
        # Rows past the end get no weight.
        reference = tw.where(i * m + tw.indices(mean)[0] < queries.length, reference, inf)
        *leading, tile = queries.padded(head, m, i)
        for n, term in enumerate((reference, mean, log_total)):
            tw.store(terms.tile(m, (*leading, 3 * tile + n)), term.sum(1))


@tw.kernel(warps=16, blocks_per_sm=2)
def finish_query_gradient(
    q_sums: tw.Tensor, d_q: tw.Tensor, batch: Batch, scale: tw.Value, *, m: int, depth: int, copies: int = 1
) -> None:
    scheduler = TileScheduler(d_q, batch.query_offsets, m)
    for task in tw.tasks(counts := scheduler.tasks(d_q.shape[1]), band=1):
        number, head, place = _from_the_end(task, counts)
        sequence, i = scheduler.find(number, place)
        queries = batch.queries(d_q, sequence)
        if i * m >= queries.length:
            continue
        total = tw.load(_own_sums(q_sums, queries, head * copies, (m, depth), i))
        for copy in tw.loop(1, copies):
            total += tw.load(_own_sums(q_sums, queries, head * copies + copy, (m, depth), i))
        rows = tw.convert((total * scale).astype(d_q.dtype), like=ThreadLayout.spread((m, depth), tw.warp_count()))
        tw.store(queries.of(d_q, head).tile((m, depth), (i, 0)), rows)


@tw.kernel(warps=8)
def sum_by_head(rows: tw.Tensor, sums: tw.Tensor) -> None:
    """Of `[batch, heads, queries]`, in a fixed order."""
    for head in tw.tasks(sums.shape[0]):
        total = tw.zeros(2048)
        for sequence in range(rows.shape[0]):
            for part in range(tw.cdiv(rows.shape[2], 2048)):
                total += tw.load(rows.tile(2048, (sequence, head, part)), like=total)
        tw.store(sums.tile(1, head), tw.full(1, total.sum()).astype(sums.dtype))


@tw.kernel(warps=8, blocks_per_sm=4)
def sum_parts(parts: tw.Tensor, out: tw.Tensor, *, shape: tuple[int, int]) -> None:
    """Adds up `[launches, batch, heads, splits, tokens, size]` over the launches and splits, in a fixed order."""
    for *row, i, j in tw.tasks(out.grid(*shape), band=1):
        total = tw.zeros(shape)
        for launch in range(parts.shape[0]):
            for split in range(parts.shape[3]):
                total += tw.load(parts.tile(shape, (launch, *row, split, i, j)), like=total)
        tw.store(out.tile(shape, (*row, i, j)), total.astype(out.dtype))


@tw.kernel(warps=4)
def merge_splits(
    outs: tw.Tensor, partial: tw.Tensor, out: tw.Tensor, statistics: tw.Tensor | None, exponent: tw.Value,
    *, splits: int, width: int,
) -> None:  # fmt: skip
    """Joins each query's outputs for the splits of its keys, `[batch, heads, queries, splits, width]`."""
    for *row, column in tw.tasks((*out.shape[:3], tw.cdiv(out.shape[3], width)), band=1):
        values = tw.load(outs.tile((splits, width), (*row, 0, column)))
        references, log_totals = (tw.load(partial.tile((splits, 1), (*row, 0, n)), like=values) for n in (1, 2))
        has_keys = (tw.indices(references)[0] < outs.shape[3]) & (references != inf)
        reference = tw.where(has_keys, references, -inf).max()
        weights = tw.where(has_keys, tw.exp2((references - reference) * exponent + log_totals), 0)
        softmax = OnlineSoftmax(reference, weights.sum())
        tw.store(out.tile(width, (*row, column)), ((values * weights).sum(0) * softmax.gain()).astype(out.dtype))
        if statistics and column == 0 and tw.thread_index() == 0:
            for n, value in enumerate(softmax.statistics(exponent)):
                statistics[*row, n] = value


@tw.kernel(warps=8, blocks_per_sm=4)
def merge_two(
    so_far: tw.Tensor, statistics: tw.Tensor, part: tw.Tensor, partial: tw.Tensor, out: tw.Tensor, exponent: tw.Value,
    *, m: int, width: int,
) -> None:  # fmt: skip
    """Joins the outputs for two sets of keys, and updates the first one's statistics. `out` may be `so_far`."""
    for *row, _ in tw.tasks(out.grid(m, width), band=1):
        first = tw.load(so_far.tile((m, width), (*row, 0)))
        second = tw.load(part.tile((m, width), (*row, 0)), like=first)
        terms = [[tw.load(x.tile((m, 1), (*row, n)), like=first) for n in (1, 2)] for x in (statistics, partial)]
        reference = tw.maximum(*(tw.where(own == inf, -inf, own) for own, _ in terms))
        weights = [tw.where(own == inf, 0, tw.exp2((own - reference) * exponent + log)) for own, log in terms]
        softmax = OnlineSoftmax(reference, weights[0] + weights[1])
        merged = (first * weights[0] + second * weights[1]) * softmax.gain()
        tw.store(out.tile((m, width), (*row, 0)), merged.astype(out.dtype))
        for n, values in enumerate(softmax.statistics(exponent)):
            tw.store(statistics.tile((m, 1), (*row, n)), values)
