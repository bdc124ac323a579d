"""Attention's forward pass: each task keeps a tile of queries, and streams the keys and values past it."""

from contextlib import nullcontext

import tilewright as tw
from tilewright.kernels.attention.block_lists import MaskFunction
from tilewright.kernels.attention.fp8 import WEIGHT_BITS, Scales, attend_in_fp8, shared_ones
from tilewright.kernels.attention.online_softmax import OnlineSoftmax, rescale
from tilewright.kernels.attention.query_tiles import QueryTile, Tiling
from tilewright.kernels.attention.scores import Rules, ScoreFunction, Scoring, precision_for
from tilewright.kernels.attention.tile_scheduler import TileScheduler
from tilewright.kernels.attention.varlen import Batch


def attend(total: tw.Accumulator, tile: QueryTile) -> OnlineSoftmax:
    """Adds `softmax(q @ k.T) @ v` to `total`, but for the division by each row's sum."""
    queries = tile.stream_queries()
    stages = tw.stream(tile.stage_at, tile.steps, stages=tile.stages)
    query, softmax, precision = tile.take_queries(queries), OnlineSoftmax(), precision_for(tile.q.dtype)
    for step, stage in enumerate(stages):
        key, value = tile.operands(stage, step)
        scores = tile.scores(tw.dot(query, key.T, warps=tile.tiling.warps, precision=precision), step)
        softmax, weights, factor = softmax.step(scores, tile.exponent)
        weights = tile.after_dropout(weights, step)
        rescale(total, factor)
        # fp8 becomes float16 by one instruction for a pair, and bfloat16 by four.
        tw.mma(total, weights.astype(tw.float16 if value.dtype.size == 1 else query.dtype), value, precision=precision)
        tw.mma_wait(total)  # the stage is then refilled at once, and not a step later
    tile.release_queries(queries)
    return softmax


def attend_overlapped(total: tw.Accumulator, tile: QueryTile) -> OnlineSoftmax:
    """The same, with each step's softmax running while the step before has its values multiplied."""
    queries = tile.stream_queries()
    keys, values = (tw.stream(load, tile.steps, stages=tile.stages) for load in (tile.keys_at, tile.values_at))
    query, turn = tile.take_queries(queries), tw.in_turns if tile.tiling.ping_pong else nullcontext
    with turn():
        products = tw.dot(query, keys.take().T)
    keys.release()
    softmax, weights, _ = OnlineSoftmax().step(tile.scores(products, 0), tile.exponent)
    rounded = tile.after_dropout(weights, 0).astype(query.dtype)
    for step in range(1, tile.steps):
        key = keys.take()
        with turn():
            products = tw.dot(query, key.T)
            tw.mma(total, rounded, tile.cleaned(values.take(), step - 1))
        keys.release()
        softmax, weights, factor = softmax.step(tile.scores(products, step), tile.exponent)
        weights = tile.after_dropout(weights, step)
        values.release()
        rescale(total, factor)
        rounded = weights.astype(query.dtype)
    tile.release_queries(queries)
    tw.mma(total, rounded, tile.cleaned(values.take(), tile.steps - 1))
    values.release()
    return softmax


@tw.kernel(warps=8)
def attention_forward(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    out: tw.Tensor,
    statistics: tw.Tensor | None,
    batch: Batch,
    rules: Rules,
    splits: tw.Value | None = None,
    scales: Scales | None = None,
    *,
    tiling: Tiling,
    per_task: int = 1,
    function: ScoreFunction | None = None,
    mask_function: MaskFunction | None = None,
    dynamic: bool = False,
    first_block: int = 0,
) -> None:
    """With `splits`, it is split-KV: that many tasks share each head's keys, and `out` has a head for each.

    With `scales`, the operands are fp8, and `v` is as `transpose_values` leaves it.
    """
    m, scheduler = tiling.m, TileScheduler(q, batch.query_offsets, tiling.m, per_task)
    counts = scheduler.tasks(out.shape[1])
    # A sum of rounded weights would make the log-sum-exp inexact.
    ones = shared_ones(tiling.n) if tiling.sums_by_mma and not statistics else None
    for number, slot, place in tw.tasks(counts, band=1, first_block=first_block, dynamic=dynamic):
        head, split = (slot, 0) if splits is None else divmod(slot, splits)
        sequence, task = scheduler.find(number, place)
        queries, keys, key_head = (
            batch.queries(q, sequence),
            batch.keys(k, sequence),
            head // (q.shape[1] // k.shape[1]),
        )
        scale, of_sums = scales.of(sequence, head, key_head, rules.scale) if scales else (rules.scale, 1)
        scoring = Scoring(
            rules._replace(scale=scale), function, queries, keys, head, batch.is_real(sequence), mask_function
        )
        own_k, own_v = keys.of(k, key_head), v if scales else keys.of(v, key_head)
        for round_ in range(scheduler.rounds(queries, task)):
            i = scheduler.tile(queries, task, round_)
            visits = scoring.key_tiles(i * m, tiling[:2])
            tile = QueryTile(
                q, own_k, own_v, scoring, tiling, i, visits if splits is None else visits.run(split, splits)
            )
            total, softmax = tw.accumulator((m, tiling.width)), OnlineSoftmax()
            factor = of_sums * 2.0**-WEIGHT_BITS if scales else 1
            if tile.steps > 0:
                if scales:
                    softmax = attend_in_fp8(total, tile, key_head, ones)
                else:
                    softmax = attend_overlapped(total, tile) if tiling.overlaps else attend(total, tile)
            if rules.sinks:
                softmax, shrunk = tile.with_sink(softmax, total, split == 0)
                factor *= shrunk
            gain = softmax.gain() * (factor * (rules.dropout.gain if rules.dropout else 1))
            tw.store(queries.of(out, slot).tile(total.shape, (i, 0)), (total * gain).astype(out.dtype), once=True)
            if statistics:
                for column, values in enumerate(softmax.statistics(scoring.exponent)):
                    tw.store(queries.of(statistics, slot).tile((m, 1), (i, column)), values)
