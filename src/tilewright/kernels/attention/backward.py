"""Attention's backward pass: each task keeps a tile of keys and values, and streams the queries past it."""

from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.block_lists import MaskFunction
from tilewright.kernels.attention.query_order import QueryOrder
from tilewright.kernels.attention.scores import Rules, ScoreFunction, Scoring, precision_for
from tilewright.kernels.attention.tile_scheduler import TileScheduler
from tilewright.kernels.attention.varlen import Batch
from tilewright.kernels.common.powers_of_two import floor_power_of_two
from tilewright.kernels.common.types import Index

_WIDEST_QUERY_GRADIENT = 128  # that fits in registers beside the other two


class BackwardTiling(NamedTuple):
    m: int  # queries
    n: int  # keys
    depth: int  # of queries and keys
    width: int  # of values
    key_split: tuple[int, int]  # how the warps divide the tiles that have a row for each key
    query_split: tuple[int, int]  # and the queries' gradient
    stages: int = 2
    exchanges: int = 2  # tiles for the scores' gradient; one will do where each take syncs the block
    overlaps: bool = False  # the exponentials with the second product, which takes a few more registers


class Gradients(NamedTuple):
    q_sums: tw.Tensor  # float32 [batch, heads * copies, padded tokens, depth], to add to
    k: tw.Tensor
    v: tw.Tensor
    mask: tw.Tensor | None = None  # float32, to add to
    inputs: tuple[tw.Tensor | None, ...] = ()  # likewise, for each of the score function's


def _columns(size: int, widest: int) -> list[tuple[int, int]]:
    """Where each part starts, and its width."""
    return [(start, min(widest, size - start)) for start in range(0, size, widest)]


class _InColumns(NamedTuple):
    """An accumulator whose width need not be a power of two: wgmma can share only such a one among warpgroups."""

    parts: tuple[tuple[int, tw.Accumulator], ...]  # each with its first column

    @classmethod
    def of(cls, rows: int, size: int, warps: tuple[int, int]) -> "_InColumns":
        columns = _columns(size, floor_power_of_two(size))
        return cls(tuple((start, tw.accumulator((rows, side), warps=warps)) for start, side in columns))

    def add(self, a: tw.Value | tw.SharedTile, b: tw.SharedTile) -> None:
        for start, total in self.parts:
            tw.mma(total, a, b[:, start : start + total.shape[1]], precision=precision_for(b.dtype))

    def times(self, factor: tw.Value | int) -> list[tuple[int, tw.Value]]:
        """Each part with its index among tiles of its own width."""
        return [(start // total.shape[1], total * factor) for start, total in self.parts]


@tw.kernel(warps=8)
def attention_backward(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    d_out: tw.Tensor,
    terms: tw.Tensor,
    gradients: Gradients,
    batch: Batch,
    rules: Rules,
    splits: tw.Value | None = None,
    has_means: tw.Value | None = None,
    *,
    tiling: BackwardTiling,
    per_task: int = 1,
    copies: int | None = None,
    function: ScoreFunction | None = None,
    mask_function: MaskFunction | None = None,
    is_grouped: bool = True,
    dynamic: bool = False,
    first_block: int = 0,
) -> None:
    """With `copies`, that many tasks share a head's keys, and each adds to sums of its own, so in a fixed order.

    With `splits`, that many share the queries that see each key, and `k`'s and `v`'s gradients have a head for each.
    Where `v` is some of the columns, only one launch `has_means`, and subtracts the weights' mean gradients.
    """
    (m, n, depth, width), precision = tiling[:4], precision_for(q.dtype)
    group = q.shape[1] // k.shape[1] if is_grouped else 1
    scheduler = TileScheduler(k, batch.key_offsets, n, per_task, copies)
    exchanges, turn = tw.shared((n, m), q.dtype, count=tiling.exchanges), 0
    counts = scheduler.tasks(k.shape[1] if splits is None else k.shape[1] * splits)
    for number, slot, place in tw.tasks(counts, band=1, first_block=first_block, dynamic=dynamic):
        key_head, split = (slot, 0) if splits is None else divmod(slot, splits)
        sequence, task = scheduler.find(number, place)
        queries, keys = batch.queries(q, sequence), batch.keys(k, sequence)
        own_k, own_v = keys.of(k, key_head), keys.of(v, key_head)
        for round_ in range(scheduler.rounds(keys, task)):
            j = scheduler.tile(keys, task, round_)
            held = tw.stream(lambda _: (own_k.tile((n, depth), (j, 0)), own_v.tile((n, width), (j, 0))), 1, stages=1)
            d_key, d_value = (_InColumns.of(n, size, tiling.key_split) for size in (depth, width))
            key, value = held.take()
            # With block lists, each head has tiles of its own.
            for number_in_group in range(group if rules.blocks else 1):
                first_head, share = key_head * group + number_in_group, None if splits is None else (splits, split)
                of_first = Scoring(rules, function, queries, keys, first_head, batch.is_real(sequence), mask_function)
                tiles = of_first.query_tiles(j * n, (m, n))
                order = QueryOrder.of(tiles, first_head, 1 if rules.blocks else group, share, round_)

                def rows_at(step: tw.Value) -> tuple[tw.GlobalTile, ...]:
                    head, i, _ = order.at(order.visit(step))
                    pair = (queries.of(x, head).tile((m, side), (i, 0)) for x, side in ((q, depth), (d_out, width)))
                    return *pair, terms.tile(3 * m, queries.padded(head, m, i))

                rows = tw.stream(rows_at, order.visits.steps, stages=tiling.stages)
                visit, stride = order.visit(0), order.stride
                for _ in range(order.visits.steps):
                    (head, i, is_masked), visit = order.at(visit), order.after(visit, stride)
                    scoring = replace(of_first, head=head)
                    query, d_output, row_terms = rows.take()
                    # Held transposed, these end up in the registers that the next products take them from.
                    how: Any = {"warps": tiling.key_split[::-1], "transposed": True, "precision": precision}
                    products, d_weights = tw.dot(query, key.T, **how), tw.dot(d_output, value.T, **how)
                    where = i * m, j * n, is_masked
                    weights, d_scores = _through_softmax(
                        products, d_weights, row_terms, scoring, gradients, where, has_means, tiling.overlaps
                    )
                    d_value.add(weights.astype(q.dtype).T, d_output)
                    d_scores, exchange = d_scores.astype(q.dtype), exchanges[turn]
                    tw.store(exchange, d_scores.T)
                    tw.sync()
                    sums_at = queries.padded(head * copies + task if copies else head, m, i)
                    for column, side in _columns(depth, _WIDEST_QUERY_GRADIENT):
                        columns = key[:, column : column + side]
                        d_query = tw.dot(exchange.T, columns, warps=tiling.query_split, precision=precision)
                        if column == 0:  # runs while the queries' gradient is stored
                            d_key.add(d_scores.T if tiling.key_split[1] == 1 else exchange, query)
                        sums = gradients.q_sums.tile((m, side), (*sums_at, column // side))
                        tw.store(sums, d_query, reduce="add", once=True)
                    rows.release()
                    turn = (turn + 1) % tiling.exchanges
            held.release()
            gain = rules.dropout.gain if rules.dropout else 1
            for tensor, totals in ((gradients.k, d_key.times(rules.scale)), (gradients.v, d_value.times(gain))):
                for column, total in totals:
                    tile = keys.of(tensor, slot, with_room=True).tile(total.shape, (j, column))
                    tw.store(tile, total.astype(tensor.dtype), once=True)
            if copies:
                tw.fence()  # this tile's additions come before the next one's


def _through_softmax(
    products: tw.Value,
    d_weights: tw.Value,
    terms: tw.SharedTile,
    scoring: Scoring,
    gradients: Gradients,
    where: tuple[Index, Index, tw.Value | bool],
    has_means: tw.Value | None,
    overlaps: bool,
) -> tuple[tw.Value, tw.Value]:
    """The weights that the forward pass used, and the gradient of the scaled products."""
    dropout, layout, (top, start, _) = scoring.rules.dropout, products.layout, where
    assert layout

    def term(number: int) -> tw.Value:
        return tw.load(terms.tile(products.shape[0], number), like=layout.T)[:, None]

    reference = term(0)
    scores, applied = scoring.changed(products, *where, gradients.inputs)
    if applied:
        scores = tw.where(reference == inf, 0, scores)  # a user's function need not be finite past the last query
    # Hiding is a branch. One on the accumulator itself makes ptxas serialise the MMAs; and ptxas waits for the second
    # product as soon as it is past the last branch.
    exponents = (scores - reference if overlaps else scoring.hidden(scores - reference, *where)) * scoring.exponent
    weights = tw.exp2(exponents - term(2) if scoring.rescales else exponents, fast=True)
    weights = used = scoring.hidden(weights, *where, fill=0.0) if overlaps else weights
    d_weights, mean = +d_weights, term(1)  # loaded after the wait, when the references' registers are free
    mean = mean if has_means is None else tw.where(has_means, mean, 0)
    if dropout:
        kept = scoring.kept(weights, top, start)
        used, d_weights = tw.where(kept, weights, 0), tw.where(kept, d_weights * dropout.gain, 0)
    d_scores = weights * (d_weights - mean)
    if gradients.mask:
        tw.store(scoring.mask_tile(gradients.mask, scores.shape, top, start), d_scores, reduce="add", once=True)
    if applied:
        result, argument, reads = applied
        for read in reads:
            read.add_gradient(tw.where(weights == 0, 0, d_scores * tw.derivative(result, read.value)))
        d_scores = tw.where(weights == 0, 0, d_scores * tw.derivative(result, argument))
    return used, d_scores
