"""A chunk's gradients, with a decay for each head.

A log decay's gradient is the sum, over every key before it and every query or key from it on, of what that pair adds to
the loss. It is taken as that sum, so nothing cancels, however fast the decay.
"""

import tilewright as tw
from tilewright.kernels.delta_rule.gradients import Gradients, GradientTiling, Scanned, row_products, sum_over_values
from tilewright.kernels.delta_rule.head_decay import Gated, Gates
from tilewright.kernels.delta_rule.sequences import chunk_in_slot


@tw.kernel
def head_gradients(
    keys: Gated, d_out: tw.Tensor, offsets: tw.Tensor | None, scanned: Scanned, gradients: Gradients,
    *, tiling: GradientTiling,
) -> None:  # fmt: skip
    (n, depth, _, split, stages, _), dtype = tiling, d_out.dtype
    d_scores, d_overlaps = (tw.shared((n, n), dtype) for _ in range(2))
    for row, slot, head in tw.tasks(tuple(keys.gates.shape[i] for i in (0, 2, 1)), band=1):
        place = chunk_in_slot(offsets, row, head, slot, d_out.shape[2], n)
        if offsets and not place.exists(n):
            continue
        # Pairs with both ends in this chunk, with only the later, with only the earlier, and with neither.
        inside = pairs = tw.zeros((n, n), like=tw.accumulator((n, n), warps=split))
        arriving = leaving = passing = tw.zeros((n, 1), like=pairs)
        parts = tw.stream(lambda i: keys.tiles(place, (n, depth), i), tw.cdiv(keys.k.shape[3], depth), stages=stages)
        for i, (rows, key, query) in enumerate(parts):
            gates = Gates(rows)
            d_query, d_reader, d_key, by_query, by_key, kept = sum_over_values(
                None, d_out, scanned, gradients, place, i, gates.beta, tiling
            )
            passing += kept.sum() * gates.across(kept)
            beta, reach = gates.beta(pairs), gates.from_start(pairs)
            d_query *= reach
            d_key *= beta * gates.to_end(pairs)
            d_reader *= -beta * reach
            arriving += row_products(d_query, query) + row_products(d_reader, key)
            leaving += row_products(d_key, key)
            d_key += d_reader
            written = gates.between(pairs) * gates.beta_of_columns(pairs)
            for_scores, for_overlaps = tw.tril(by_query * written), tw.tril(by_key * written * -beta, -1)
            inside += for_scores * tw.dot(query, key.T, warps=split) + for_overlaps * tw.dot(key, key.T, warps=split)
            tw.sync()
            tw.store(d_scores, for_scores.astype(dtype))
            tw.store(d_overlaps, for_overlaps.astype(dtype))
            tw.sync()
            tw.mma(d_query, d_scores, key)
            tw.mma(d_key, d_scores.T, query)
            tw.mma(d_key, d_overlaps, key)
            tw.mma(d_key, d_overlaps.T, key)
            place.store(gradients.q, i, d_query)
            place.store(gradients.k, i, d_key)
        from_here_on = tw.cumsum(inside, 0, reverse=True) + tw.convert(leaving.T, like=pairs)
        crossing = tw.tril(from_here_on, -1).sum(1, keepdims=True)
        place.store_vector(gradients.log_decay, (crossing + tw.cumsum(arriving, 0, reverse=True) + passing).sum(1))
