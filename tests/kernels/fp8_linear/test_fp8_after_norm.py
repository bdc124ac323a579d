"""The norm that leaves its result in fp8, against the norm and the rounding one after the other."""

import pytest
import torch
from attentions import running_on
from layers import random
from machines import on
from products import slow

from tilewright.kernels.fp8_linear.after_norm import plan_norm_for_fp8
from tilewright.kernels.fp8_linear.op import linear_forward
from tilewright.runtime.planning.running import run_planned


@on("sm_89", "sm_90")
@pytest.mark.parametrize(
    ("shape", "of_residual", "eps"),
    [
        ((130, 136), torch.float32, 0.0),
        pytest.param((300, 1160), None, 1e-5, marks=slow),
        pytest.param((3, 37), torch.bfloat16, 1e-5, marks=slow),
    ],
    ids=str,
)
def test_it_equals_the_two_steps(machine, shape, of_residual, eps):
    device, width = "cuda" if machine.is_gpu else "cpu", shape[1]
    x, scale, weight = (random(*each, seed=i).to(device) for i, each in enumerate((shape, [width], (8, width))))
    residual = of_residual and random(*shape, dtype=of_residual, seed=3).to(device)
    given = {"input": x, "weight": scale, "bias": None, "residual": residual, "seed": None}
    with running_on(machine):
        out, *others = run_planned("norm", plan_norm_for_fp8, given, (False, eps, 0.0, False, width), True)
        product, *transpose = linear_forward(out, weight, None, True)
        assert torch.equal(linear_forward(out, weight, None, False, tuple(others[-4:]))[0], product)
    total = x if residual is None else x + residual
    assert residual is None or torch.equal(others[0], total)
    gain = (total.double().square().mean(1, keepdim=True) + eps).rsqrt()
    torch.testing.assert_close(others[-5].double(), gain, rtol=1e-5, atol=0)
    torch.testing.assert_close(out.double(), total * gain * scale, rtol=2**-8 + 1e-5, atol=0)
    for found, exact in zip(others[-2:], transpose, strict=True):
        assert torch.equal(found.float(), exact.float())
