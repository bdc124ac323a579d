"""The norms, softmax and rotary compile without spills. The arrays are never touched, so they take no memory."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched

import tilewright as tw
from tilewright import ops
from tilewright.kernels.rows.norm_op import norm_backward, norm_forward
from tilewright.kernels.rows.softmax_op import softmax_backward

WIDTHS = 128, 1024, 1025, 4096, 4099, 5120, 16384, 32000, 50257, 65536, 131072, 151936


def both_passes(op, x):
    weight = x[0] if x.ndim == 2 else None
    if op == "rotary":
        table = np.empty((x.shape[2], 64), np.float32)
        return [ops.rotary(x, table, table, interleaved=interleaved) for interleaved in (False, True)]
    if op == "softmax":
        return softmax_backward(ops.softmax(x), x, -1, x.dtype)
    centres, is_fused = op != "rms_norm", op == "fused"
    settings, seed = (centres, 1e-5, 0.1 * is_fused, False, *x.shape[1:]), np.zeros(1, np.int64) if is_fused else None
    bias, residual = weight if centres else None, x if is_fused else None
    norm_forward(x, weight, bias, residual, seed, settings, False)
    *_, mean, gain = norm_forward(x, weight, bias, residual, seed, settings, True)
    types = tuple(None if each is None else each.dtype for each in (x, residual, weight, bias))
    return norm_backward(x, weight, mean, gain, seed, x, residual, settings, types)


def cases():
    for op in ("layer_norm", "rms_norm", "softmax", "fused"):
        yield from (("sm_90", op, (64, width), tw.bfloat16) for width in WIDTHS)
        yield from (("sm_90", op, (64, width), dtype) for dtype in (tw.float32, tw.float64) for width in (1000, 3000))
        yield from ((target, op, (64, 40000), tw.float16) for target in BUILDABLE)
    yield from ((target, "rotary", (2, 8, 64, size), tw.bfloat16) for target in BUILDABLE for size in (128, 192))
    yield from (("sm_90", "rotary", (2, 8, 64, 128), dtype) for dtype in (tw.float32, tw.float64))


# The second has a prefetch on which NVRTC 12 would crash.
QUICK = ("sm_90", "softmax", (64, 131072), tw.bfloat16), ("sm_120", "fused", (64, 40000), tw.float16)


@pytest.mark.parametrize(
    ("target", "op", "shape", "dtype"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.exhaustive) for case in cases()],
    ids=str,
)
def test_no_spills_and_no_notes(target, op, shape, dtype):
    with launched() as programs, tw.simulate(target):
        both_passes(op, np.empty(shape, dtype.numpy))
    binaries = compiled(programs)
    assert len(binaries) >= 2
    assert [(binary.spill_bytes, binary.notes) for binary in binaries] == [(0, [])] * len(binaries)
