"""What `tilewright build` compiles."""

import numpy as np

from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import SIDE, Build, compiled, matrix
from tilewright.kernels.cross_entropy.configs import LEAST_CHUNK
from tilewright.kernels.cross_entropy.plans import Settings, plan_chunk
from tilewright.kernels.gemm.kernel import gemm


def _logits_product(dtype: DType) -> Binary:
    floats = np.empty(SIDE, np.float32)
    given = {"x": matrix(dtype), "weight": matrix(dtype), "d_x": matrix(dtype), "weights": None, "scales": floats}
    given |= {"columns": floats.view(np.int32), "label_logits": floats, "losses": floats}
    return compiled(plan_chunk, given, Settings(-100, "mean", 0.0, None, 0.0), 0, LEAST_CHUNK, wanted=gemm)


BUILDS = {"linear_cross_entropy": Build(_logits_product)}
