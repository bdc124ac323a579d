"""Compiling the delta rule with no GPU. It needs no torch, so it runs with NVRTC 12 too."""

import numpy as np
import pytest
from building import compiled, launched

import tilewright as tw
from tilewright.cuda import nvrtc
from tilewright.kernels.delta_rule.op import gated_delta_rule_backward, gated_delta_rule_forward

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("target", ["sm_70", "sm_75", "sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_decay_for_each_channel_fits_shared_memory(target, dtype):
    q = np.zeros((1, 2, 128, 128), dtype)
    with launched() as built, tw.simulate(target):
        gated_delta_rule_backward((q, q, q, q.astype(np.float32), q[..., 0], None, None), q, None)
    assert max(program.shared_bytes for program in built) <= built[0].target.shared_bytes


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("channels", [False, True], ids=["by head", "by channel"])
def test_both_passes_build_with_few_spills_and_no_serialised_wgmma(target, channels):
    q, beta = np.zeros((1, 2, 2048, 128), np.float16), np.zeros((1, 2, 2048), np.float32)
    inputs = q, q, q, q.astype(np.float32) if channels else beta, beta, None, None
    with launched() as built, tw.simulate(target, sms=1):
        gated_delta_rule_forward(*inputs, False)
        gated_delta_rule_backward(inputs, q, None)
    assert len(built) == 6
    for binary in compiled(built):
        assert binary.spill_bytes <= nvrtc.HARMLESS_SPILL_BYTES
        assert "serialized" not in binary.log
