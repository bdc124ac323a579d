"""Compiling the loss's kernels with no GPU. It needs no torch, so it runs with NVRTC 12 too."""

import numpy as np
import pytest
from building import BUILDABLE, assert_builds

import tilewright as tw
from tilewright.kernels.cross_entropy.op import loss_and_sums

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:(?s).*has no ")]


@pytest.mark.parametrize("target", BUILDABLE)
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32], ids=str)
@pytest.mark.parametrize(
    "terms", [(0.0, None, 0.0), (0.0, 30.0, 0.0), (0.1, 30.0, 0.0)], ids=["plain", "capped", "all"]
)
def test_the_kernels_build(target, dtype, terms):
    x, weight, labels = np.empty((512, 256), dtype.numpy), np.empty((3077, 256), dtype.numpy), np.arange(512)
    assert_builds(target, lambda: loss_and_sums(x, weight, labels, None, (-100, "mean", *terms), ("x", "weight")))
