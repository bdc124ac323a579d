"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.cross_entropy.op import linear_cross_entropy

_VOCABULARY, _HIDDEN = 4096, 256


def _losses(usage: Usage) -> Iterator[Any]:
    weight = usage.learnt(_VOCABULARY, _HIDDEN)
    for tokens in TOKENS:
        x, labels = usage.learnt(tokens, _HIDDEN), usage.array(tokens, dtype=dtypes.int64)
        for items in (None, usage.array(dtype=dtypes.int64)):
            yield linear_cross_entropy(x, weight, labels, num_items_in_batch=items)


REHEARSALS = {"linear_cross_entropy": _losses}
