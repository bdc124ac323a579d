"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.grouped_gemm.op import grouped_matmul

_GROUPS, _SIDE = 8, 512


def _products(usage: Usage) -> Iterator[Any]:
    offsets, b = usage.array(_GROUPS + 1, dtype=dtypes.int32), usage.learnt(_GROUPS, _SIDE, _SIDE)
    for rows in TOKENS:
        for matrices in (b, b.swapaxes(1, 2)):
            yield grouped_matmul(usage.learnt(rows, _SIDE), matrices, offsets)


REHEARSALS = {"grouped_matmul": _products}
