"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.attention.op import attention


def _attentions(usage: Usage) -> Iterator[Any]:
    for size, tokens, is_causal, group in product(usage.head_sizes, TOKENS, (False, True), {2, 2 - usage.trains}):
        q, k, v = (usage.learnt(1, heads, tokens, size) for heads in (2 * group, 2, 2))
        yield attention(q, k, v, is_causal=is_causal, enable_gqa=True)


REHEARSALS = {"attention": _attentions}
