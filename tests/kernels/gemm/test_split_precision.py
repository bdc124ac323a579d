"""float32 on tensor cores is as accurate as by FMA."""

import numpy as np
import pytest
import torch
from machines import on, random, relative_error

import tilewright as tw
from tilewright import ops


def exactly(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def fma_error(a, b):
    total = np.zeros((a.shape[0], b.shape[1]), np.float32)
    for column, row in zip(a.T.astype(np.float64), b, strict=True):
        total = (total + np.outer(column, row)).astype(np.float32)
    return relative_error(total, exactly(a, b))


@pytest.mark.parametrize("target", ["sm_90", pytest.param("sm_80", marks=pytest.mark.exhaustive)])
def test_the_tensor_cores_own_rounding_stays_below_the_fmas(target):
    """Positive terms are the worst case, since every cut goes the same way."""
    a, b = np.abs(random((128, 256))), np.abs(random((256, 128), seed=1))
    with tw.simulate(target, exact=True, sms=1) as run:
        result = ops.matmul(a, b, precision="split")
    assert relative_error(result, exactly(a, b)) < fma_error(a, b)
    assert run.instructions["fma.rn.f32"] == 0


@on("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
@pytest.mark.thinned
@pytest.mark.exhaustive
def test_batches_strides_and_an_epilogue(machine):
    a, b, bias = random((2, 259, 130)).swapaxes(1, 2), random((259, 129), seed=1), random(129, seed=2)
    result = machine(ops.matmul, a, b, bias=bias, activation="relu", precision="split")
    assert relative_error(result, np.maximum(exactly(a, b) + bias, 0)) < (4e-7 if machine.target == "sm_75" else 2e-7)


@on("sm_90")
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [(np.inf, 1), (np.nan, 1), (-np.inf, 0), (1e-42, 1e38), (3.4e38, 1e-30), (1e-25, 1e-18), (1e20, 1e19)],
)
@pytest.mark.exhaustive
def test_numbers_that_pieces_cannot_hold_give_what_fmas_do(machine, of_a, of_b):
    a, b = random((128, 256)), random((256, 128), seed=1)
    a[5], b[:, 7] = of_a, of_b
    np.testing.assert_array_equal(machine(ops.matmul, a, b, precision="split"), machine(ops.matmul, a, b))


@on("sm_90")
def test_magnitudes_may_differ_widely_along_the_depth(machine):
    scale = (2.0 ** np.linspace(-30, 30, 256)).astype(np.float32)
    a, b = random((128, 256)) * scale, random((256, 128), seed=1) / scale[:, None]
    assert relative_error(machine(ops.matmul, a, b, precision="split"), exactly(a, b)) < fma_error(a, b) / 2


@on("sm_90")
def test_syrk_is_symmetric_and_updates_c_once(machine):
    a, c = random((136, 256)), np.ones((136, 136), np.float32)
    result = machine(ops.syrk, a, precision="split")
    np.testing.assert_array_equal(result, result.T)
    machine(ops.syrk, a, c, beta=2.0, precision="split")
    assert relative_error(c, exactly(a, a.T) + 2) < 2e-7


def test_gradients_keep_the_precision():
    a = torch.randn(8, 4, requires_grad=True)
    with tw.simulate():
        (ops.syrk(a, precision="split").sum() + ops.matmul(a, a.T, precision="split").sum()).backward()
    torch.testing.assert_close(a.grad, 4 * a.sum(0).expand(8, 4))


@pytest.mark.parametrize("op", [ops.syrk, lambda a, **how: ops.matmul(a, a.T, **how)])
def test_it_is_for_float32(op):
    with pytest.raises(tw.Error, match='precision="split" is for float32'), tw.simulate():
        op(random((8, 8), np.float64), precision="split")
