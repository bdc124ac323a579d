"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.linear_attention.op import linear_attention


def _scans(usage: Usage) -> Iterator[Any]:
    for size, tokens in product(usage.head_sizes, TOKENS):
        q, k, v = (usage.learnt(1, 2, tokens, size) for _ in range(3))
        yield linear_attention(q, k, v)
        yield linear_attention(q, k, v, usage.learnt(1, 2, tokens, dtype=dtypes.float32))


REHEARSALS = {"linear_attention": _scans}
