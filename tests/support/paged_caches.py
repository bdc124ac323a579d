"""Paged caches whose unused slots hold NaN, and attention over them in float64."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from machines import random

from tilewright import ops


@dataclass
class Served:
    q: np.ndarray
    k_cache: np.ndarray
    v_cache: np.ndarray
    table: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray | None

    def run(self, machine, **options):
        arrays = self.q, self.k_cache, self.v_cache, self.table, self.lengths
        return machine(ops.paged_attention, *arrays, query_offsets=self.offsets, **options)

    def slots(self, sequence, positions):
        page_size = self.k_cache.shape[1]
        return self.table[sequence, positions // page_size], positions % page_size

    def exact(self, scale=None, window=None, sinks=None, softcap=None, k_scale=1, v_scale=1):
        """The output and the log-sum-exp."""
        tokens, heads, depth = self.q.shape
        group, offsets = heads // self.k_cache.shape[2], range(tokens + 1) if self.offsets is None else self.offsets
        sinks = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
        out, lse = np.zeros((tokens, heads, self.v_cache.shape[3])), np.tile(sinks, (tokens, 1))
        for sequence, length in enumerate(self.lengths):
            for token in range(offsets[sequence], offsets[sequence + 1]):
                stop = length - (offsets[sequence + 1] - 1 - token)
                if stop <= 0:
                    continue
                seen = self.slots(sequence, np.arange(0 if window is None else max(stop - 1 - window, 0), stop))
                k, v = (
                    (cache[seen].astype(np.float64) * np.reshape(factor, (-1, 1))).repeat(group, 1)
                    for cache, factor in ((self.k_cache, k_scale), (self.v_cache, v_scale))
                )
                scores = np.einsum("hd,nhd->hn", self.q[token].astype(np.float64), k)
                scores *= depth**-0.5 if scale is None else scale
                scores = softcap * np.tanh(scores / softcap) if softcap else scores
                lse[token] = np.logaddexp(np.logaddexp.reduce(scores, 1), sinks)
                out[token] = np.einsum("hn,nhd->hd", np.exp(scores - lse[token, :, None]), v)
        return out, lse

    def check(self, machine, **options):
        out, lse = self.run(machine, return_lse=True, **options)
        options.pop("batch_invariant", None)
        expected, expected_lse = self.exact(**options)
        tolerance = 2e-3 if self.q.dtype == np.float16 else 1.5e-2
        np.testing.assert_allclose(out.astype(np.float64), expected, atol=tolerance * np.abs(expected).max(initial=0))
        np.testing.assert_allclose(lse, expected_lse, atol=2e-3, rtol=1e-4)
        return out


def served(
    lengths, queries=None, *, heads=(4, 2), sizes=(64, 64), page_size=16, dtype=np.float16, cache_dtype=None,
    heads_first=False, is_latent=False, window=None, room=None, index_type=np.int32,
):  # fmt: skip
    """Pages are shuffled. Entries of the table that no query needs are -1."""
    counts, queries_each = [-(-length // page_size) for length in lengths], queries or [1] * len(lengths)
    pages, width = sum(counts) + 1, max(counts, default=0) if room is None else -(-room // page_size)
    shape = (pages, heads[1], page_size) if heads_first else (pages, page_size, heads[1])
    k, v = (np.full((*shape, size), np.nan, cache_dtype or dtype) for size in sizes)
    k, v = (x.swapaxes(1, 2) if heads_first else x for x in (k, k[..., : sizes[1]] if is_latent else v))
    offsets = np.array([0, *accumulate(queries_each)], index_type)
    table, order = np.full((len(lengths), width), -1, index_type), iter(np.random.default_rng(0).permutation(pages))
    q = random((offsets[-1], heads[0], sizes[0]), dtype, 1)
    case = Served(q, k, v, table, np.array(lengths, index_type), offsets if queries else None)
    for sequence, length in enumerate(lengths):
        first = 0 if window is None else max(length - queries_each[sequence] - window, 0)
        for entry in range(first // page_size, counts[sequence]):
            table[sequence, entry] = next(order)
        slots = case.slots(sequence, np.arange(first, length))
        for number, cache in enumerate((v, k)):
            cache[slots] = random((length - first, *cache.shape[2:]), cache.dtype, 2 + 2 * sequence + number)
    return case
