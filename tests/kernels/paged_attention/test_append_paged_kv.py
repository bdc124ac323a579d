import ml_dtypes
import numpy as np
import pytest
from machines import Machine, on, random
from paged_caches import served

import tilewright as tw
from tilewright import ops

E4M3 = ml_dtypes.float8_e4m3fn
SIMULATED = Machine("sm_90", False)


def angles(positions, pairs):
    turns = np.arange(positions)[:, None] * 0.7 ** np.arange(pairs)
    return {"cos": np.cos(turns).astype(np.float32), "sin": np.sin(turns).astype(np.float32)}


def rotated(x, positions, cos, sin, interleaved=False):
    x, pairs = x.astype(np.float64), cos.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b, c, s = x[..., first].copy(), x[..., second].copy(), cos[positions, None], sin[positions, None]
    x[..., first], x[..., second] = a * c - b * s, a * s + b * c
    return x


def new_tokens(case):
    """Their keys and values, positions and slots."""
    counts = np.ones_like(case.lengths) if case.offsets is None else np.diff(case.offsets)
    positions = np.concatenate(
        [np.arange(length - count, length) for length, count in zip(case.lengths, counts, strict=True)]
    )
    k, v = (
        random((len(positions), *x.shape[2:]), case.q.dtype, 9 + n) for n, x in enumerate((case.k_cache, case.v_cache))
    )
    return k, v, positions, case.slots(np.repeat(np.arange(len(counts)), counts), positions)


def append(machine, case, k, v, **options):
    arrays = k, v, case.k_cache, case.v_cache, case.table, case.lengths
    return machine(ops.append_paged_kv, *arrays, query_offsets=case.offsets, **options)


@on("sm_70", "sm_90")
@pytest.mark.parametrize(("queries", "page_size", "heads_first"), [(None, 1, False), ([1, 0, 19], 6, True)])
def test_only_the_new_slots_change(machine, queries, page_size, heads_first):
    case = served([17, 4, 20], queries, heads=(5, 5), sizes=(72, 130), page_size=page_size, heads_first=heads_first)
    k, v, _, slots = new_tokens(case)
    expected = [case.k_cache.copy(), case.v_cache.copy()]
    expected[0][slots], expected[1][slots] = k, v
    assert append(machine, case, k, v) is None
    np.testing.assert_array_equal(case.k_cache, expected[0])
    np.testing.assert_array_equal(case.v_cache, expected[1])


@on("sm_75", "sm_90")
@pytest.mark.parametrize(("pairs", "interleaved"), [(80, False), (24, True), (5, False)])
@pytest.mark.thinned
def test_keys_and_queries_are_turned(machine, pairs, interleaved):
    case, tables = served([33, 9], [2, 3], heads=(6, 2), sizes=(160, 64)), angles(33, pairs)
    k, v, positions, slots = new_tokens(case)
    q = append(machine, case, k, v, q=case.q, interleaved=interleaved, **tables)
    for found, given in ((q, case.q), (case.k_cache[slots], k)):
        np.testing.assert_allclose(
            found, rotated(given, positions, interleaved=interleaved, **tables), rtol=1e-3, atol=1e-6
        )
    np.testing.assert_array_equal(case.v_cache[slots], v)


@on("sm_80", "sm_90")
def test_fp8_is_scaled_and_saturates(machine):
    case, scales = served([5, 3], [5, 1], heads=(5, 5), cache_dtype=E4M3), np.float32([1e-3, 0.3, 1, 2, 7])
    k, v, _, slots = new_tokens(case)
    append(machine, case, k, v, k_scale=scales, v_scale=0.25)
    for cache, exact in ((case.k_cache, k / scales[:, None]), (case.v_cache, v * np.float32(4))):
        np.testing.assert_array_equal(cache[slots], exact.clip(-448, 448).astype(E4M3))


@on("sm_90")
def test_a_latent_cache(machine):
    case, tables = served([20, 3], heads=(2, 1), sizes=(576, 512), is_latent=True), angles(20, 32)
    k, _, positions, slots = new_tokens(case)
    cache = case.k_cache
    case.k_cache = cache[..., 512:]
    append(machine, case, k[..., 512:], k[..., :512], **tables)
    np.testing.assert_array_equal(cache[slots][..., :512], k[..., :512])
    np.testing.assert_allclose(
        cache[slots][..., 512:], rotated(k[..., 512:], positions, **tables), rtol=1e-3, atol=1e-6
    )
    case.k_cache = cache
    with pytest.raises(ValueError, match="overlap"):
        append(machine, case, k, k[..., :512])


@on("sm_90")
def test_padding_is_not_written(machine):
    case = served([4, 4, 4], [2, 2, 2])
    k, v, _, slots = new_tokens(case)
    case.lengths[1], case.offsets[3] = 0, 5  # a sequence with no keys, and a token past the last
    expected = case.k_cache.copy()
    expected[slots[0][[0, 1, 4]], [2, 3, 3]] = k[[0, 1, 4]]
    append(machine, case, k, v)
    np.testing.assert_array_equal(case.k_cache, expected)


def test_tokens_that_lie_in_the_cache_are_read_first():
    case = served([3], [3])
    page = case.table[0, 0]
    k = case.k_cache[page, 2::-1]
    expected = k.copy()
    append(SIMULATED, case, k, expected)
    np.testing.assert_array_equal(case.k_cache[page, :3], expected)


def spoilt(what):
    case = served([20, 5], [3, 2])
    k, v, _, _ = new_tokens(case)
    if what == "page":
        case.table[0, 1] = 2**30
    if what == "length":
        case.lengths[1] = 1
    return case, k, v, angles(19 if what == "position" else 20, 8)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("page", r"Page 1073741824 is in `block_table` at \(0, 1\)"),
        ("length", "Sequence 1 has 2 new tokens"),
        ("position", "position 19 and `cos` has 19 rows"),
    ],
)
def test_the_simulator_names_bad_indices(what, message):
    case, k, v, tables = spoilt(what)
    with pytest.raises(tw.SimulationError, match=message):
        append(SIMULATED, case, k, v, **tables)


@pytest.mark.parametrize("machine", [pytest.param(Machine("sm_90", True), marks=pytest.mark.gpu), SIMULATED])
def test_a_bad_page_is_not_written(machine, checks_off):
    case, k, v, _ = spoilt("page")
    expected = case.k_cache.copy()
    expected[case.table[1, 0], 3:5] = k[3:]
    append(machine, case, k, v)
    np.testing.assert_array_equal(case.k_cache, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": random((2, 2, 32), np.float16)}, r"`v` \(2, 2, 32\), and `v_cache`"),
        ({"v": random((2, 2, 64), ml_dtypes.bfloat16)}, "`k` is float16, and `v` bfloat16"),
        ({"q": random((2, 4, 64), np.float16)}, "needs `cos` and `sin`"),
        ({"k_scale": 0.0}, "`k_scale`, which is 0"),
        ({"cos": random((9, 8))}, "`sin` must be"),
        (angles(9, 33), "r from 2 to 64"),
        (angles(9, 8) | {"q": random((3, 4, 64), np.float16)}, "`q` has the tokens"),
    ],
)
def test_bad_arguments(change, message):
    case = served([5, 9])
    k, v, _, _ = new_tokens(case)
    with pytest.raises(tw.Error, match=message):
        append(SIMULATED, case, **{"k": k, "v": v} | change)
