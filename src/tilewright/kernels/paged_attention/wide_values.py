"""The main loop for values whose sums fill several warpgroups, as MLA's do.

If each scored a part of the keys, each would read all the queries from shared memory for a narrow MMA, and they would
have to agree on every row's maximum. So the first scores alone, and hands the weights to all.
"""

import tilewright as tw
from tilewright.kernels.attention.online_softmax import OnlineSoftmax, rescale
from tilewright.kernels.attention.query_tiles import QueryTile


def attend_with_one_scorer(total: tw.Accumulator, tile: QueryTile) -> OnlineSoftmax:
    """As `attend`. It leaves no shared memory to spare, and so gives all of it back for the result's store."""
    with tw.shared_scope():
        return _attend(total, tile)


def coalesced(values: tw.Value) -> tw.Value:
    with tw.shared_scope():
        staged = tw.shared(values.shape, values.dtype)
        tw.store(staged, values)
        tw.sync()
        return tw.load(staged)


def _attend(total: tw.Accumulator, tile: QueryTile) -> OnlineSoftmax:
    (m, n), dtype = tile.tiling[:2], tile.q.dtype
    scorer, weights, columns = tw.role(range(m // 16)), tw.shared((m, n), dtype), tw.shared((m, 1), tw.float32, count=3)
    factors, terms = columns[0], (columns[1], columns[2])
    queries, stages = tile.stream_queries(), tw.stream(tile.stage_at, tile.steps, stages=tile.stages)
    query, softmax = tile.take_queries(queries), OnlineSoftmax()
    for step, stage in enumerate(stages):
        key, value = tile.operands(stage, step)
        with scorer:
            softmax, own, factor = softmax.step(tile.scores(tw.dot(query, key.T), step), tile.exponent)
            tw.store(weights, own.astype(dtype))
            factors[tw.indices(factor)[0], 0] = factor
        tw.sync()
        rescale(total, tw.load(factors, like=total))
        tw.mma(total, weights, value)
        tw.sync()
    tile.release_queries(queries)
    with scorer:
        for column, term in zip(terms, softmax, strict=True):
            tw.store(column, term)
    tw.sync()
    return OnlineSoftmax(*(tw.load(column, like=total) for column in terms))
