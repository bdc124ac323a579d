"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import Usage
from tilewright.kernels.gemm.op import matmul

_SIDE = 256


def _products(usage: Usage) -> Iterator[Any]:
    x, w = usage.learnt(_SIDE, _SIDE), usage.learnt(_SIDE, _SIDE)
    yield matmul(x, w)
    yield (result := matmul(x, w.T))
    yield matmul(x, w.T, bias=usage.learnt(_SIDE, dtype=dtypes.as_dtype(result.dtype)))


REHEARSALS = {"matmul": _products}
