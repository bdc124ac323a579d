"""Attention's forward pass: each task keeps a tile of queries, and streams the keys and values past it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.attention_scores import Rules, ScoreFunction, Scoring
from tilewright.kernels.attention_sequences import Batch, Dealer
from tilewright.kernels.attention_softmax import Softmax, rescale
from tilewright.kernels.common import Index
from tilewright.kernels.relay import Relay

Loader = Callable[[tw.Value], tw.GlobalTile]
Weigher = Callable[[Softmax, tw.Value, Index], tuple[Softmax, tw.Value, tw.Value]]
Matrix = tw.SharedTile | tw.Value


class Tiling(NamedTuple):
    m: int  # queries
    n: int  # keys
    depth: int  # of queries and keys
    width: int  # of values
    stages: int = 2
    overlaps: bool = False  # each softmax with the product before it, which pays where MMAs are asynchronous
    holds_queries: bool = False  # in registers
    takes_turns: bool = False


@tw.kernel(warps=8)
def attention_forward(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, out: tw.Tensor, statistics: tw.Tensor | None, batch: Batch, rules: Rules,
    parts: tw.Value | None = None, relay: Relay | None = None, *, tiling: Tiling, per_task: int = 1,
    function: ScoreFunction | None = None, senders: int = 0,
) -> None:  # fmt: skip
    """With `parts`, each head's keys are split among that many tasks, and `out` has a head for each."""
    m, n, dealer = tiling.m, tiling.n, Dealer(q, batch.query_offsets, tiling.m, per_task)
    if relay:
        relay.run(senders)
    for number, slot, place in tw.tasks(dealer.tasks(out.shape[1]), band=1, first_block=senders):
        head, part = (slot, 0) if parts is None else divmod(slot, parts)
        sequence, hand = dealer.find(number, place)
        queries, keys = batch.queries(q, sequence), batch.keys(k, sequence)
        scoring = Scoring(rules, function, queries, keys, head, batch.is_real(sequence))
        own_k, own_v = (keys.of(tensor, head // (q.shape[1] // k.shape[1])) for tensor in (k, v))
        for round_ in range(dealer.rounds(queries, hand)):
            i = dealer.tile(queries, hand, round_)
            first, steps = scoring.key_tiles(i * m, (m, n), part, parts)

            def weigh(softmax: Softmax, products: tw.Value, step: Index) -> tuple[Softmax, tw.Value, tw.Value]:
                corner = i * m, (first + step) * n
                scores = scoring.hidden(scoring.changed(products, *corner)[0], *corner)
                softmax, weights, factor = softmax.step(scores, scoring.exponent)
                return (
                    softmax,
                    tw.where(scoring.kept(weights, *corner), weights, 0) if rules.dropout else weights,
                    factor,
                )

            total, softmax = tw.accumulator((m, tiling.width)), Softmax()
            if steps > 0:
                held = tw.stream(lambda _: queries.of(q, head).tile((m, tiling.depth), (i, 0)), 1, stages=1)
                softmax = (_overlapping if tiling.overlaps else _in_order)(
                    total, held, lambda step: own_k.tile((n, tiling.depth), (first + step, 0)),
                    lambda step: own_v.tile((n, tiling.width), (first + step, 0)), steps, weigh, tiling,
                )  # fmt: skip
            gain = softmax.gain() * (rules.dropout.gain if rules.dropout else 1)
            tw.store(queries.of(out, slot).tile(total.shape, (i, 0)), (total * gain).astype(out.dtype), once=True)
            if statistics:
                for column, values in enumerate(softmax.statistics(scoring.exponent)):
                    tw.store(queries.of(statistics, slot).tile((m, 1), (i, column)), values)


def _take_queries(held: tw.Stream, tiling: Tiling) -> Matrix:
    query: Matrix = held.take()
    if isinstance(query, tw.SharedTile) and tiling.holds_queries:
        query = tw.load(query, like=tw.accumulator(query.shape))
        held.release()
    return query


def _in_order(
    total: tw.Accumulator,
    held: tw.Stream,
    key_at: Loader,
    value_at: Loader,
    steps: Index,
    weigh: Weigher,
    tiling: Tiling,
) -> Softmax:
    pairs = tw.stream(lambda step: (key_at(step), value_at(step)), steps, stages=tiling.stages)
    query, softmax = _take_queries(held, tiling), Softmax()
    for step, (key, value) in enumerate(pairs):
        softmax, weights, factor = weigh(softmax, tw.dot(query, key.T), step)
        rescale(total, factor)
        tw.mma(total, weights.astype(value.dtype), value)
    if not tiling.holds_queries:
        held.release()
    return softmax


def _overlapping(
    total: tw.Accumulator,
    held: tw.Stream,
    key_at: Loader,
    value_at: Loader,
    steps: Index,
    weigh: Weigher,
    tiling: Tiling,
) -> Softmax:
    keys, values = (tw.stream(load, steps, stages=tiling.stages) for load in (key_at, value_at))
    query, turn = _take_queries(held, tiling), tw.in_turns if tiling.takes_turns else nullcontext
    with turn():
        products = tw.dot(query, keys.take().T)
    keys.release()
    softmax, weights, _ = weigh(Softmax(), products, 0)
    rounded = weights.astype(query.dtype)
    for step in range(1, steps):
        key = keys.take()
        with turn():
            products = tw.dot(query, key.T)
            tw.mma(total, rounded, values.take())
        keys.release()
        softmax, weights, factor = weigh(softmax, products, step)  # while the last step's values are multiplied
        values.release()
        rescale(total, factor)
        rounded = weights.astype(query.dtype)
    if not tiling.holds_queries:
        held.release()
    tw.mma(total, rounded, values.take())
    values.release()
    return softmax
