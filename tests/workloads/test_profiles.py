"""The rival in the benchmark of decoding must be our own kernel, with nothing moved but its signal."""

import numpy as np
import pytest
from machines import random

import tilewright as tw
from tilewright import ops
from tilewright.workloads.profiles import early_matmul

SIGNAL = "griddepcontrol.launch_dependents"


@pytest.mark.parametrize("depth", [256, pytest.param(8192, marks=pytest.mark.exhaustive)])
def test_the_early_product_differs_only_in_who_signals(depth):
    a, b = random((4, depth), np.float16), random((64, depth), np.float16).T
    with tw.simulate("sm_90") as late:
        expected = ops.matmul(a, b)
    with tw.simulate("sm_90") as early:
        np.testing.assert_array_equal(early_matmul(a, b), expected)
    assert early.instructions[SIGNAL] > late.instructions[SIGNAL]
    work = [{name: n for name, n in run.instructions.items() if "griddepcontrol" not in name} for run in (late, early)]
    assert work[0] == work[1]
