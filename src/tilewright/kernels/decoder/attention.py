"""Attention for one new token of each sequence. A block takes a key head, or a split of a long one's keys."""

from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import add, mul

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E, Index, place_of
from tilewright.kernels.decoder.configs import ROWS, WARPS
from tilewright.kernels.decoder.progress import Done, Step


def attend(step: Step, layer: Index) -> None:
    request, config, heads = step.request, step.config, step.batch * step.shape.key_heads
    finished = tw.counter(count=request.cache.shape[0] * heads)
    # The last blocks come first, since they had the fewest tiles of the product before.
    for task in range(tw.block_count() - 1 - tw.block_index(), heads * config.most_splits, tw.block_count()):
        split, sequence, number = place_of(task, (config.most_splits, step.batch, step.shape.key_heads))
        position = request.starts[sequence] + step.number
        head = KeyHead(step, layer, sequence, number, max(position - step.model.windows[layer] + 1, 0), position)
        first, end = head.oldest // config.keys, position // config.keys + 1
        each = max(tw.cdiv(end - first, config.most_splits), config.least_split_tiles)
        splits, first = tw.cdiv(end - first, each), first + split * each
        if split < splits:
            out, log_weight = head.online_softmax(first, min(end - first, each))
            if splits == 1:
                head.finish(out)
            else:
                for tensor, part in ((request.split_outputs, out), (request.split_weights, log_weight)):
                    tw.store(tensor.tile(part.shape, (sequence, number, split, 0, 0)), part)
                if finished[layer * heads + task % heads].take_ticket() == splits - 1:
                    head.finish(head.merged(splits))


@dataclass(frozen=True)
class KeyHead:
    step: Step
    layer: Index
    sequence: Index
    number: Index
    oldest: Index  # of the positions that the new token sees
    position: Index

    def new_token(self) -> tw.SharedTile:
        """Its queries, one to a row, and under them its key and its value; after their norms and rotary."""
        step, request, shape, size = self.step, self.step.request, self.step.shape, self.step.shape.head_size
        token = tw.shared((tw.cdiv(shape.group + 2, ROWS) * ROWS, step.config.head_width), request.cache.dtype)
        row, column = tw.indices(tw.zeros(token.shape))
        kind, is_low = row - shape.group, column < size // 2  # a query's is negative, the key's 0 and the value's 1
        head = tw.where(kind < 0, self.number * shape.group + row, shape.heads + kind * shape.key_heads + self.number)
        pair, norms = (column, tw.where(is_low, column + size // 2, column - size // 2)), step.model.qk_norms
        cos, sin = (table[self.position][column % (size // 2)] for table in (request.cos, request.sin))
        weights = [norms[self.layer][tw.maximum(kind + 1, 0), each] if norms else 1.0 for each in pair]
        step.wait(Done.QKV, (self.layer + 1) * (shape.projected // ROWS))
        places = (tw.where((kind < 2) & (column < size), head * size + each, -1) for each in pair)
        x, partner = (request.qkv[self.sequence][place].astype(tw.float32) for place in places)
        turned = x * weights[0] * cos + partner * weights[1] * tw.where(is_low, -sin, sin)
        if norms:
            turned *= tw.rsqrt((x * x).sum(1, keepdims=True) / size + shape.eps)
        tw.store(token, tw.where(kind == 1, x, turned).astype(token.dtype))
        tw.sync()
        return token

    def online_softmax(self, first: Index, count: Index) -> tuple[tw.Value, tw.Value]:
        """Over those tiles of keys. Gives the output, and its log-sum-exp."""
        shape, keys = self.step.shape, self.step.config.keys
        cache: tw.Tensor = self.step.request.cache[self.layer, :, self.sequence]

        def load(number: tw.Value) -> tw.GlobalTile:
            place = 2 * self.number + number % 2, first + number // 2, 0
            return cache.tile((keys, self.step.config.head_width), place, evict="first")

        # The old tokens load early. The new one joins its tile when that has come, and only then goes to the cache.
        stream = tw.stream(load, 2 * count, ring=self.step.ring, early=True)
        token = self.new_token()

        def take(tile: Index, kind: int) -> tw.SharedTile:
            taken: tw.SharedTile = stream.take()
            if tile == self.position // keys:
                if (column := tw.thread_index()) < shape.head_size:
                    new = taken[self.position % keys, column] = token[shape.group + kind, column]
                    cache[2 * self.number + kind, self.position, column] = new
                tw.sync()
            return taken

        total, sums = (tw.accumulator((token.shape[0], side), warps=(1, WARPS)) for side in (token.shape[1], keys))
        top, weights = tw.full((token.shape[0], 1), -inf, like=sums), tw.shared(sums.shape, token.dtype)
        for tile in range(first, first + count):
            scores = tw.dot(token, take(tile, 0).T, warps=(1, WARPS)) * (shape.head_size**-0.5 * LOG2_E)
            stream.release()
            key = tile * keys + tw.indices(scores)[1]
            scores = tw.where((key >= self.oldest) & (key <= self.position), scores, -inf)
            before, top = top, scores.max(1, keepdims=True, initial=top)  # it syncs, so the last weights have been read
            shares, kept = tw.exp2(scores - top, fast=True), tw.exp2(before - top, fast=True)
            tw.store(weights, shares.astype(token.dtype))
            sums.set(sums * kept + shares)
            total *= kept
            tw.sync()
            tw.mma(total, weights, take(tile, 1))
            stream.release()
        whole = sums.sum(1, keepdims=True)
        return total * tw.reciprocal(whole, fast=True), top + tw.log2(whole, fast=True)

    def merged(self, splits: Index) -> tw.Value:
        """By the last block to come, and in the splits' order. It is unrolled, so that the loads overlap."""
        request, config = self.step.request, self.step.config
        like = tw.zeros((1 << (self.step.shape.group - 1).bit_length(), config.head_width))
        places = [(self.sequence, self.number, min(split, splits - 1), 0, 0) for split in range(config.most_splits)]
        outputs = [tw.load(request.split_outputs.tile(like.shape, place), like=like) for place in places]
        logs = [tw.load(request.split_weights.tile((like.shape[0], 1), place), like=like) for place in places]
        top = reduce(tw.maximum, logs)
        weights = [tw.where(split < splits, tw.exp2(log - top, fast=True), 0.0) for split, log in enumerate(logs)]
        total: tw.Value = reduce(add, map(mul, weights, outputs))
        return total * tw.reciprocal(reduce(add, weights), fast=True)

    def finish(self, out: tw.Value) -> None:
        (row, column), group, size = tw.indices(out), self.step.shape.group, self.step.shape.head_size
        place = tw.where((row < group) & (column < size), (self.number * group + row) * size + column, -1)
        self.step.request.attended[self.sequence][place] = out
        self.step.signal(Done.ATTENTION)
