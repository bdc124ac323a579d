"""Attention's backward pass: each task keeps a tile of keys and values, and streams the queries past it."""

from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright.kernels.attention.block_lists import MaskFunction
from tilewright.kernels.attention.gradient_sums import BackwardTiling, Exchanges, GradientSums, InColumns, Step, Turn
from tilewright.kernels.attention.query_order import QueryOrder
from tilewright.kernels.attention.score_gradients import Gradients, ScoreGradients
from tilewright.kernels.attention.scores import Rules, ScoreFunction, Scoring
from tilewright.kernels.attention.tile_scheduler import TileScheduler
from tilewright.kernels.attention.varlen import Batch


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
                    query, d_output, row_terms = rows.take()
                    scores = ScoreGradients(tiling, replace(of_first, head=head), gradients, row_terms, has_means)
                    both = scores.of((query, key), (d_output, value), (i * m, j * n, is_masked))
                    sums_at = queries.padded(head * copies + task if copies else head, m, i)
                    if tiling.lags:
                        sums.add_lagging(Step(query, d_output, *both), turn, owed, is_owed)
                        owed, is_owed = sums_at, True
                    else:
                        sums.add(Step(query, d_output, *both), turn, sums_at)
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
