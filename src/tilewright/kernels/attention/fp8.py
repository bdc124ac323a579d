"""The forward pass in fp8. Tensor cores take its values only with the keys contiguous, so they are transposed."""

from math import ceil, nan
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.online_softmax import OnlineSoftmax
from tilewright.kernels.attention.query_tiles import QueryTile
from tilewright.kernels.attention.scores import LEAST_PLAIN_SCALE
from tilewright.kernels.attention.tile_scheduler import TileScheduler
from tilewright.kernels.attention.varlen import Batch
from tilewright.kernels.common.types import Index

WEIGHT_BITS = 8  # the largest weight is 2 ** 8, near e4m3's largest number, so that few underflow


class Scales(NamedTuple):
    """Numbers, or `[batch, heads]` by the heads of `q` for the first, and of `k` for the others."""

    q: tw.Tensor | tw.Value
    k: tw.Tensor | tw.Value
    v: tw.Tensor | tw.Value

    def of(self, sequence: Index, head: Index, key_head: Index, scale: tw.Value) -> tuple[tw.Value, tw.Value]:
        """That of the scores, with `scale` in it, and that of the sums."""
        q, k, v = (
            each[tw.minimum(tw.maximum(sequence, 0), each.shape[0] - 1), at] if isinstance(each, tw.Tensor) else each
            for each, at in zip(self, (head, key_head, key_head), strict=True)
        )
        of_scores = tw.where(q * k < 0, nan, tw.maximum(abs(scale) * q * k, LEAST_PLAIN_SCALE))
        return tw.where(scale < 0, -of_scores, of_scores), v


def _in_operand_order(x: tw.Value) -> tw.Value:
    """A thread has two neighbouring scores, and the MMA takes four. With the keys in this order, no weight moves."""
    half = x.shape[1] // 2
    (a, b), (c, d) = tw.deinterleave(x[:, :half]), tw.deinterleave(x[:, half:])
    return tw.interleave(tw.interleave(a, c), tw.interleave(b, d))


@tw.kernel(warps=4, blocks_per_sm=3)
def transpose_values(v: tw.Tensor, transposed: tw.Tensor, batch: Batch, *, n: int, width: int) -> None:
    """To `[batch, heads, tile, width, n]`, where each sequence starts a new tile."""
    scheduler, staged = TileScheduler(v, batch.key_offsets, n), tw.shared((n, width), v.dtype)
    for number, head, place in tw.tasks(scheduler.tasks(v.shape[1]), band=1):
        sequence, j = scheduler.find(number, place)
        keys = batch.keys(v, sequence)
        if j * n < keys.length:
            tw.copy(staged, keys.of(v, head).tile((n, width), (j, 0)))
            tw.sync()
            values = _in_operand_order(tw.load(staged.T, like=tw.accumulator((width, n))))
            tw.store(transposed.tile((width, n), (*keys.padded(head, n, j), 0, 0)), values)
            tw.sync()


def _values_at(tile: QueryTile, key_head: Index, step: tw.Value) -> tw.GlobalTile:
    n, width = tile.tiling.n, tile.tiling.width
    return tile.v.tile((width, n), (*tile.scoring.keys.padded(key_head, n, tile.key_tile(step)), 0, 0))


def _add_product(total: tw.Accumulator, factor: tw.Value, rounded: tw.Value, values: tw.SharedTile) -> None:
    """The tensor cores' own sums have 13 bits, so they sum only one step."""
    (m, width), n = total.shape, values.shape[1]
    widest = 128 if tw.warp_count() <= 8 or width % 64 else 64  # that has registers beside the total
    side = width // ceil(width / widest)
    for column in range(width // side):
        part = total.tile((m, side), (0, column))
        part.set(part * factor + tw.dot(rounded, values.tile((side, n), (column, 0)).T))


def shared_ones(n: int) -> tw.SharedTile:
    """A product with these adds up each row's weights, which spares the warps a sixth of their instructions."""
    ones = tw.shared((8, n), tw.float8_e4m3fn)
    tw.store(ones, tw.full(ones.shape, 1.0).astype(ones.dtype))
    tw.sync()
    return ones


def attend_in_fp8(total: tw.Accumulator, tile: QueryTile, key_head: Index, ones: tw.SharedTile | None) -> OnlineSoftmax:
    """As `attend`, for transposed values. The sums are `2 ** WEIGHT_BITS` times too large."""
    queries = tile.stream_queries()
    pairs = tw.stream(
        lambda step: (tile.keys_at(step), _values_at(tile, key_head, step)), tile.steps, stages=tile.stages
    )
    query, softmax = tile.take_queries(queries), OnlineSoftmax()
    summed: Any = 0.0
    for step, (key, value) in enumerate(pairs):
        scores = tile.scores(tw.dot(query, key.T), step)
        softmax, weights, factor = softmax.step(scores, tile.exponent, slack=0, lift=WEIGHT_BITS)
        rounded = _in_operand_order(tile.after_dropout(weights, step)).astype(tw.float8_e4m3fn)
        more = None if ones is None else tw.dot(rounded, ones.T)
        _add_product(total, factor, rounded, value)
        if more is not None:
            summed = summed * factor + more
    tile.release_queries(queries)
    of_rows = softmax.total if ones is None else summed.max(1, keepdims=True)  # its columns are alike
    return softmax._replace(total=of_rows * 2.0**-WEIGHT_BITS)
