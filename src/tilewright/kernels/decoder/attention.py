"""Attention for one new token of each sequence. A block takes a key head, or a split of a long one's keys."""

from math import inf

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E, Index, place_of
from tilewright.kernels.decoder.configs import ROWS, WARPS, padded_head_size
from tilewright.kernels.decoder.progress import Done, Step


def attend(step: Step, layer: Index) -> None:
    request, shape, config = step.request, step.shape, step.config
    keys, heads = config.tile_bytes // (2 * padded_head_size(shape)), step.batch * shape.key_heads
    finished = tw.counter(count=request.cache.shape[0] * heads)
    # The last blocks come first, since they had the fewest tiles of the product before.
    for task in range(tw.block_count() - 1 - tw.block_index(), heads * config.most_splits, tw.block_count()):
        split, sequence, head = place_of(task, (config.most_splits, step.batch, shape.key_heads))
        position = request.starts[sequence] + step.number
        oldest = tw.maximum(position - step.model.windows[layer] + 1, 0)
        first, end = oldest // keys, position // keys + 1
        each = tw.maximum(tw.cdiv(end - first, config.most_splits), config.least_split_tiles)
        splits, first = tw.cdiv(end - first, each), first + split * each
        if split < splits:
            tiles = first, tw.minimum(end - first, each)
            out, weight = _online_softmax(step, layer, sequence, head, tiles, keys, (oldest, position))
            if splits == 1:
                _finish(step, sequence, head, out)
            else:
                for tensor, part in ((request.split_outputs, out), (request.split_weights, weight)):
                    tw.store(tensor.tile(part.shape, (sequence, head, split, 0, 0)), part)
                if finished[layer * heads + sequence * shape.key_heads + head].take_ticket() == splits - 1:
                    _finish(step, sequence, head, _merged(step, sequence, head, splits))


def _new_token(step: Step, layer: Index, sequence: Index, head: Index, position: Index) -> tw.SharedTile:
    """Its queries for that key head, one to a row, and under them its key and its value."""
    request, shape, size, half = step.request, step.shape, step.shape.head_size, step.shape.head_size // 2
    token = tw.shared((tw.cdiv(shape.group + 2, ROWS) * ROWS, padded_head_size(shape)), request.cache.dtype)
    row, column = tw.indices(tw.zeros(token.shape))
    is_turned, after_queries = row <= shape.group, row - shape.group
    source = tw.where(after_queries < 0, head * shape.group + row, shape.heads + after_queries * shape.key_heads + head)
    pair = column, tw.where(column < half, column + half, column - half)
    cos, sin = (table[position][column % half] for table in (request.cos, request.sin))
    norms = step.model.qk_norms
    weights = [norms[layer][tw.maximum(after_queries + 1, 0), each] if norms else 1.0 for each in pair]
    step.wait(Done.QKV + head, (layer + 1) * ((shape.group + 2) * size // ROWS))  # for this head's tiles alone
    exists = (after_queries < 2) & (column < size)
    x, partner = (request.qkv[sequence][tw.where(exists, source * size + each, -1)].astype(tw.float32) for each in pair)
    turned = x * weights[0] * cos + partner * weights[1] * tw.where(column < half, -sin, sin)
    if norms:
        turned *= tw.rsqrt((x * x).sum(1, keepdims=True) / size + shape.eps)
    tw.store(token, tw.where(is_turned, turned, x).astype(token.dtype))
    tw.sync()
    return token


def _online_softmax(
    step: Step,
    layer: Index,
    sequence: Index,
    head: Index,
    tiles: tuple[Index, Index],
    keys: int,
    seen: tuple[Index, Index],
) -> tuple[tw.Value, tw.Value]:
    """Over `tiles[1]` tiles of keys from `tiles[0]` on. Gives the output, and its log-sum-exp."""
    shape, cache, (first, count), (oldest, position) = step.shape, step.request.cache[layer, sequence], tiles, seen
    width, scale = padded_head_size(shape), shape.head_size**-0.5 * LOG2_E

    def load(number: tw.Value) -> tw.GlobalTile:
        return cache.tile((keys, width), (2 * head + number % 2, first + number // 2, 0), evict="first")

    # The old tokens load early. The new one joins its tile when that has come, and only then goes to the cache.
    stream = tw.stream(load, 2 * count, ring=step.ring, early=True)
    token = _new_token(step, layer, sequence, head, position)

    def take(tile: Index, kind: int) -> tw.SharedTile:
        taken, column = stream.take(), tw.thread_index()
        if tile == position // keys:
            if column < shape.head_size:
                taken[position % keys, column] = cache[2 * head + kind, position, column] = token[
                    shape.group + kind, column
                ]
            tw.sync()
        return taken

    total, weights = tw.accumulator(token.shape, warps=(1, WARPS)), tw.shared((token.shape[0], keys), token.dtype)
    top, sums = -inf, 0.0
    for tile in range(first, first + count):
        scores = tw.dot(token, take(tile, 0).T, warps=(1, WARPS)) * scale
        stream.release()
        key = tile * keys + tw.indices(scores)[1]
        scores = tw.where((key >= oldest) & (key <= position), scores, -inf)
        before, top = top, scores.max(1, keepdims=True, initial=top)  # it syncs, so the last weights have been read
        shares, kept = tw.exp2(scores - top, fast=True), tw.exp2(before - top, fast=True)
        tw.store(weights, shares.astype(token.dtype))
        sums = sums * kept + shares
        total *= kept
        tw.sync()
        tw.mma(total, weights, take(tile, 1))
        stream.release()
    whole = sums.sum(1, keepdims=True)
    return total / whole, top + tw.log2(whole)


def _merged(step: Step, sequence: Index, head: Index, splits: Index) -> tw.Value:
    """By the last block to come, and in the splits' order. The loop is unrolled, so that its loads overlap."""
    request, like = step.request, tw.zeros((1 << (step.shape.group - 1).bit_length(), padded_head_size(step.shape)))
    places = [(sequence, head, tw.minimum(split, splits - 1), 0, 0) for split in range(step.config.most_splits)]
    outputs = [tw.load(request.split_outputs.tile(like.shape, place)) for place in places]
    logs = [tw.load(request.split_weights.tile((like.shape[0], 1), place), like=like) for place in places]
    top = max(logs)
    weights = [tw.where(split < splits, tw.exp2(log - top, fast=True), 0.0) for split, log in enumerate(logs)]
    return sum(weight * out for weight, out in zip(weights, outputs, strict=True)) / sum(weights)


def _finish(step: Step, sequence: Index, head: Index, out: tw.Value) -> None:
    (row, column), group, size = tw.indices(out), step.shape.group, step.shape.head_size
    place = tw.where((row < group) & (column < size), (head * group + row) * size + column, -1)
    step.request.attended[sequence][place] = out
    step.signal(Done.ATTENTION)
