"""`precision="split"` multiplies float32 on tensor cores, as accurately as FMAs do."""

import numpy as np
import pytest
from machines import on, random

import tilewright as tw


@tw.kernel
def product(a, b, c, *, depth, in_registers):
    total = tw.accumulator((64, 16))
    for x, y in tw.stream(
        lambda i: (a.tile((64, depth), (0, i)), b.tile((depth, 16), (i, 0))), a.shape[1] // depth, stages=1
    ):
        tw.mma(total, tw.load(x, like=tw.accumulator(x.shape)) if in_registers else x, y, precision="split")
    tw.store(c.tile((64, 16), (0, 0)), total)


@on("sm_75", "sm_80", "sm_90")
@pytest.mark.thinned
@pytest.mark.parametrize(("depth", "in_registers"), [(32, True), (128, False)])
def test_it_keeps_all_of_float32s_bits(machine, depth, in_registers):
    a, b, c = random((64, 256)), random((256, 16)), np.zeros((64, 16), np.float32)
    machine(product, a, b, c, depth=depth, in_registers=in_registers)
    exact = a.astype(np.float64) @ b
    assert np.linalg.norm(c - exact) < 4e-7 * np.linalg.norm(exact)


def test_it_runs_on_tensor_cores():
    with tw.simulate("sm_80") as run:
        product(random((64, 32)), random((32, 16)), np.zeros((64, 16), np.float32), depth=32, in_registers=False)
    assert sum(n for name, n in run.instructions.items() if name.startswith("mma") and "bf16" in name) == 6 * 4 * 2 * 2
