"""What `tilewright build` compiles."""

import numpy as np

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import SIDE, Build, compiled, matrix
from tilewright.kernels.grouped_gemm.kernel import grouped_gemm
from tilewright.kernels.moe.op import NAMES, plan_moe, settings_of

_EXPERTS, _TOP = 8, 2


def _first_product(dtype: DType) -> Binary:
    matrices = matrix(dtype, batch=(_EXPERTS,)), np.empty((_EXPERTS, SIDE, SIDE // 2), dtype.numpy)
    tensors = matrix(dtype), *matrices, matrix(dtypes.int32, _TOP), matrix(dtype, _TOP), None, None
    given, settings = dict(zip(NAMES, tensors, strict=True)), settings_of("swiglu", False, None, None)
    return compiled(plan_moe, given, settings, False, wanted=grouped_gemm)


BUILDS = {"moe": Build(_first_product)}
