"""What `sample` draws: its distribution, its cuts, and what a row's token may depend on."""

import numpy as np
import pytest
import torch
from machines import random
from products import BF16, EVERY_TARGET, sampled, slow
from transformers.generation import logits_process as warpers

import tilewright as tw
from tilewright import ops
from tilewright.kernels.sampling.configs import RUN, draw_config
from tilewright.kernels.sampling.formulas import fault_in, probabilities

INF, NAN = np.inf, np.nan
SM_90 = sampled(["sm_90"], [])


def per_row(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seeds=None):
    """Every setting as a tensor, so that the tests share one kernel."""
    floats = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    settings = {name: np.full(rows, value, np.float32) for name, value in floats.items()}
    seeds = np.arange(rows) if seeds is None else np.array(seeds)
    return settings | {"top_k": np.full(rows, top_k, np.int32), "seeds": seeds, "return_valid": True}


def drawn(machine, logits, **settings):
    tokens, valid = machine(ops.sample, logits, **per_row(len(logits), **settings))
    assert valid.all()
    return tokens


def many_draws(machine, row, count, **settings):
    """With no search for races, which the other tests make."""
    logits = np.tile(row, (count, 1))
    if machine.is_gpu:
        return machine(ops.sample, logits, **settings)[0]
    with tw.simulate(machine.target, check=False, size_limit=2**28):
        return ops.sample(logits, **settings)[0]


def exact(row, **settings):
    return probabilities(torch, torch.from_numpy(row.astype(np.float64))[None], **settings)[0].numpy()


def assert_distributed(tokens, chances):
    """Pearson's test, with the unlikely tokens pooled. A right sampler fails it once in 100,000 seeds."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    order = np.argsort(-expected)[: np.count_nonzero(chances)]
    pools = (np.cumsum(expected[order]) - expected[order]) // max(len(tokens) / 64, 8)
    pools = np.unique(pools, return_inverse=True)[1]
    if expected[order][pools == pools[-1]].sum() < 4:
        pools = np.minimum(pools, pools[-1] - 1)
    found, wanted = (np.bincount(pools, each[order]) for each in (counts, expected))
    assert len(found) > 1
    halves = torch.tensor([len(found) - 1, ((found - wanted) ** 2 / wanted).sum()], dtype=torch.float64) / 2
    assert torch.special.gammaincc(*halves) > 1e-5


def scattered(vocabulary, values, rest=-INF, dtype=np.float32):
    """A row with these values at the first and last places, and at random ones."""
    places = 1 + np.random.default_rng(0).choice(vocabulary - 2, len(values), replace=False)
    places[:2] = vocabulary - 1, 0
    row = np.full(vocabulary, rest, dtype)
    row[places] = values
    return row, places


@pytest.mark.parametrize("seed", range(1, 3))
def test_the_formula_is_that_of_transformers_and_with_min_p_first_that_of_vllm(seed):
    logits = torch.from_numpy(2 * random((6, 200), np.float64, seed))
    settings = {"temperature": 0.5 + seed / 3, "top_k": 10 + 40 * seed, "top_p": 0.95 - seed / 10, "min_p": 0.04}
    kinds = warpers.TemperatureLogitsWarper, warpers.TopKLogitsWarper, warpers.TopPLogitsWarper
    scale, *cuts = (kind(value) for kind, value in zip(kinds, settings.values(), strict=False))
    min_p = warpers.MinPLogitsWarper(settings["min_p"])
    for min_p_first, chain in ((False, [scale, *cuts, min_p]), (True, [scale, min_p, *cuts])):
        theirs = warpers.LogitsProcessorList(chain)(None, logits).softmax(-1)
        torch.testing.assert_close(probabilities(torch, logits, **settings, min_p_first=min_p_first), theirs)


@SM_90
def test_the_distribution_after_every_filter(machine):
    row, _ = scattered(304, [3.0, 2.5, 2.0, 1.5, 1.25, 1.0, 0.5, 0.25], rest=0.0)
    settings, count = {"temperature": 0.8, "top_k": 7, "top_p": 0.85, "min_p": 0.02}, 10**5 if machine.is_gpu else 64
    assert np.count_nonzero(exact(row, **settings)) == 4
    assert_distributed(many_draws(machine, row, count, **per_row(count, **settings)), exact(row, **settings))


FILTERS = [
    {},
    {"temperature": 0.4},
    {"top_k": 37, "temperature": 3.0},
    {"top_p": 0.9},
    {"top_p": 0.15, "temperature": 4.0},  # most candidates fall, so there are several turns
    {"min_p": 0.05},
    {"top_k": 300, "top_p": 0.7, "min_p": 0.1, "temperature": 1.5},
    {"top_p": 0.7, "min_p": 0.1, "temperature": 1.5, "min_p_first": True},
]


@sampled([], ["sm_90"])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_the_distribution_by_the_generator(machine, settings):
    row, count = (2 * random(1000)).astype(BF16), 10**5 if machine.is_gpu else 500
    np.random.seed(0)
    torch.manual_seed(0)
    assert_distributed(many_draws(machine, row, count, **settings, return_valid=True), exact(row, **settings))


@sampled([], ["sm_90"])
@pytest.mark.parametrize("vocabulary", [50257, 128256, 600_000])
def test_the_distribution_over_positions_in_a_long_row(machine, vocabulary):
    row, count = (3 * random(vocabulary)).astype(np.float16), 2000 if machine.is_gpu else 100
    settings = {"top_p": 0.8, "seeds": 5, "positions": np.arange(count), "return_valid": True}
    assert_distributed(many_draws(machine, row, count, **settings), exact(row, top_p=0.8))


# Logits, settings, and how many of the first stay. They are so alike that a few draws find each.
CUTS = {
    "top-k keeps a tie": ([0.25, 0.125, 0.125, 0.124], {"top_k": 2}, 3),
    "top-p keeps a tie": ([0.25, 0.125, 0.125, 0.124], {"top_p": 0.3}, 3),
    "the zeros tie": ([0.0, -0.0, -1e-30, -1e-30], {"top_k": 1}, 2),
    "top-p stops where the mass is reached": ([0.0, 0.0, -1e-30, -1e-30], {"top_p": 0.5}, 2),
    "top-p of 0 keeps the greatest": ([-5.0, -5.0, -5.01, -5.01], {"top_p": 0.0}, 2),
    "top-p takes its share of the top k": ([0.04, 0.03, 0.02, 0.01, 0.0, 0.0], {"top_k": 4, "top_p": 0.45}, 2),
    "min-p comes after top-p": ([0.02, 0.01, -0.1, -0.1, -0.1], {"top_p": 0.4, "min_p": 0.95}, 2),
    "min-p is of the tempered weights": ([8.0, 6.0, 4.0, 4.0], {"min_p": 0.7, "temperature": 10.0}, 2),
    "min-p between neighbouring floats": ([2.0**27, 2.0**27 - 8], {"min_p": 0.7, "temperature": 16.0}, 1),
    "top-k past all that show": ([1.0, 1.0], {"top_k": 50}, 2),
    "the lowest floats": ([np.finfo(np.float32).min] * 2, {"top_p": 0.9, "top_k": 5}, 2),
    "the least temperature": ([3e38, 3e38, 2e38, -3e38], {"temperature": 1e-45}, 2),
}


@SM_90
@pytest.mark.thinned
@pytest.mark.parametrize("name", CUTS)
@pytest.mark.thinned
def test_cuts(machine, name):
    values, settings, kept = CUTS[name]
    row, places = scattered(304, values)
    assert set(np.flatnonzero(exact(row, **settings))) == set(places[:kept])
    count = 1000 if machine.is_gpu else 14
    assert set(many_draws(machine, row, count, **per_row(count, **settings))) == set(places[:kept])


@sampled([], ["sm_80"])
def test_min_p_may_come_first(machine):
    values, settings, _ = CUTS["min-p comes after top-p"]
    row, places = scattered(304, values)
    assert set(many_draws(machine, row, 16, **per_row(16, **settings), min_p_first=True)) == {places[0]}


@SM_90
def test_rows_that_have_no_distribution_get_a_token_and_are_not_valid(machine):
    logits = np.tile(random(304), (8, 1))
    logits[0], logits[1], logits[2, ::2], logits[2, 1::2] = -INF, NAN, NAN, -INF
    logits[3, :300], logits[3, 301:] = NAN, -INF
    logits[4, 170] = logits[5, 170] = logits[5, 200] = logits[6, 303] = INF
    logits[6, 302], logits[7, 5] = NAN, 100
    for settings in ({}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}, {"temperature": 0}):
        tokens, valid = machine(ops.sample, logits, **per_row(8, **settings))
        assert tokens[5] in ((170,) if "temperature" in settings else (170, 200))
        assert np.delete(tokens, 5).tolist() == [0, 0, 0, 300, 170, 303, 5]
        assert valid.tolist() == [False] * 7 + [True]


@SM_90
def test_a_setting_out_of_range_is_the_nearest_within_it(machine):
    pairs = {"temperature": [(-1, 0), (NAN, 0), (INF, 3.4028234e38)], "top_k": [(-1, 0)]}
    pairs |= {name: [(-0.5, 0), (NAN, 0), (7, 1)] for name in ("top_p", "min_p")}
    cases = [(name, value) for name, each in pairs.items() for pair in each for value in pair]
    settings = per_row(len(cases), seeds=np.arange(len(cases)) // 2)
    for row, (name, value) in enumerate(cases):
        settings[name][row] = value
    tokens, valid = machine(ops.sample, np.tile(random(304), (len(cases), 1)), **settings)
    assert tokens[::2].tolist() == tokens[1::2].tolist()
    assert valid.tolist() == [False, True] * (len(cases) // 2)


MIXED = {"temperature": [1, 0, 0.7, 2], "top_k": [0, 5, 20, 0], "top_p": [0.9, 1, 0.8, 0.3], "min_p": [0, 0, 0, 0.01]}


def assert_mixed(tokens, logits):
    logits, others = logits.astype(np.float32), [0, 2, 3]
    assert tokens[1] == logits[1].argmax()
    settings = {name: torch.tensor(values)[others] for name, values in MIXED.items()}
    assert fault_in(torch, *(torch.from_numpy(each[others]) for each in (tokens, logits)), **settings) is None


@sampled(["sm_60"], EVERY_TARGET)
@pytest.mark.parametrize("dtype", [BF16, pytest.param(np.float16, marks=slow), pytest.param(np.float32, marks=slow)])
def test_every_target_and_type(machine, dtype):
    logits = (2 * random((4, 777))).astype(dtype)
    assert_mixed(drawn(machine, logits, **MIXED), logits)


@sampled([], ["sm_75", "sm_90"])
@pytest.mark.parametrize("vocabulary", [1, 2, 127, 129, 16384, 16385, 65537, 262144, 262145, 800_003])
def test_any_vocabulary(machine, vocabulary):
    padded = np.full((4, vocabulary + 8), 100, np.float16)
    padded[:, :vocabulary] = 2 * random((4, vocabulary))
    padded[1, [vocabulary - 1, vocabulary // 2]] = 20
    assert_mixed(drawn(machine, padded[:, :vocabulary], **MIXED), padded[:, :vocabulary])


@sampled([], ["sm_90"])
def test_an_argmax_is_the_first_even_if_a_later_one_has_an_earlier_cell(machine):
    layer = RUN * draw_config(10**6).cells
    logits = np.zeros((1, 2 * layer), np.float16)
    logits[0, [layer - 3, layer - 1, layer + 1]] = 1
    assert machine(ops.sample, logits, temperature=0).tolist() == [layer - 3]


@SM_90
def test_a_seeded_row_ignores_the_rest_of_the_batch(machine):
    logits, seeds = 2 * random((4, 304)), np.array([7, -1, 2**40, 7])
    together = drawn(machine, logits, **MIXED, seeds=seeds)
    assert_mixed(together, logits)
    for rows in ([3, 0], [2, 2, 1]):
        settings = {name: np.array(values)[rows] for name, values in MIXED.items()}
        assert drawn(machine, logits[rows], **settings, seeds=seeds[rows]).tolist() == together[rows].tolist()


@sampled([], ["sm_90"])
def test_nor_does_it_matter_how_its_settings_are_given_or_where_it_lies(machine):
    logits = 2 * random((4, 304))
    together = drawn(machine, logits, **MIXED)
    for row in range(4):
        own = {name: values[row] for name, values in MIXED.items() if values[row] != (name == "top_p")}
        assert machine(ops.sample, logits[row], **{"temperature": 0} | own, seeds=row) == together[row]
    shifted, spaced = np.full((4, 307), NAN, np.float32)[:, 1:305], np.full((4, 608), NAN, np.float32)[:, ::2]
    shifted[:] = spaced[:] = logits
    backwards = [] if machine.is_gpu else [logits[:, ::-1].copy()[:, ::-1]]  # torch has no such strides
    for moved in (shifted, spaced, *backwards, np.asfortranarray(logits)):
        assert drawn(machine, moved, **MIXED).tolist() == together.tolist()


@sampled(["sm_90"], ["sm_100", "sm_120"])
def test_nor_how_many_blocks_share_it(machine):
    logits, found = (2 * random((2, 70_000))).astype(BF16), []
    settings = {"top_p": 0.6, "seeds": np.array([3, 4])}
    if machine.is_gpu:
        for copies in (1, 20, 200):
            found.append(
                machine(ops.sample, np.tile(logits, (copies, 1)), top_p=0.6, seeds=np.tile([3, 4], copies))[:2]
            )
    for sms in () if machine.is_gpu else (2, 4):
        with tw.simulate(machine.target, sms=sms) as run:
            found.append(ops.sample(logits, **settings))
        assert any("cluster" in name for name in run.instructions) == (sms == 4)
    assert all(each.tolist() == found[0].tolist() for each in found)
    assert fault_in(torch, torch.from_numpy(found[0]), torch.from_numpy(logits.astype(np.float32)), top_p=0.6) is None


@sampled([], ["sm_80"])
def test_leading_axes_and_settings_that_broadcast(machine):
    logits = random((3, 2, 200)).swapaxes(0, 1)
    settings = {"temperature": np.array([[0.0], [9.0]]), "top_k": np.array([1, 0, 1]), "top_p": np.array(1, np.float16)}
    tokens = machine(ops.sample, logits, **settings, seeds=np.arange(6, dtype=np.int32).reshape(2, 3))
    assert tokens.dtype == np.int64
    assert (tokens == logits.argmax(-1)).tolist() == [[True] * 3, [True, False, True]]
