"""The rival in the benchmark of decoding must be our own kernel, with nothing moved but its signal."""

import numpy as np
import pytest
from machines import random

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm import plans
from tilewright.kernels.gemm.configs import configs_for
from tilewright.kernels.gemm.costs import Choice
from tilewright.targets import as_target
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


def test_the_early_product_takes_a_tile_that_places_its_own_wait(monkeypatch):
    config = next(each for each in configs_for(as_target(90), tw.float16) if each.keywords().get("prefetched"))
    monkeypatch.setattr(plans, "pick", lambda *_: Choice(config, 1))
    a, b = random((4, 256), np.float16), random((16, 256), np.float16).T
    with tw.simulate("sm_90"):
        np.testing.assert_array_equal(early_matmul(a, b), ops.matmul(a, b))
