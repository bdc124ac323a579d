"""Attention's backward pass: each task keeps a tile of keys and values, and streams the queries past it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.block_lists import MaskFunction
from tilewright.kernels.attention.gradient_sums import BackwardTiling, Exchanges, GradientSums, InColumns, Step, Turn
from tilewright.kernels.attention.query_order import QueryOrder
from tilewright.kernels.attention.scores import Rules, ScoreFunction, Scoring, precision_for
from tilewright.kernels.attention.tile_scheduler import TileScheduler
from tilewright.kernels.attention.varlen import Batch
from tilewright.kernels.common.types import Index


class Gradients(NamedTuple):
    q_sums: tw.Tensor  # float32 [batch, heads * copies, padded tokens, depth], to add to
    k: tw.Tensor
    v: tw.Tensor
    mask: tw.Tensor | None = None  # float32, to add to
    inputs: tuple[tw.Tensor | None, ...] = ()  # likewise, for each of the score function's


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
    m, n, depth, width = tiling[:4]
    group = q.shape[1] // k.shape[1] if is_grouped else 1
    scheduler = TileScheduler(k, batch.key_offsets, n, per_task, copies)
    exchanges, turn = Exchanges.of(tiling, q.dtype), Turn()
    counts = scheduler.tasks(k.shape[1] if splits is None else k.shape[1] * splits)
    for number, slot, place in tw.tasks(counts, band=1, first_block=first_block, dynamic=dynamic):
        key_head, split = (slot, 0) if splits is None else divmod(slot, splits)
        sequence, task = scheduler.find(number, place)
        queries, keys = batch.queries(q, sequence), batch.keys(k, sequence)
        own_k, own_v = keys.of(k, key_head), keys.of(v, key_head)
        for round_ in range(scheduler.rounds(keys, task)):
            j = scheduler.tile(keys, task, round_)
            held = tw.stream(lambda _: (own_k.tile((n, depth), (j, 0)), own_v.tile((n, width), (j, 0))), 1, stages=1)
            d_key, d_value = (InColumns.of(n, size, tiling.key_split) for size in (depth, width))
            key, value = held.take()
            sums = GradientSums(tiling, exchanges, key, gradients.q_sums, d_key, d_value)
            owed: Any = queries.padded(0, m, 0)
            is_owed: Any = False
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
                    how: Any = {
                        "warps": tiling.key_split[::-1],
                        "transposed": True,
                        "precision": precision_for(q.dtype),
                    }
                    side, parts = m // tiling.parts, []
                    like = tw.accumulator((side, n), warps=how["warps"], transposed=True)
                    terms_of = partial(_term, row_terms, like, tiling.parts)
                    first = terms_of(0, 0) if tiling.overlaps else None  # or the load would queue behind the MMAs' own
                    products = tw.dot(query, key.T, **how)
                    for part in range(tiling.parts):
                        d_weights = tw.dot(d_output[part * side : (part + 1) * side], value.T, **how)
                        own, where = products.tile((side, n), (part, 0)), (i * m + part * side, j * n, is_masked)
                        both = _through_softmax(
                            own,
                            d_weights,
                            partial(terms_of, part),
                            first if part == 0 else None,
                            scoring,
                            gradients,
                            where,
                            has_means,
                            tiling,
                        )
                        parts.append([each.astype(q.dtype) for each in both])
                    step = Step(query, d_output, *(tw.concatenate(each) for each in zip(*parts, strict=True)))
                    sums_at = queries.padded(head * copies + task if copies else head, m, i)
                    if tiling.lags:
                        sums.add_lagging(step, turn, owed, is_owed)
                        owed, is_owed = sums_at, True
                    else:
                        sums.add(step, turn, sums_at)
                    rows.release()
                    turn = turn.moved(1, tiling.exchanges)
            if tiling.lags and is_owed:
                sums.catch_up(turn, owed)
            held.release()
            gain = rules.dropout.gain if rules.dropout else 1
            for tensor, totals in ((gradients.k, d_key.times(rules.scale)), (gradients.v, d_value.times(gain))):
                for column, total in totals:
                    tile = keys.of(tensor, slot, with_room=True).tile(total.shape, (j, column))
                    tw.store(tile, total.astype(tensor.dtype), once=True)
            if copies:
                tw.fence()  # this tile's additions come before the next one's


def _term(terms: tw.SharedTile, like: tw.Value, parts: int, part: int, number: int) -> tw.Value:
    """A column of those that `prepare_rows` leaves."""
    assert like.layout
    return tw.load(terms.tile(like.shape[0], number * parts + part), like=like.layout.T)[:, None]


def _through_softmax(
    products: tw.Value,
    d_weights: tw.Value,
    term: Callable[[int], tw.Value],
    reference: tw.Value | None,
    scoring: Scoring,
    gradients: Gradients,
    where: tuple[Index, Index, tw.Value | bool],
    has_means: tw.Value | None,
    tiling: BackwardTiling,
) -> tuple[tw.Value, tw.Value]:
    """The weights that the forward pass used, and the gradient of the scaled products."""
    dropout, (top, start, _), overlaps = scoring.rules.dropout, where, tiling.overlaps
    reference = term(0) if reference is None else reference
    scores, applied = scoring.changed(products, *where, gradients.inputs)
    if applied:
        scores = tw.where(reference == inf, 0, scores)  # a user's function need not be finite past the last query
    # Hiding is a branch. One on the accumulator itself makes ptxas serialise the MMAs; and ptxas waits for the second
    # product as soon as it is past the last branch.
    exponents = (scores - reference if overlaps else scoring.hidden(scores - reference, *where)) * scoring.exponent
    early_mean = term(1) if overlaps else None  # into the references' registers
    weights = tw.exp2(exponents - term(2) if scoring.rescales else exponents, fast=True)
    weights = used = scoring.hidden(weights, *where, fill=0.0) if overlaps else weights
    d_weights, mean = +d_weights, term(1) if early_mean is None else early_mean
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
