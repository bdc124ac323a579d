"""What `tilewright build` compiles."""

from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import SIDE, Build, compiled, matrix
from tilewright.kernels.quantized_gemm.formats import FORMATS
from tilewright.kernels.quantized_gemm.kernel import quantized_gemm
from tilewright.kernels.quantized_gemm.op import plan_quantized_matmul
from tilewright.kernels.quantized_gemm.packed_views import ARRAYS, Description


def _product(form: str, dtype: DType = dtypes.bfloat16) -> Binary:
    scale_type = FORMATS[form].scale_type or dtype
    description = Description(form, scale_type.name, None, SIDE, SIDE, FORMATS[form].group or 128)
    held = (spec and np.empty(spec.shape, spec.dtype.numpy) for spec in description.specs(has_order=False))
    given = {"x": matrix(dtype), "bias": None} | dict(zip(ARRAYS, held, strict=True))
    return compiled(plan_quantized_matmul, given, tuple(description), False, wanted=quantized_gemm)


_BY_FORMAT = {form: partial(_product, form) for form in FORMATS}
BUILDS = {"quantized_matmul": Build(partial(_product, "int4"), "bf16", _BY_FORMAT)}
