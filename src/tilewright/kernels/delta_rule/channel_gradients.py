"""A chunk's gradients, with a decay for each channel: the products of `channel_decay.py`, differentiated one by one.

Each exponent's gradient goes to all the log decays of its run. So a log decay gets just the pairs that lie on both
sides of it, and nothing cancels. Each warp has 16 channels of all the tokens, and its products are transposed, which
makes every result the next one's left operand.
"""

from math import prod
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.delta_rule.gradients import Gradients, GradientTiling, Scanned, sum_over_values
from tilewright.kernels.delta_rule.inverse import BLOCK
from tilewright.kernels.delta_rule.levels import LEVELS, Exponents, Runs, ones_at
from tilewright.kernels.delta_rule.sequences import chunk_in_slot

_PIECE = BLOCK, BLOCK


class _Given(NamedTuple):
    """The gradients of what `fade_chunks` makes. Linear attention has no readers, and so no overlaps."""

    scores: tw.SharedTile
    overlaps: tw.SharedTile | None
    query: tw.SharedTile
    reader: tw.SharedTile | None
    writer: tw.SharedTile
    across: tw.SharedTile


@tw.kernel
def channel_gradients(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, log_decay: tw.Tensor, betas: tw.Tensor | None, d_out: tw.Tensor,
    offsets: tw.Tensor | None, scanned: Scanned, gradients: Gradients, group: tw.Value, *, tiling: GradientTiling,
) -> None:  # fmt: skip
    """`betas` has a row for each slot."""
    (n, depth), dtype = tiling[:2], k.dtype
    shape = n, depth
    shapes = (n, n), betas and (n, n), shape, betas and shape, shape
    given = _Given._make([*(each and tw.shared(each, dtype) for each in shapes), tw.shared(depth, tw.float32)])
    for row, slot, head in tw.tasks(tuple(scanned.states.shape[i] for i in (0, 2, 1)), band=1):
        place = chunk_in_slot(offsets, row, head, slot, k.shape[2], n)
        if offsets and not place.exists(n):
            continue

        def tiles_at(i: tw.Value) -> list[tw.GlobalTile]:
            return [*(place.of_keys(group).tokens(x, shape, i) for x in (q, k)), place.tokens(log_decay, shape, i)]

        def beta_of(tile: tw.Value) -> tw.Value | float:
            return tw.load(betas[place.slot][0].tile(n, 0), like=tile.T)[:, None] if betas else 1.0

        if betas:
            tw.prefetch(place.scratch(betas, (1, n), 0), into="L1")
        for part in range(tw.cdiv(k.shape[3], depth)):
            sums = sum_over_values(None if betas else v, d_out, scanned, gradients, place, part, beta_of, tiling)
            operands = tw.stream(lambda _: tiles_at(part), 1, stages=1)
            pairs = sums.by_query
            written = tw.load(place.scratch(betas, (1, n), 0), like=pairs) if betas else 1.0
            found = (
                tw.tril(pairs * written),
                tw.tril(sums.by_key * written * -beta_of(pairs), -1),
                sums.d_query,
                sums.d_reader * -beta_of(sums.d_reader),
                sums.d_writer * beta_of(sums.d_writer),
                sums.kept.sum(1),
            )
            tw.sync()
            for room, tile in zip(given, found, strict=True):
                if room:
                    tw.store(room, tile.astype(room.dtype))
            tw.sync()
            for query, key, logs in operands:
                with tw.warp_scope() as warp:
                    d_logs = _of_channels(query, key, logs, given, warp)
                    place.store(gradients.log_decay, part * (depth // BLOCK) + warp, d_logs)
            tw.sync()
            for out, room in (gradients.q, given.query), (gradients.k, given.writer):
                place.store(out, part, tw.load(room))


def _dot(pairs: tw.Value | tw.SharedTile, tokens: tw.Value) -> tw.Accumulator:
    return tw.dot(pairs, tokens, transposed=True)


def _of_channels(
    queries: tw.SharedTile, keys: tw.SharedTile, logs: tw.SharedTile, given: _Given, warp: Index
) -> tw.Value:
    """Gives the gradient of the log decays, and leaves the other two in `given.query` and `given.writer`."""
    dtype, blocks, runs = keys.dtype, range(keys.shape[0] // BLOCK), Runs.of_block()
    like = tw.accumulator(_PIECE, transposed=True)

    def piece(tile: tw.SharedTile, i: int) -> tw.Value:
        return tw.load(tile.tile(_PIECE, (i, warp)), like=like).astype(tw.float32)

    exponents = [Exponents(logs.tile(_PIECE, (i, warp)), dtype) for i in blocks]

    def from_start(tile: tw.SharedTile, i: int) -> tw.Value:
        return (piece(tile, i) * exponents[i].decay_over(runs.from_start(), transposed=True)).astype(dtype)

    def between(j: int, i: int) -> Any:
        return prod(each.across for each in exponents[j + 1 : i])

    sides = [(given.scores, queries, given.query)]  # of a pair, the later token reads, as a query or as a key
    sides += [(given.overlaps, keys, given.reader)] if given.overlaps and given.reader else []
    readers = {i: [from_start(tile, i) for _, tile, _ in sides] for i in blocks[1:]}
    # What each block's log decays all get, from pairs with neither end in it.
    passing = [tw.load(given.across.tile(BLOCK, warp), like=like)[None, :] * between(-1, len(blocks))] * len(blocks)
    writers: list[tw.Value] = []
    d_logs = []
    for b in blocks:
        reach, left = (exponents[b].decay_over(x, transposed=True) for x in (runs.from_start(), runs.to_end()))
        own, key = [piece(tile, b) for _, tile, _ in sides], piece(keys, b)
        arriving = [piece(from_state, b) * between(-1, b) for *_, from_state in sides]
        for j in blocks[:b]:
            passing[j] = passing[j] + (_inner(arriving, own) * reach).sum(0, keepdims=True)
            for side, (pairs, *_) in enumerate(sides):
                arriving[side] += _dot(pairs.tile(_PIECE, (b, j)), writers[j]) * between(j, b)
        leaving = piece(given.writer, b) * between(b, len(blocks))
        to_state = (leaving * (key * left)).sum(0, keepdims=True)
        writers.append((key * left).astype(dtype))
        for i in blocks[b + 1 :]:
            passing[i] = passing[i] + to_state
            for (pairs, *_), reader in zip(sides, readers[i], strict=True):
                leaving += _dot(pairs.tile(_PIECE, (i, b)).T, reader) * between(b, i)
        d_own, d_writer = [each * reach for each in arriving], leaving * left
        d_log = _dot(ones_at(runs.transposed().from_start(), dtype), _inner(d_own, own).astype(dtype))
        tw.mma(d_log, ones_at(runs.transposed().to_end(), dtype), (d_writer * key).astype(dtype))
        d_key = sum(d_own[1:], d_writer)
        d_query, d_key = _add_levels(d_own[0], d_key, d_log, own[0], key, exponents[b], given, b)
        tw.sync()
        for room, result in (given.query, d_query), (given.writer, d_key):
            tw.store(room.tile(_PIECE, (b, warp)), result.astype(dtype))
        d_logs.append(d_log)
    return tw.concatenate([each + more for each, more in zip(d_logs, passing, strict=True)], 0)


def _inner(gradients: list[tw.Value], values: list[tw.Value]) -> tw.Value:
    first, *rest = (gradient * value for gradient, value in zip(gradients, values, strict=True))
    return sum(rest, first)


def _add_levels(
    d_query: tw.Value, d_key: tw.Value, d_log: tw.Accumulator, query: tw.Value, key: tw.Value, exponents: Exponents,
    given: _Given, block: int,
) -> tuple[tw.Value, tw.Value]:  # fmt: skip
    """The pairs within one block."""
    dtype, runs = given.scores.dtype, Runs.of_block()

    def both_ways(pairs: tw.SharedTile) -> list[tw.Value]:
        own = pairs.tile(_PIECE, (block, block))
        return [tw.load(each, like=tw.accumulator(_PIECE)) for each in (own, own.T)]

    by_query, by_key = both_ways(given.scores)
    overlaps = sum(both_ways(given.overlaps)) if given.overlaps else None
    for level in (0, *LEVELS):
        decay = exponents.decay_over(runs.to_cut(level), transposed=True) if level else 1.0
        queries, keys = ((each * decay).astype(dtype) for each in (query, key))
        is_of_level = ones_at(runs.are_parted(level), dtype)
        for_query, for_key = _dot(by_query * is_of_level, keys), _dot(by_key * is_of_level, queries)
        if level and overlaps is not None:
            tw.mma(for_key, overlaps * is_of_level, keys)
        d_query, d_key = d_query + for_query * decay, d_key + for_key * decay
        if level:
            d_exponent = (for_query * query + for_key * key) * decay
            tw.mma(d_log, ones_at(runs.transposed().to_cut(level), dtype), d_exponent.astype(dtype))
    return d_query, d_key
