"""Compiling the kernels of `fp8_linear` with no GPU. It needs no torch, so it runs with NVRTC 12 too."""

import numpy as np
import pytest
from building import BUILDABLE, assert_builds

import tilewright as tw
from tilewright.kernels.fp8_linear.after_norm import plan_norm_for_fp8
from tilewright.kernels.fp8_linear.op import linear_backward, linear_forward
from tilewright.runtime.planning.running import run_planned

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:(?s).*has no ")]


@pytest.mark.parametrize("target", BUILDABLE)
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32], ids=str)
def test_the_kernels_build(target, dtype):
    x, weight = np.empty((512, 256), dtype.numpy), np.empty((256, 256), dtype.numpy)

    def both_passes():
        out, *kept = linear_forward(x, weight, np.empty(256, dtype.numpy), True)
        linear_backward(out, weight, tuple(kept), ("x", "weight"))
        for residual in (None, np.empty(x.shape, np.float32)):
            given = {"input": x, "weight": weight[0], "bias": None, "residual": residual, "seed": None}
            run_planned("norm", plan_norm_for_fp8, given, (False, 1e-5, 0.0, False, 256), True)

    assert_builds(target, both_passes)
