"""Attention's FLOPs as torch counts them: every score of a sequence, whether or not a mask hides it."""

import sys
from math import prod
from typing import Any


def forward_flops(q: Any, k: Any, out: Any, query_offsets: Any = None, key_offsets: Any = None) -> Any:
    return 2 * _scores(k, out, query_offsets, key_offsets) * (q.shape[-1] + out.shape[-1])


def backward_flops(q: Any, k: Any, out: Any, query_offsets: Any = None, key_offsets: Any = None) -> Any:
    """The scores are computed again, and each product has two gradients."""
    return 2 * _scores(k, out, query_offsets, key_offsets) * (3 * q.shape[-1] + 2 * out.shape[-1])


def _scores(k: Any, out: Any, query_offsets: Any, key_offsets: Any) -> Any:
    if query_offsets is None:
        return prod(out.shape[:-1]) * k.shape[-2]
    if query_offsets.is_meta or sys.modules["torch._subclasses.fake_tensor"].is_fake(query_offsets):
        return prod(out.shape[:-1]) * k.shape[0]  # the most that it could be
    lengths = zip(query_offsets.diff().tolist(), key_offsets.diff().tolist(), strict=True)
    return out.shape[1] * sum(queries * keys for queries, keys in lengths)
