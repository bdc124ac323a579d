"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.sampling.op import sample

_MOST_ROWS = 257  # more need no other kernel


def _samples(usage: Usage) -> Iterator[Any]:
    for vocabulary, rows in product(usage.widths, [count for count in TOKENS if count <= _MOST_ROWS]):
        logits, each = usage.array(rows, vocabulary), usage.array(rows, dtype=dtypes.float32)
        yield sample(logits, temperature=0.0)
        for top_k, top_p in product((None, 50), (None, 0.9)):
            yield sample(logits, top_k=top_k, top_p=top_p)
        yield sample(logits, temperature=each, top_k=usage.array(rows, dtype=dtypes.int32), top_p=each, min_p=each)


REHEARSALS = {"sample": _samples}
