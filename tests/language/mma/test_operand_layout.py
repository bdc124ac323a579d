"""An operand that is loaded in `tw.operand_layout` stays in its registers."""

import numpy as np
import pytest
from building import launched
from machines import on, random, relative_error

import tilewright as tw


@tw.kernel(warps=4)
def from_registers(a, b, c, *, transposed=False):
    total = tw.accumulator((16, 128) if transposed else (128, 16), transposed=transposed)
    like, other = tw.operand_layout(total, 32, a.dtype), tw.shared((16, 32), b.dtype)
    tw.copy(other, b.tile(other.shape, (0, 0)))
    tw.sync()
    held = tw.load((a.T if transposed else a).tile(like.shape, (0, 0)), like=like)
    tw.mma(total, *((other, held) if transposed else (held, other.T)))
    tw.store(c.tile((128, 16), (0, 0)), total.T if transposed else total)


@on("sm_60", "sm_70", "sm_75", "sm_90", "sm_100")
@pytest.mark.thinned
@pytest.mark.parametrize("transposed", [False, True])
def test_no_data_moves(machine, transposed):
    a, b, c = random((128, 32), np.float16), random((16, 32), np.float16, 1), np.zeros((128, 16), np.float32)
    machine(from_registers, a, b, c, transposed=transposed)
    assert relative_error(c, a.astype(float) @ b.T.astype(float)) < 1e-6
    with launched() as programs, tw.simulate(machine.target):
        from_registers(a, b, c, transposed=transposed)
    assert not programs[0].notes


def test_other_types_are_refused():
    x = np.zeros((128, 32), np.float32)
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match=r"float16 or bfloat16; not .* float32"):
        from_registers(x, x, x)
