"""What `tilewright build` compiles."""

import numpy as np

from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import Build, compiled, matrix
from tilewright.kernels.grouped_gemm.kernel import grouped_gemm
from tilewright.kernels.grouped_gemm.op import plan_grouped_matmul

_GROUPS = 8


def _product(dtype: DType) -> Binary:
    given = {"a": matrix(dtype), "b": matrix(dtype, batch=(_GROUPS,)), "offsets": np.empty(_GROUPS + 1, np.int32)}
    return compiled(plan_grouped_matmul, given, wanted=grouped_gemm)


BUILDS = {"grouped_matmul": Build(_product)}
