"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import Usage
from tilewright.kernels.quantized_gemm.formats import FORMATS
from tilewright.kernels.quantized_gemm.op import quantized_matmul
from tilewright.kernels.quantized_gemm.packing import pack_weights

_SIDE, _GROUP = 512, 128


def _products(form: str, usage: Usage) -> Iterator[Any]:
    """One call has every tile built that another number of rows could pick."""
    groups, scale_type = _SIDE // (FORMATS[form].group or _GROUP), FORMATS[form].scale_type
    codes, scales = usage.array(_SIDE, _SIDE, dtype=dtypes.uint8), usage.array(_SIDE, groups, dtype=scale_type)
    all_zeros = [None, usage.array(_SIDE, groups, dtype=dtypes.uint8)] if form == "int4" else [None]
    for zeros, bias in product(all_zeros, (None, usage.learnt(_SIDE))):
        packed = pack_weights(codes, scales, zeros, format=form, check=False)
        yield quantized_matmul(usage.learnt(_SIDE, _SIDE), packed, bias=bias)


REHEARSALS = {"quantized_matmul" + f"_{form}" * (form != "int4"): partial(_products, form) for form in FORMATS}
