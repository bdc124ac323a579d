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
        return (_attend_ahead if tile.tiling.overlaps else _attend)(total, tile)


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


def _attend_ahead(total: tw.Accumulator, tile: QueryTile) -> OnlineSoftmax:
    (m, n, depth, width), dtype, span = tile.tiling[:4], tile.q.dtype, tile.scoring.queries
    weights, columns = tw.shared((m, n), dtype), tw.shared((m, 1), tw.float32, count=3)
    factors, references = columns[0], columns[1]
    rows = tile.q[span.start + tile.index, tile.scoring.head]
    queries = tw.stream(lambda _: rows.tile((m, depth - HELD), at=(0, HELD)), 1, stages=1)
    keys = tw.stream(tile.keys_at, tile.steps + 1, stages=tile.stages)
    with tw.warpgroup_scope():
        products, softmax = tw.accumulator((m, n)), OnlineSoftmax()
        held = tw.load(rows.tile((m, HELD), (0, 0)), like=tw.operand_layout(products, HELD, dtype))

    def score(key):
        tw.mma(products, held, key[:, :HELD].T, overwrite=True)
        tw.mma(products, query, key[:, HELD:].T)
        tw.mma_wait(products)

    query, key = queries.take(), keys.take()
    with tw.warpgroup_scope() as group:
        if group == 0:
            score(key)
    for step in range(tile.steps):
        value, key = tile.cleaned(key[:, :width], step), keys.take()
        with tw.warpgroup_scope() as group:
            if group == step % 2:
                softmax, own, factor = softmax.step(tile.scores(products, step), tile.exponent)
                tw.store(weights, own.astype(dtype))
                row = tw.indices(factor)[0]
                factors[row, 0], references[row, 0] = factor, softmax.reference
            else:
                score(key)
        tw.sync()
        rescale(total, tw.load(factors, like=total))
        tw.mma(total, weights, value)
        with tw.warpgroup_scope() as group:
            if group != step % 2:
                softmax = OnlineSoftmax(
                    tw.load(references, like=products), softmax.total * tw.load(factors, like=products)
                )
        keys.release()
        tw.sync()
    queries.release()
    keys.release()
    with tw.warpgroup_scope() as group:
        tw.store(columns[2 * group], tw.full((m, 1), softmax.total, like=products))
    tw.sync()
    return OnlineSoftmax(
        tw.load(references, like=total), tw.load(columns[0], like=total) + tw.load(columns[2], like=total)
    )


HELD = 128
