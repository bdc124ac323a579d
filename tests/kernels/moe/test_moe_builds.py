"""Compiling a mixture's kernels with no GPU. It needs no torch, so it runs with NVRTC 12 too."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched

import tilewright as tw
from tilewright.cuda import nvrtc
from tilewright.ir.passes.allocate import blocks_that_fit
from tilewright.kernels.moe.op import NAMES, moe_backward, moe_forward, settings_of


@pytest.mark.parametrize(
    ("target", "tokens", "is_gpt_oss"),
    [
        pytest.param(*case, marks=[] if case == ("sm_90", 1024, False) else [pytest.mark.exhaustive])
        for case in [(name, n, is_oss) for name in BUILDABLE for n in (4, 48, 1024) for is_oss in (False, True)]
    ],
)
def test_the_kernels_build_with_no_spills(request, target, tokens, is_gpt_oss):
    x, experts = np.empty((tokens, 256), np.float16), np.empty((tokens, 2), np.int32)
    matrices = [np.empty((8, n, 256), np.float16) for n in (512, 256)]
    biases = [each[..., 0] if is_gpt_oss else None for each in matrices]
    if is_gpt_oss:
        matrices = [np.empty((8, 256, n), np.float16).swapaxes(1, 2) for n in (512, 256)]
    inputs = x, *matrices, experts, experts.view(np.float32), *biases
    settings = settings_of("clamped_swiglu" if is_gpt_oss else "swiglu", is_gpt_oss, None, None)
    wanted = tuple(name for name, each in zip(NAMES, inputs, strict=True) if each is not None and name != "experts")
    with launched() as built, tw.simulate(target):
        _, kept = moe_forward(*inputs, settings, True)
        if request.config.getoption("--everything"):
            moe_backward(inputs, kept, x, settings, wanted)
    assert target != "sm_90" or all(blocks_that_fit(program) == program.blocks_per_sm for program in built)
    for binary in compiled(built):
        assert binary.spill_bytes <= (0 if target == "sm_90" else nvrtc.HARMLESS_SPILL_BYTES)
        assert target != "sm_90" or binary.notes == []
