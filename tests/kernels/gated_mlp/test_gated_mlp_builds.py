"""Compiling a gated MLP's kernels with no GPU. It needs no torch, so it runs with NVRTC 12 too."""

import numpy as np
import pytest
from building import BUILDABLE, assert_builds

import tilewright as tw
from tilewright.kernels.gated_mlp.activation_op import activation_backward, gated_activation
from tilewright.kernels.gated_mlp.op import NAMES, mlp_backward, mlp_forward

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:(?s).*has no ")]


@pytest.mark.parametrize("target", BUILDABLE)
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32], ids=str)
@pytest.mark.parametrize(("activation", "fp8"), [("swiglu", False), ("geglu", False), ("geglu", True)])
def test_the_kernels_build(target, dtype, activation, fp8):
    x, weights = np.empty((512, 256), dtype.numpy), tuple(np.empty((3, 256, 256), dtype.numpy))

    def both_passes():
        out, *kept = mlp_forward(x, *weights, activation, fp8, NAMES)
        mlp_backward(out, x, weights, tuple(kept), activation, fp8, NAMES)
        activation_backward(x, out, gated_activation(x, out, activation=activation), activation)

    assert_builds(target, both_passes)
