from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st
from machines import Machine, on, poisoned, random

import tilewright as tw
from tilewright.layouts import ThreadLayout

BF16 = ml_dtypes.bfloat16
SLOW = pytest.mark.exhaustive
SCOPES = {"block": lambda: nullcontext(0), "warpgroup": tw.warpgroup_scope, "warp": tw.warp_scope}


def small_integers(shape, dtype):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)


def cumsum(x, axis, reverse):
    return np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)


@tw.kernel
def every_scan(x, out, *, shape, layout=None, scope="block"):
    with SCOPES[scope]() as group:
        corner = (0,) * len(shape)
        tile = tw.load(x.tile(shape, (group, *corner)), like=layout() if layout else None)
        for axis in range(len(shape)):
            for reverse in (0, 1):
                tw.store(out.tile(shape, (axis, reverse, group, *corner)), tw.cumsum(tile, axis, reverse=reverse == 1))


def check_scans(machine, x, result=None, **keywords):
    out = np.zeros((x.ndim - 1, 2, *x.shape), result or x.dtype)
    machine(every_scan, x, out, shape=x.shape[1:], **keywords)
    for axis, reverse in np.ndindex(out.shape[:2]):
        np.testing.assert_array_equal(
            out[axis, reverse], cumsum(x.astype(np.float64), axis + 1, reverse).astype(out.dtype)
        )


@on("sm_80")
@pytest.mark.parametrize(
    ("shape", "warps", "scope", "groups"),
    [
        ((24, 40), 6, "block", 1),
        ((384,), 8, "warpgroup", 2),
        ((5, 96), 3, "warp", 3),
        ((1, 7), 2, "block", 1),
        pytest.param((64, 176), 8, "block", 1, marks=SLOW),
        pytest.param((48, 48), 12, "warpgroup", 3, marks=SLOW),
        pytest.param((4096,), 32, "block", 1, marks=SLOW),
    ],
)
def test_cumsum_in_every_scope(machine, shape, warps, scope, groups):
    check_scans(machine, small_integers((groups, *shape), np.float32), warps=warps, scope=scope)


@on("sm_75")
@pytest.mark.parametrize(
    ("dtype", "result"),
    [(BF16, None), (np.bool_, np.int32), (np.int64, None)]
    + [pytest.param(*pair, marks=SLOW) for pair in [(np.float16, None), (np.float64, None), (np.int8, np.int32)]],
)
def test_cumsum_sums_in_a_wide_type(machine, dtype, result):
    x = (small_integers((1, 512), np.int64) + 2) * (2**33 if dtype is np.int64 else 25)
    check_scans(machine, x.astype(dtype), result, warps=2)


@st.composite
def layouts(draw):
    """Each digit goes to any axis or to none, in any order."""
    registers, warps = (draw(st.lists(st.sampled_from([2, 3]), max_size=most)) for most in (3, 2))
    sizes, shape = [*registers, *[2] * 5, *warps], [1, 1]
    factors = [None] * len(sizes)
    for i in draw(st.permutations(range(len(sizes)))):
        axis = draw(st.sampled_from([0, 1] if i < len(registers) else [0, 1, None]))
        factors[i] = (sizes[i],) if axis is None else (sizes[i], axis, shape[axis])
        if axis is not None:
            shape[axis] *= sizes[i]
    count = len(registers)
    return ThreadLayout(shape, factors[:count], factors[count : count + 5], factors[count + 5 :])


@SLOW
@given(layouts())
def test_cumsum_in_any_layout(layout):
    x = small_integers((1, *layout.shape), np.int32)
    check_scans(Machine("sm_80", False), x, layout=lambda: layout, warps=layout.warp_count)


@on("sm_90")
def test_an_infinity_reaches_only_the_sums_that_include_it(machine):
    x = small_integers((1, 256), np.float32)
    x[0, [70, 200]] = -np.inf, np.nan
    check_scans(machine, x)


@tw.kernel(warps=8)
def of_a_product(a, b, scanned, masked, diagonal, *, transposed):
    x, y = tw.shared((64, 16), a.dtype), tw.shared((16, 96), a.dtype)
    tw.copy(x, a.tile(x.shape, (0, 0)))
    tw.copy(y, b.tile(y.shape, (0, 0)))
    tw.sync()
    product = tw.dot(x, y, warps=(4, 2), transposed=transposed)
    sums, band = tw.cumsum(tw.cumsum(product, 0), -1, reverse=True), tw.tril(tw.triu(product, -3), diagonal)
    product *= 0  # which must not reach the results
    tw.store(scanned.tile(product.shape, (0, 0)), sums)
    tw.store(masked.tile(product.shape, (0, 0)), band)


def check_product(machine, transposed):
    a, b = small_integers((64, 16), np.float16), small_integers((16, 96), np.float16)
    scanned, masked, exact = poisoned((64, 96)), poisoned((64, 96)), a.astype(float) @ b.astype(float)
    machine(of_a_product, a, b, scanned, masked, 5, transposed=transposed)
    np.testing.assert_array_equal(scanned, cumsum(cumsum(exact, 0, False), 1, True))
    np.testing.assert_array_equal(masked, np.tril(np.triu(exact, -3), 5))


@on("sm_90")
def test_accumulators(machine):
    check_product(machine, False)


@SLOW
@on("sm_60", "sm_70", "sm_80", "sm_100")
@pytest.mark.parametrize("transposed", [False, True])
def test_the_accumulators_of_other_targets(machine, transposed):
    check_product(machine, transposed)


@tw.kernel(warps=4)
def both_masks(x, out, diagonal, fill, *, shape, scope, fixed):
    with SCOPES[scope]() as group:
        tile = tw.load(x.tile(shape, (0, 0)))
        for i, mask in enumerate((tw.tril, tw.triu)):
            tw.store(out.tile(shape, (i, group, 0, 0)), mask(tile, fixed if diagonal is None else diagonal, fill=fill))


@on("sm_80")
@pytest.mark.parametrize(
    ("shape", "dtype", "scope", "groups", "diagonals"),
    [
        ((24, 40), np.float16, "block", 1, [0, -1, 7, -23, -24, 39, 40, 2**31 - 1, -(2**31)]),
        ((6, 16), np.int32, "warp", 4, [2**40, -(2**40), np.uint32(2**32 - 1), np.uint32(3), np.int8(-2)]),
        pytest.param((132, 160), BF16, "warpgroup", 1, [np.int8(-128), np.uint8(255)], marks=SLOW),
    ],
)
def test_masks_at_any_diagonal(machine, shape, dtype, scope, groups, diagonals):
    x, (rows, columns) = (9 * random(shape)).astype(dtype), np.indices(shape)
    for diagonal, fixed in [*((each, None) for each in diagonals), (None, -2), (None, 2**70)]:
        out = np.zeros((2, groups, *shape), dtype)
        machine(both_masks, x, out, diagonal, -7.0, shape=shape, scope=scope, fixed=fixed)
        limit = float(fixed or diagonal)
        for found, kept in zip(out, (columns - rows <= limit, columns - rows >= limit), strict=True):
            assert (found == np.where(kept, x, -7)).all()


@on("sm_80")
def test_shared_tiles_stand_for_register_tiles_and_a_mask_hides_nan(machine):
    @tw.kernel
    def through_shared(x, out):
        tile = tw.shared((16, 16), x.dtype)
        tw.copy(tile, x.tile((16, 16), (0, 0)))
        tw.sync()
        tw.store(out.tile((16, 16), (0, 0, 0)), tw.tril(tile, fill=-np.inf))
        tw.store(out.tile((16, 16), (1, 0, 0)), tw.cumsum(tile, 1))

    is_seen, out = np.tri(16, dtype=bool), np.zeros((2, 16, 16), np.float32)
    x = np.where(is_seen, small_integers((16, 16), np.float32), np.nan)
    machine(through_shared, x, out)
    np.testing.assert_array_equal(out, [np.where(is_seen, x, -np.inf), np.cumsum(x, 1)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.cumsum(tw.zeros((4, 8)), 2), r"shape \(4, 8\) has no axis 2"),
        (lambda: tw.cumsum(tw.zeros(8), None), "has no axis None"),
        (lambda: tw.cumsum(tw.lane_index(), 0), "cumsum takes a tile, and this is a scalar"),
        (lambda: tw.cumsum(tw.zeros(8), 0, reverse=tw.lane_index() > 0), "reverse is Python's True or False"),
        (lambda: tw.tril(tw.zeros(8)), "tril takes a tile with two axes"),
        (lambda: tw.triu(tw.zeros((4, 8)), 0.5), "A diagonal must be an integer"),
        (lambda: tw.triu(tw.zeros((4, 8), tw.int32), fill=-np.inf), "does not fit in int32"),
    ],
)
def test_mistakes_are_named(call, message):
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match=message):
        tw.kernel(call)()
