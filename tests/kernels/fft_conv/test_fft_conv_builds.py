"""Compiling `fft_conv` with no GPU. It needs no torch, so it also runs with NVRTC 12."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched
from products import BF16, slow

import tilewright as tw
from tilewright import ops
from tilewright.cuda import nvrtc
from tilewright.kernels.fft_conv.configs import SHORT_ROWS, configs_for
from tilewright.kernels.fft_conv.op import LONGEST, _of_input, _of_kernel
from tilewright.targets import TARGETS, as_target


def built(target, calls):
    with launched() as programs, tw.simulate(target):
        calls()
    return compiled(programs)


@slow
@pytest.mark.parametrize(
    ("target", "dtype", "longest"),
    [
        *((target, tw.bfloat16 if target.capability >= 80 else tw.float16, 1) for target in TARGETS.values()),
        *((TARGETS[90], *rest) for rest in ((tw.bfloat16, 5), (tw.float16, 5), (tw.float32, 3))),
    ],
    ids=str,
)
def test_configurations_build_without_spills(target, dtype, longest):
    if target.capability not in nvrtc.supported_capabilities():
        pytest.skip("needs another NVRTC")

    def calls():
        for config in configs_for(target, dtype, keeps_filter=True)[-longest:]:
            u = np.zeros((2, 2, config.size - 1), dtype.numpy)
            _of_kernel(_of_input(u, u[0], False), u, 8, False)

    binaries = built(target, calls)
    # The shortest blocks have too few rows for wgmma, which the compiler's own notes say.
    assert {(binary.spill_bytes, *binary._ptxas_notes) for binary in binaries} == {(0,)}
    assert all(binary.shared_bytes <= target.shared_bytes for binary in binaries)


@slow
@pytest.mark.parametrize("dtype", [tw.float16, tw.float32], ids=str)
@pytest.mark.parametrize("target", ["sm_60", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
def test_the_shortest_and_longest_rows_build(target, dtype):
    if target not in BUILDABLE:
        pytest.skip("needs another NVRTC")

    def calls():
        for length in (SHORT_ROWS[-1], LONGEST):
            u = np.zeros((8, 2, length), dtype.numpy)
            _of_kernel(ops.fft_conv(u, u[0]), u, length, True)

    binaries = built(target, calls)
    assert max(binary.spill_bytes for binary in binaries) <= 128
    assert max(binary.shared_bytes for binary in binaries) <= as_target(target).shared_bytes


def test_the_benchmarks_largest_kernel_builds_without_spills():
    u = np.zeros((2, 2, 4096), BF16)
    binaries = built(as_target("sm_90"), lambda: ops.fft_conv(u, u[0], causal=False))
    assert [(binary.spill_bytes, binary.notes) for binary in binaries] == [(0, [])] * 2
    assert 2 * binaries[1].shared_bytes < as_target("sm_90").shared_bytes
