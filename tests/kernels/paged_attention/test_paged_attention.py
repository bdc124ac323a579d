from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from machines import Machine, on, random
from paged_caches import served

import tilewright as tw

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SIMULATED = Machine("sm_90", False)
EVERY = "sm_60", "sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"
LATENT = {"sizes": (576, 512), "is_latent": True}
CASES = {
    "decoding": lambda: served([400, 5, 0, 77]),
    "mixed": lambda: served([290, 5, 9, 77], [1, 5, 0, 50], heads=(10, 2)),
    "several queries": lambda: served([300, 40], [5, 5], heads=(8, 1), heads_first=True),
    "fp8": lambda: served([400, 17], cache_dtype=E4M3, sizes=(128, 128)),
    "fp8, mixed": lambda: served([290, 17], [1, 16], heads=(4, 1), cache_dtype=E4M3),
    "MLA": lambda: served([290, 33], heads=(16, 1), page_size=64, **LATENT),
    "MLA, 128 heads": lambda: served([270], heads=(128, 1), **LATENT),
}


@on("sm_90")
@pytest.mark.parametrize("name", ["decoding", "mixed", "MLA"])
@pytest.mark.thinned
def test_the_usual(machine, name):
    CASES[name]().check(machine)


@on("sm_90")
@pytest.mark.exhaustive
def test_a_share_starts_inside_a_run_of_tiles(machine):
    served([700 if number % 97 == 50 else number % 5 for number in range(270)], heads=(2, 1)).check(machine)


@on("sm_70")
@pytest.mark.exhaustive
def test_decoding_without_a_producer(machine):
    CASES["decoding"]().check(machine)


@on(*EVERY)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive
def test_every_target(machine, name):
    CASES[name]().check(machine)


@on("sm_80", "sm_90")
@pytest.mark.thinned
@pytest.mark.parametrize("page_size", [1, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (3, 4, 8, 24, 256))])
@pytest.mark.exhaustive
def test_page_sizes(machine, page_size):
    served([270, 25], page_size=page_size, index_type=np.int64, heads_first=page_size % 2 == 0).check(machine)


@on("sm_75", "sm_90", "sm_100")
@pytest.mark.parametrize(
    "how",
    [
        {"sizes": (40, 24), "dtype": BF16, "cache_dtype": E5M2},
        {"sizes": (21, 7)},
        {"sizes": (192, 128), "dtype": BF16},
        {"sizes": (256, 256), "heads": (7, 1)},
        {"sizes": (576, 512), "heads": (2, 1)},
        {"heads": (20, 1), "cache_dtype": E4M3, "dtype": BF16, **LATENT},
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [None, [1, 20]])
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:(?s).*no bfloat16 arithmetic")
@pytest.mark.filterwarnings("ignore:(?s).* spills ")  # with values of 512 that are apart from their keys
def test_sizes_and_types(machine, how, queries):
    served([270, 25], queries, **how).check(machine)


@on("sm_90", "sm_80")
@pytest.mark.thinned
@pytest.mark.parametrize("queries", [[3, 3, 3], pytest.param([1, 5, 70], marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_a_window_sinks_and_a_cap(machine, queries):
    """Pages before the window have been given back, and its first page's early slots hold NaN."""
    case = served([600, 5, 120], queries, window=100)
    case.check(machine, window=100, sinks=np.float32([1, 5, -np.inf, 40]), softcap=1.5)


@on("sm_90")
@pytest.mark.exhaustive
def test_a_window_counts_the_keys_before_a_querys_own(machine):
    case = served([201], window=4)
    case.q[:] = 0
    positions = np.arange(196, 201)
    case.v_cache[case.slots(0, positions)] = positions[:, None, None]
    for window in (4, (4, 0), (4, None)):
        assert (case.run(machine, window=window) == 198).all()


@on("sm_90")
@pytest.mark.exhaustive
def test_scales(machine):
    case = served([300, 20], cache_dtype=E4M3, dtype=BF16)
    case.check(machine, k_scale=np.float32([0.5, 2]), v_scale=3.0, scale=0.1)


@on("sm_80")
@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.exhaustive
def test_a_scale_that_is_not_positive(machine, scale):
    served([70]).check(machine, scale=scale)


@on("sm_90")
@pytest.mark.exhaustive
def test_huge_scores_in_a_tile_that_is_cut(machine):
    case = served([700], dtype=BF16, heads=(1, 1))
    slots = case.slots(0, np.arange(700))
    case.q[:] = case.k_cache[slots] = case.v_cache[slots] = 133120
    assert (case.run(machine) == 133120).all()


@on("sm_90")
@pytest.mark.exhaustive
def test_tokens_outside_every_sequence_and_before_every_key_get_zeros(machine):
    case = served([290, 2, 9], [1, 5, 4], heads=(6, 2))
    case.offsets[0], case.offsets[-1] = 1, 8
    out = case.check(machine)
    assert (out.any((1, 2)) == [0, 0, 0, 0, 1, 1, 1, 1, 0, 0]).all()


@on("sm_90")
@pytest.mark.exhaustive
def test_more_sequences_than_threads(machine):
    lengths = [0] * 300
    lengths[1], lengths[200], lengths[299] = 30, 400, 70
    served(lengths, [int(length > 0) for length in lengths]).check(machine)


@on("sm_90")
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_nothing_to_see(machine, lengths):
    case = served(lengths)
    out, lse = replace(case, k_cache=case.k_cache[:0], v_cache=case.v_cache[:0]).run(machine, return_lse=True)
    assert out.shape == (len(lengths), 4, 64)
    assert not out.any()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize(
    "machine",
    [Machine("sm_80", False)]
    + [pytest.param(Machine(target, False), marks=pytest.mark.exhaustive) for target in ("sm_70", "sm_90", "sm_100")]
    + [pytest.param(Machine(target, True), marks=pytest.mark.gpu) for target in ("sm_70", "sm_80", "sm_90")],
    ids=str,
)
@pytest.mark.parametrize("window", [None, pytest.param(150, marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_batch_invariance(machine, window):
    """A token gets the same bits in a prompt among other sequences, in a shorter chunk, and decoded alone."""
    case, options = served([20, 300, 5], [1, 40, 3], heads=(2, 1)), {"batch_invariant": True, "window": window}
    whole = case.check(machine, **options)
    alone = replace(case, table=case.table[1:2], lengths=np.int32([290]))
    chunk = replace(alone, q=case.q[24:31], offsets=np.int32([0, 7])).run(machine, **options)
    decoded = replace(alone, q=case.q[30:31], offsets=None).run(machine, **options)
    np.testing.assert_array_equal(chunk, whole[24:31])
    np.testing.assert_array_equal(decoded, whole[30:31])


def spoilt(what, page_size=16):
    case = served([40, 270, 9], [1, 1, 1] if what.startswith("offsets") else None, page_size=page_size)
    array, at, value = {
        "a page past the end": (case.table, (1, 2), 2**31 - 1),
        "a negative page": (case.table, (1, 2), -7),
        "a long length": (case.lengths, 1, 2**31 - 1),
        "a negative length": (case.lengths, 1, -3),
        "offsets that fall": (case.offsets, 2, -5),
        "offsets past the end": (case.offsets, 3, 99),
    }[what]
    expected = case.exact()[0][0]
    array[at] = value
    return case, expected


BAD = {
    "a page past the end": r"Page 2147483647 is in `block_table` at \(1, 2\) and the cache has 22 pages",
    "a negative page": "Page -7",
    "a long length": "Sequence 1 has 2147483647 in `key_lengths`, and `block_table` has room for 272",
    "a negative length": "Sequence 1 has -3",
    "offsets that fall": "`query_offsets` has -5 at 2",
    "offsets past the end": "`query_offsets` has 99 at 3",
}


@pytest.mark.parametrize("what", BAD)
@pytest.mark.exhaustive
def test_the_simulator_names_bad_indices(what):
    with pytest.raises(tw.SimulationError, match=BAD[what]):
        spoilt(what)[0].run(SIMULATED)


@on("sm_90")
@pytest.mark.parametrize("what", [what for what in BAD if what != "offsets that fall"])
@pytest.mark.parametrize("page_size", [16, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.thinned
def test_bad_indices_stay_in_bounds_and_spare_other_sequences(machine, what, page_size, checks_off):
    case, expected = spoilt(what, page_size)
    np.testing.assert_allclose(case.run(machine)[0], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"q": random((2, 4, 64))}, {}, "`q` is float16 or bfloat16, not float32"),
        ({"q": random((2, 1, 4, 64), np.float16)}, {}, r"`q` is \[tokens, heads, size\]"),
        ({"q": random((3, 4, 64), np.float16)}, {}, "3 tokens, and `block_table` 2 sequences"),
        ({"q": random((2, 3, 64), np.float16)}, {}, "2 key heads .* must divide the 3 heads"),
        ({"q": random((2, 4, 32), np.float16)}, {}, "head size of `q` is 32, and that of `k_cache` 64"),
        ({"q": random((2, 4, 64), BF16)}, {}, "for a `q` of bfloat16, not float16"),
        ({"v_cache": random((3, 16, 2, 64), E4M3)}, {}, "not float16 and float8_e4m3fn"),
        ({"v_cache": random((3, 8, 2, 64), np.float16)}, {}, "alike but for the size"),
        ({"v_cache": random((3, 16, 2, 520), np.float16)}, {}, "`v_cache` is 520, not 1 to 512"),
        ({"table": random((2, 1))}, {}, "`block_table` is int32 or int64"),
        ({"table": np.int32([0, 1])}, {}, r"`block_table` is \[sequences, most pages\]"),
        ({"table": np.broadcast_to(np.int32(0), (2, 2**26))}, {}, "room for 1,073,741,824 tokens"),
        ({"lengths": np.int32([5])}, {}, "`key_lengths` has 1 elements"),
        ({"lengths": [5, 9]}, {}, "`key_lengths` must be"),
        ({"offsets": np.int32([0, 2])}, {}, "`query_offsets` has 2 elements"),
        ({}, {"window": -1}, "negative"),
        ({}, {"window": 1.5}, "window is"),
        ({}, {"softcap": 0.0}, "softcap is a positive number"),
        ({}, {"scale": np.nan}, "scale must be finite"),
        ({}, {"sinks": random(2)}, "each of the 4 heads"),
        ({}, {"k_scale": random(3)}, "does not broadcast to the key heads"),
        ({}, {"v_scale": -1.0}, "not negative"),
        ({}, {"batch_invariant": "yes"}, "batch_invariant is"),
    ],
)
def test_bad_arguments(change, options, message):
    with pytest.raises(tw.Error, match=message):
        replace(served([5, 9]), **change).run(SIMULATED, **options)
