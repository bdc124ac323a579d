"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import Usage
from tilewright.kernels.paged_attention.append_op import append_paged_kv
from tilewright.kernels.paged_attention.op import paged_attention

_PAGE_SIZE, _SEQUENCES = 16, 2


def _steps(usage: Usage) -> Iterator[tuple[Any, tuple[Any, ...], Any]]:
    """The new tokens, the cache with its tables, and the offsets. A short table's sequences are never cut."""
    for size, pages, has_offsets in product(usage.head_sizes, (2, 1024), (False, True)):
        cache, lengths = usage.array(2, _PAGE_SIZE, 2, size), usage.array(_SEQUENCES, dtype=dtypes.int32)
        offsets = usage.array(_SEQUENCES + 1, dtype=dtypes.int32) if has_offsets else None
        table = usage.array(_SEQUENCES, pages, dtype=dtypes.int32)
        yield usage.array(_SEQUENCES, 8, size), (cache, usage.array(*cache.shape), table, lengths), offsets


def _attentions(usage: Usage) -> Iterator[Any]:
    for q, cache, offsets in _steps(usage):
        yield paged_attention(q, *cache, query_offsets=offsets)


def _appends(usage: Usage) -> Iterator[Any]:
    for q, cache, offsets in _steps(usage):
        k, angles = q[:, :2], usage.array(8, q.shape[2] // 2, dtype=dtypes.float32)
        append_paged_kv(k, k, *cache, query_offsets=offsets)
        yield append_paged_kv(k, k, *cache, query_offsets=offsets, cos=angles, sin=angles, q=q)


REHEARSALS = {"paged_attention": _attentions, "append_paged_kv": _appends}
