"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.delta_rule.op import gated_delta_rule


def _scans(usage: Usage) -> Iterator[Any]:
    for size, tokens in product(usage.head_sizes, TOKENS):
        q, k, v = (usage.learnt(1, 2, tokens, size) for _ in range(3))
        log_decay, beta = usage.learnt(1, 2, tokens, dtype=dtypes.float32), usage.learnt(1, 2, tokens)
        yield gated_delta_rule(q, k, v, log_decay, beta)


REHEARSALS = {"gated_delta_rule": _scans}
