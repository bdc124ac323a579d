"""tf32 products round their operands to nearest, whichever way those reach the tensor cores."""

import numpy as np
import pytest
from machines import on, random

import tilewright as tw
from tilewright import ops

TARGETS = ("sm_80", "sm_90", "sm_100", "sm_120")
IDENTITY = np.eye(64, dtype=np.float32)


def nearest(x):
    """To 11 significant bits, with ties to even."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11).astype(np.float32)


def without_ties(shape):
    return (random(shape).view(np.uint32) | 1).view(np.float32)


@tw.kernel
def product(a, b, c, exact, *, way):
    def tiles(_):
        return a.tile((64, 64), (0, 0)), b.tile((64, 64), (0, 0))

    total = tw.accumulator((64, 64))
    if way == "registers":
        tw.mma(total, *map(tw.load, tiles(0)), precision="tf32")
    elif way in ("copy", "copy_async"):
        x, y = tw.shared((64, 64), a.dtype), tw.shared((64, 64), b.dtype).T
        for shared, tile in zip((x, y), tiles(0), strict=True):
            getattr(tw, way)(shared, tile)
        tw.copy_wait()
        tw.sync()
        tw.mma(total, x, y, precision="tf32")
    else:
        for x, y in tw.stream(tiles, 1, stages=1):
            tw.mma(total, x, y, precision="tf32")
            if way == "stream that is also read":
                tw.store(exact.tile((64, 64), (0, 0)), tw.load(x))
    tw.store(c.tile((64, 64), (0, 0)), total)


@on(*TARGETS)
@pytest.mark.filterwarnings("ignore:(?s).*multiplies tf32 with mma.sync")
@pytest.mark.parametrize("way", ["stream", "stream that is also read", "registers", "copy", "copy_async"])
@pytest.mark.thinned
def test_both_operands_are_rounded(machine, way):
    x, (c, exact) = without_ties((64, 64)), np.zeros((2, 64, 64), np.float32)
    machine(product, IDENTITY, x.T, c, exact, way=way)
    np.testing.assert_array_equal(c, nearest(x.T))
    machine(product, x, IDENTITY.T, c, exact, way=way)
    np.testing.assert_array_equal(c, nearest(x))
    np.testing.assert_array_equal(exact, x if way == "stream that is also read" else 0)


@on(*TARGETS)
@pytest.mark.parametrize("columns", [64, 61])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.thinned
def test_matmul_rounds_in_every_layout(machine, orders, columns):
    a, b = without_ties((columns, columns)), np.diag(without_ties(columns))
    a, b = np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1])
    np.testing.assert_array_equal(machine(ops.matmul, a, b, precision="tf32"), nearest(a) * nearest(np.diag(b)))


@on("sm_80", "sm_90")
@pytest.mark.parametrize("way", ["stream", "registers"])
def test_ties_and_extremes(machine, way):
    top, tie = np.finfo(np.float32).max, 2.0**-11
    low_nan = np.uint32(0x7F800001).view(np.float32)
    x = np.zeros((64, 64), np.float32)
    x[:8, 0] = 1 + tie, 1 + 3 * tie, -1 - tie, 1 + tie / 2, top, -np.inf, np.nan, 0
    x[7:8, 0] = low_nan
    c, ones = np.zeros((64, 64), np.float32), np.ones((64, 64), np.float32)
    machine(product, x, ones.T, c, c.copy(), way=way)
    from_tie = 1 + 2 * tie if machine.target == "sm_80" else 1
    np.testing.assert_array_equal(c[:8, 0], [from_tie, 1 + 4 * tie, -from_tie, 1, np.inf, -np.inf, np.nan, np.nan])
