"""What `tilewright build` compiles."""

from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import Build, compiled, matrix
from tilewright.kernels.fp8_linear.op import plan_forward
from tilewright.kernels.gemm.kernel import gemm


def _product(dtype: DType) -> Binary:
    return compiled(plan_forward, {"x": matrix(dtype), "weight": matrix(dtype), "bias": None}, False, wanted=gemm)


BUILDS = {"fp8_linear": Build(_product)}
