"""A chunk's gradients, with a decay for each channel: the levels of `channel_decay.py`, differentiated one by one.

Each exponent's gradient goes to all the log decays of its run. So a log decay gets just the pairs that lie on both
sides of it, and nothing cancels.
"""

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.delta_rule.channel_decay import Exponents, Runs, decayed, ones_at
from tilewright.kernels.delta_rule.gradients import Gradients, GradientTiling, Scanned, sum_over_values
from tilewright.kernels.delta_rule.sequences import chunk_in_slot


@tw.kernel
def channel_gradients(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, log_decay: tw.Tensor, betas: tw.Tensor | None, d_out: tw.Tensor,
    offsets: tw.Tensor | None, scanned: Scanned, gradients: Gradients, group: tw.Value, *, tiling: GradientTiling,
) -> None:  # fmt: skip
    """`betas` has a row for each slot. Each warp has 16 tokens."""
    (n, depth), dtype = tiling[:2], k.dtype
    shape = n, depth
    exponents, (queries, keys, d_exponents) = Exponents(shape, dtype), (tw.shared(shape, dtype) for _ in range(3))
    d_scores, d_overlaps = (tw.shared((n, n), dtype) for _ in range(2))
    for row, slot, head in tw.tasks(tuple(scanned.states.shape[i] for i in (0, 2, 1)), band=1):
        place = chunk_in_slot(offsets, row, head, slot, k.shape[2], n)
        if offsets and not place.exists(n):
            continue

        def tiles_at(i: tw.Value) -> list[tw.GlobalTile]:
            tiles = [*(place.of_keys(group).tokens(x, shape, i) for x in (q, k)), place.tokens(log_decay, shape, i)]
            return [*tiles, place.scratch(betas, (1, n), 0)] if betas else tiles

        parts = tw.stream(tiles_at, tw.cdiv(k.shape[3], depth), stages=tiling.stages)
        for i, (query, key, logs, *beta) in enumerate(parts):

            def beta_of(tile: tw.Value) -> tw.Value | float:
                return down(beta[0][0], tile) if beta else 1.0

            sums = sum_over_values(None if beta else v, d_out, scanned, gradients, place, i, beta_of, tiling)
            across, pairs = exponents.fill(logs), sums.by_query
            runs, transposed = Runs(*tw.indices(pairs)), Runs(*tw.indices(pairs)[::-1])
            written = tw.load(beta[0], like=pairs) if beta else 1.0
            tw.store(d_scores, tw.tril(pairs * written).astype(dtype))
            if beta:
                tw.store(d_overlaps, tw.tril(sums.by_key * written * -beta_of(pairs), -1).astype(dtype))
            d_logs = tw.accumulator(shape)
            d_logs.set(tw.convert((tw.convert(sums.kept.sum(1), like=across) * across)[None, :], like=d_logs))

            def spread(over: tw.Value, d_query: tw.Value | None, d_key: tw.Value) -> None:
                """What a decay's exponent gets from the queries and keys that it multiplies, over its run."""
                own = d_key * tw.load(key, like=d_key)
                own = own if d_query is None else own + d_query * tw.load(query, like=d_key)
                tw.sync()
                tw.store(d_exponents, own.astype(dtype))
                tw.sync()
                tw.mma(d_logs, ones_at(over, dtype), d_exponents)
                tw.mma_wait(d_logs)

            reach = exponents.decay_over(runs.from_start())
            d_query, d_key = sums.d_query * reach, sums.d_reader * reach * -beta_of(reach)
            spread(transposed.from_start(), d_query, d_key)
            d_writer = sums.d_writer * exponents.decay_over(runs.to_end()) * beta_of(reach)
            spread(transposed.to_end(), None, d_writer)
            d_key += d_writer
            for level in tw.loop(n.bit_length()):
                decay, is_own = exponents.decay_over(runs.to_cut(level)), runs.are_parted(level)
                tw.store(queries, decayed(query, decay))
                tw.store(keys, decayed(key, decay))
                tw.sync()
                for_query = tw.dot(tw.where(is_own, tw.load(d_scores, like=is_own), 0), keys)
                for_key = tw.dot(tw.where(is_own, tw.load(d_scores.T, like=is_own), 0), queries)
                if beta:
                    either_way = tw.load(d_overlaps, like=is_own) + tw.load(d_overlaps.T, like=is_own)
                    tw.mma(for_key, tw.where(is_own, either_way, 0), keys)
                for_query *= decay
                for_key *= decay
                d_query += for_query
                d_key += for_key
                spread(transposed.to_cut(level), for_query, for_key)
            for result, tile in (gradients.q, d_query), (gradients.k, d_key), (gradients.log_decay, d_logs):
                place.store(result, i, tile)
