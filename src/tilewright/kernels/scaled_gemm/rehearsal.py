"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.quantize.op import quantize
from tilewright.kernels.scaled_gemm.op import scaled_matmul

_GROUPS: tuple[Any, ...] = ("tensor", "tensor"), ("row", "row"), ((1, 128), (128, 128))


def _products(usage: Usage) -> Iterator[Any]:
    """Of e4m3, to the type that is asked for."""
    for tokens, (of_x, of_w) in product(TOKENS, _GROUPS):
        x, x_scales = quantize(usage.array(tokens, 512), per=of_x)
        w, w_scales = quantize(usage.array(512, 512), per=of_w)
        yield scaled_matmul(x, w.T, x_scales, w_scales.T, out_dtype=usage.dtype)


REHEARSALS = {"scaled_matmul": _products}
