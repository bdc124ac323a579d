from itertools import product

import ml_dtypes
import numpy as np
import pytest
from machines import on, poisoned, random
from scopes import sampled

import tilewright as tw

FP8 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
WIDE = np.float16, ml_dtypes.bfloat16


@tw.kernel
def multiply(a, b, out, *, m, split, in_registers):
    for x, y in tw.stream(lambda _: (a.tile((m, 32), (0, 0)), b.tile((32, 64), (0, 0))), 1, stages=1):
        operands = [tw.load(each) if each.dtype.size == in_registers else each for each in (x, y)]
        tw.store(out.tile((m, 64), (0, 0)), tw.dot(*operands, warps=split))


@on("sm_60", "sm_70", "sm_75", "sm_80", "sm_90", "sm_100")
@pytest.mark.parametrize(
    ("narrow", "wide", "which", "split", "order", "in_registers"),
    sampled(list(product(FP8, WIDE, "ab", [(1, 4), (4, 1), (2, 2)], "CF", (0, 1, 2))), 29),
)
@pytest.mark.filterwarnings("ignore:(?s).*no bfloat16 arithmetic")
@pytest.mark.thinned
def test_the_fp8_operand_is_widened(machine, narrow, wide, which, split, order, in_registers):
    m = 16 * split[0]
    a, b = random((m, 32), narrow if which == "a" else wide), random((32, 64), narrow if which == "b" else wide, 1)
    machine(multiply, a, b.copy(order), out := poisoned((m, 64)), m=m, split=split, in_registers=in_registers)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=2e-5)


@on("sm_80", "sm_90")
def test_both_operands_pass_through_shared_memory(machine):
    a, b = random((64, 32), np.float16), random((32, 64), FP8[0], 1)
    machine(multiply, a, b, out := poisoned((64, 64)), m=64, split=(4, 1), in_registers=2)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=2e-5)


@on("sm_80", "sm_89", "sm_90")
@pytest.mark.parametrize(("narrow", "wide"), list(product(FP8, WIDE)))
def test_every_fp8_number_is_widened_exactly(machine, narrow, wide):
    @tw.kernel(warps=1)
    def widen(x, out):
        tw.store(out.tile(256, 0), tw.load(x.tile(256, 0)).astype(out.dtype))

    x, out = np.arange(256, dtype=np.uint8).view(narrow), np.zeros(256, wide)
    machine(widen, x, out)
    np.testing.assert_array_equal(out.astype(np.float32), x.astype(np.float32))
