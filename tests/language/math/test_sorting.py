import ml_dtypes
import numpy as np
import pytest
from machines import Machine, on, random
from tile_functions import check

import tilewright as tw

CASES = [
    ((16, 128), 1, "plain", 4),
    ((64, 32), 0, "plain", 4),
    ((64, 24), 1, "accumulator", 4),
    ((1024,), 0, "no runs", 8),
    ((384,), 0, "no runs", 6),
    ((5, 7), 1, "by columns", 2),
    ((63,), 0, "plain", 4),
    ((8, 1), 1, "plain", 1),
]
each_case = pytest.mark.parametrize(("shape", "axis", "layout", "warps"), CASES)


def with_ties(shape, dtype=np.float32):
    x = np.rint(random(shape) * 4) + 0.0
    x.flat[::11], x.flat[3::13], x.flat[5::17] = np.nan, np.inf, -np.inf
    return x.astype(dtype)


@on("sm_90")
@each_case
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.thinned
def test_sorting_is_stable_and_puts_nan_last(machine, shape, axis, layout, warps, descending):
    x = with_ties(shape)
    order = np.argsort(-x if descending else x, axis, kind="stable").astype(np.int32)

    def both(tile):
        return tw.sort(tile, axis, descending=descending) + 0 * (tile > 0), tw.argsort(
            tile, axis, descending=descending
        )

    check(machine, both, [x], (np.take_along_axis(x, order, axis), order), layout=layout, warps=warps)


@on("sm_75")
@each_case
@pytest.mark.parametrize(("k", "largest"), [(1, True), (6, True), (16, False)])
def test_top_k(machine, shape, axis, layout, warps, k, largest):
    x, k = with_ties(shape), min(k, shape[axis])
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis).astype(np.int32)
    expected = np.take_along_axis(x, order, axis), order
    check(machine, lambda tile: tw.topk(tile, k, axis, largest=largest), [x], expected, layout=layout, warps=warps)


@on("sm_80")
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_sort_over_their_whole_range(machine, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (4, 48), dtype, endpoint=True)
    x[:, 5], x[:, 9] = limits.max, limits.min
    expected = np.sort(x)[:, ::-1], np.argsort(x, kind="stable").astype(np.int32)
    check(machine, lambda tile: (tw.sort(tile, descending=True), tw.argsort(tile)), [x], expected)


@on("sm_90")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ml_dtypes.float8_e5m2])
def test_every_float_sorts(machine, dtype):
    x = with_ties((4, 64), dtype)
    check(machine, tw.sort, [x], np.sort(x.astype(np.float64)).astype(dtype))


@on("sm_60", "sm_90")
@each_case
def test_argmax_gives_the_first_and_passes_over_nan(machine, shape, axis, layout, warps):
    x = with_ties(shape)
    greatest, least = (np.argsort(y, axis, kind="stable").take(0, axis).astype(np.int32) for y in (-x, x))
    expected = greatest, np.expand_dims(least, axis), np.int32(np.nanargmax(x))

    def located(tile):
        return tile.argmax(axis), tile.argmin(axis, keepdims=True), tile.argmax()

    check(machine, located, [x], expected, layout=layout, warps=warps)


@pytest.mark.parametrize("k", [0, 9, 2.0])
def test_a_bad_k_is_refused(k):
    with pytest.raises(tw.Error, match="k is a Python int from 1 to the axis's 8"):
        check(Machine("sm_80", False), lambda tile: tw.topk(tile, k), [random(8)], (random(8), random(8)))
