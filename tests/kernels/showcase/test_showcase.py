import ml_dtypes
import numpy as np
import pytest
from machines import on, random, relative_error

from tilewright.kernels.showcase import four_bit, ping_pong, uneven


@on("sm_90")
@pytest.mark.parametrize("kernel", [ping_pong.ping_pong, ping_pong.by_hand])
def test_ping_pong(machine, kernel):
    a, b, c = random((384, 136), np.float16), random((120, 136), np.float16, 1), np.zeros((384, 120), np.float16)
    machine(kernel, a, b, c, grid=1)
    assert relative_error(c, a.astype(np.float64) @ b.T) < 1e-3
    binary = kernel.build("sm_90", a, b, c)
    assert (binary.spill_bytes, binary.notes) == (0, [])


@on("sm_90")
def test_uneven_tasks(machine):
    a, b, c = random((384, 128), np.float16), random((40, 128), np.float16, 1), np.zeros((384, 40), np.float16)
    a[:128, 64:] = a[128:256] = 0
    arguments = a, b, np.int32([64, 0, 128]), c
    machine(uneven.uneven_product, *arguments, dynamic=True, grid=2)
    assert relative_error(c, a.astype(np.float64) @ b.T) < 1e-3
    binary = uneven.uneven_product.build("sm_90", *arguments, dynamic=True)
    assert (binary.spill_bytes, binary.notes) == (0, [])


def check_four_bit(machine, add, run, dtype, zero_type):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 16, (72, 384), np.uint8), rng.integers(0, 16, (3, 72))
    x, scales, out = random((5, 384), dtype), random((3, 72), dtype, 1), np.zeros((5, 72), dtype)
    order = codes.reshape(-1, 4, run // 8, 2).transpose(0, 2, 3, 1).reshape(codes.shape)
    arguments = x, (order[:, ::2] | order[:, 1::2] << 4).view(np.int32), scales, zeros.astype(zero_type), out
    machine(four_bit.four_bit_product, *arguments, n=64, warps=4, add=add)
    weights = (codes - zeros.T.repeat(128, 1)) * scales.T.repeat(128, 1).astype(np.float64)
    assert relative_error(out, x.astype(np.float64) @ weights.T) < 5e-3
    binary = four_bit.four_bit_product.build(machine.target, *arguments, n=64, warps=4, add=add)
    assert (binary.spill_bytes, binary.notes) == (0, [])


@on("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
@pytest.mark.thinned
def test_four_bit_weights(machine):
    check_four_bit(machine, four_bit.plainly, 32, np.float16, np.int16)


@on("sm_90")
def test_four_bit_weights_by_hand(machine):
    check_four_bit(machine, four_bit.by_hand, 128, ml_dtypes.bfloat16, ml_dtypes.bfloat16)
