"""What `tilewright build` compiles."""

from functools import partial

import numpy as np

from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import SIDE, Build, compiled, matrix
from tilewright.kernels.sampling.kernel import draw_tokens
from tilewright.kernels.sampling.plans import plan_sample
from tilewright.kernels.sampling.summaries import summarise
from tilewright.runtime.kernel import Kernel

_VOCABULARY = 128256


def _built(kernel: Kernel, dtype: DType) -> Binary:
    """With every setting as a tensor, as a server has them."""
    given = {"logits": matrix(dtype, _VOCABULARY), "top_k": np.empty(SIDE, np.int32), "seed": np.empty(1, np.int64)}
    given |= {name: np.empty(SIDE, np.float32) for name in ("temperature", "top_p", "min_p")}
    return compiled(plan_sample, given, wanted=kernel)


BUILDS = {"sample": Build(partial(_built, draw_tokens)), "sample_summary": Build(partial(_built, summarise))}
