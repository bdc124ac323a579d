"""The form of the CUDA that NVRTC is given."""

import numpy as np
import pytest

import tilewright as tw


@tw.kernel(warps=1)
def squarings(x, out, *, count, turns):
    tile = tw.load(x.tile(32 * turns, 0))
    for _ in range(count):
        tile = tile * tile
    tw.store(out.tile(32 * turns, 0), tile)


@pytest.mark.parametrize(
    ("count", "turns", "loops"), [(20, 2, range(20, 30)), (900, 2, range(1)), (900, 4, range(900, 910))]
)
def test_many_short_loops_are_written_out_since_nvrtc_is_slow_to_unroll_them(count, turns, loops):
    x, out = np.zeros((2, 128), np.float32)
    assert squarings.build("sm_90", x, out, count=count, turns=turns).source.count("_Pragma") in loops
