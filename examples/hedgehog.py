"""Hedgehog: linear attention on learnt features, for the keys that have left a sliding window of softmax attention.

The features of x are softmax(x @ map) and softmax(-x @ map), with a map for each head's queries and one for its keys.
The latest 64 keys have the weights `gate * exp(score - their greatest)`, and one sum normalises both kinds. It is all
one kernel, with no backward pass. On a GPU this checks and times it against the masked square of weights in torch;
without one it checks a small case in the simulator.
"""

import math

import torch
from running_sums import RunningSums
from timing import check_and_time

import tilewright as tw

WINDOW = 64  # counts the token itself, and is also the chunk


def softmax(x):
    powers = tw.exp2((x - x.max(1, keepdims=True)) * math.log2(math.e), fast=True)
    return powers * (1 / powers.sum(1, keepdims=True))


def features(x, feature_map):
    mapped = tw.dot(x, feature_map)
    return tw.concatenate([softmax(mapped), softmax(-mapped)], 1)


@tw.kernel(warps=4)
def attend(q, k, v, query_maps, key_maps, gates, out, *, size, mapped, width):
    maps, sums = [tw.shared((size, mapped), v.dtype) for _ in range(2)], RunningSums(WINDOW, 2 * mapped, width, v.dtype)
    for batch, head, j in tw.tasks((*v.shape[:2], tw.cdiv(v.shape[3], width))):

        def tokens(step):
            keys = [k.tile((WINDOW, size), (batch, head, i, 0)) for i in (step, step - 1)]
            values = [v.tile((WINDOW, width), (batch, head, i, j)) for i in (step, step - 1)]
            return q.tile((WINDOW, size), (batch, head, step, 0)), *keys, *values

        for tile, source in zip(maps, (query_maps, key_maps), strict=True):
            tw.copy(tile, source.tile(tile.shape, (head, 0, 0)))
        tw.sync()
        sums.clear()
        gate = gates[head].astype(tw.float32)
        chunks = tw.stream(tokens, tw.cdiv(v.shape[2], WINDOW))
        for step, (query, key, old_key, value, old_value) in enumerate(chunks):
            sums.begin_step(tw.where(step > 0, features(old_key, maps[1]), 0).astype(v.dtype))
            query_features = features(query, maps[0]).astype(v.dtype)
            total, weight = sums.read(query_features)

            # A window is this chunk up to the diagonal and the last chunk past it, so its scores fill one square.
            scores = tw.dot(query, key.T)
            row, column = tw.indices(scores)
            is_new = column <= row
            scores = tw.where(is_new, scores, tw.where(step > 0, tw.dot(query, old_key.T), -math.inf))
            near = gate * tw.exp2((scores - scores.max(1, keepdims=True)) * (size**-0.5 * math.log2(math.e)), fast=True)
            far = tw.tril(tw.dot(query_features, sums.keys.T))  # the rest of the last chunk
            weight += (near + far).sum(1, keepdims=True)
            tw.mma(total, tw.tril(near).astype(v.dtype), value)
            tw.mma(total, tw.where(is_new, far, near).astype(v.dtype), old_value)
            sums.add(old_value)
            total *= 1 / weight
            tw.store(out.tile(total.shape, (batch, head, step, j)), total.astype(out.dtype))
        tw.sync()  # before the next head's maps


def hedgehog(q, k, v, query_maps, key_maps, gates, width=64):
    """Tokens are [batch, heads, length, size], the maps [heads, size, a multiple of 32], the positive gates [heads].

    A block has `width` columns of a head's values; Turing fits 32.
    """
    (_, heads, _, size), mapped = q.shape, key_maps.shape[2]
    shapes = [tuple(x.shape) for x in (k, v[..., 0], query_maps, key_maps, gates)]
    if shapes != (wanted := [tuple(q.shape), tuple(q.shape[:3]), *[(heads, size, mapped)] * 2, (heads,)]):
        raise ValueError(f"k, the first three axes of v, the maps and the gates have shapes {shapes}, not {wanted}.")
    out = torch.empty_like(v)
    attend(q, k, v, query_maps, key_maps, gates, out, size=size, mapped=mapped, width=width)
    return out


def in_torch(q, k, v, query_maps, key_maps, gates):
    of_q, of_k = (torch.cat([x.softmax(-1), (-x).softmax(-1)], -1) for x in (q @ query_maps, k @ key_maps))
    seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril().triu(1 - WINDOW)
    scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(~seen, -math.inf)
    weights = gates[:, None, None] * (scores - scores.amax(-1, keepdim=True)).exp() + (of_q @ of_k.mT).tril(-WINDOW)
    return weights @ v / weights.sum(-1, keepdim=True)


def check(device, dtype, batch, heads, length, size, width=64):
    """Gives the error of the last sequence, and the two calls to time."""
    tokens = torch.randn(3, batch, heads, length, size, device=device).to(dtype)
    maps = (torch.randn(2, heads, size, size // 2, device=device) * size**-0.5).to(dtype)
    learnt = *maps, torch.randn(heads, device=device).sigmoid().to(dtype)
    exact = in_torch(*tokens[:, -1:].double(), *(each.double() for each in learnt))
    error = ((hedgehog(*tokens, *learnt, width)[-1:] - exact).norm() / exact.norm()).item()
    assert error < torch.finfo(dtype).eps, error
    return error, (lambda: hedgehog(*tokens, *learnt, width), lambda: in_torch(*tokens, *learnt))


def main():
    check_and_time(check, simulated_length=200)


if __name__ == "__main__":
    main()
