"""What the cost model may choose, and that whatever it chooses is right."""

from contextlib import nullcontext

import numpy as np
import pytest
from machines import on, poisoned, random
from products import assert_product, assert_rounded, choices, operands, slow, wide

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm import plans as gemm_plans
from tilewright.kernels.gemm.benchmark import random_shapes
from tilewright.kernels.gemm.configs import configs_for
from tilewright.kernels.gemm.costs import Choice, Gpu, Model, estimates, example_choices, pick
from tilewright.kernels.gemm.kernel import gemm
from tilewright.kernels.gemm.tile_scheduler import in_bands
from tilewright.kernels.gemm.tunings import built_in
from tilewright.targets import as_target

HOPPER = as_target("sm_90")
CONFIGS = configs_for(HOPPER, tw.float16)
SAMPLED = (
    "112x128x128B, warps 1x4, ping-pong",
    "64x80x128B, warps 4x1",
    "64x128x128B, warps 4x1, cluster 4x1, splits 2",
    "16x64x128B, warps 1x4, splits 4, 2 in an SM",
)


def named(name):
    return next(config for config in CONFIGS if config.name(tw.float16) == name)


@on("sm_90")
@pytest.mark.parametrize(
    "config",
    [pytest.param(each, marks=[] if each in map(named, SAMPLED) else slow) for each in CONFIGS],
    ids=lambda config: config.name(tw.float16),
)
@pytest.mark.filterwarnings("ignore:(?s).* spills ")  # it lifts the limit that keeps a bias off the largest tiles
def test_every_tile_whole_and_cut_with_a_bias(machine, monkeypatch, config):
    (a, b), bias = operands(config.m - 3, config.n + 8, 3 * config.k, "nt"), random(config.n + 8, np.float16)
    monkeypatch.setattr(gemm_plans, "_room", lambda *_: 255)
    monkeypatch.setattr(gemm_plans, "_model", gemm_plans._model.__wrapped__)
    groups = tw.cdiv(b.shape[1], config.group[1])
    for choice in (Choice(config, groups), *[Choice(config, 0, config, groups, 2)] * config.may_be_cut):
        monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
        monkeypatch.setattr(gemm_plans, "pick", lambda *_, chosen=choice: chosen)
        with nullcontext() if machine.is_gpu else tw.simulate("sm_90", sms=8):
            result = machine(ops.matmul, a, b, bias=bias) if machine.is_gpu else ops.matmul(a, b, bias=bias)
        assert_rounded(result, wide(a) @ wide(b) + bias, a.shape[1])


@on("sm_90")
@pytest.mark.parametrize("name", ["64x64x128B, warps 4x1, splits 4", SAMPLED[-1]])
def test_a_cluster_that_splits_the_depth_may_have_several_tasks(machine, name):
    config = named(name)
    a, b = operands(config.m - 1, 3 * config.n, 5 * config.k, "nt")
    machine(gemm, a, b, c := poisoned((len(a), b.shape[1]), np.float16), grid=4, **config.keywords())
    assert_product(c, a, b)


def model_of(target=HOPPER, sms=132, memory_rate=None):
    configs = configs_for(target, tw.float16)
    return Model(Gpu(target, sms, memory_rate, built_in()), configs, configs, tw.float16, tw.float16)


def kernels_of(choice):
    config, whole, tail, _, splits = choice
    return {config if whole else None, (config, tail, splits > 1) if tail else None} - {None}


@pytest.mark.parametrize(("target", "sms"), [("sm_90", 132), ("sm_90", 3), ("sm_80", 108)])
def test_every_choice_covers_the_product_once_with_kernels_that_the_examples_have(target, sms):
    model = model_of(as_target(target), sms)
    known = set().union(*map(kernels_of, example_choices(model)))
    for m, n, k in [*random_shapes(3, 40), (1, 1, 0), (2**31 - 1, 8, 1)]:
        for choice in choices(model, 3, m, n, k, 0, 0):
            (_, whole, tail, cut, splits), (rows, columns) = choice, choice.config.group
            left = cut * np.prod(tail.group) / (rows * columns) if tail else 0
            assert whole + left == 3 * tw.cdiv(m, rows) * tw.cdiv(n, columns)
            assert {type(whole), type(cut), type(splits)} == {int}
            assert splits == 1 or splits <= tw.cdiv(k, tail.k)
            assert kernels_of(choice) <= known


def test_few_tiles_share_their_depth_and_a_large_product_does_not():
    model = model_of()
    assert pick(model, 1, 16, 1024, 8192, 0, 0).config.splits > 1
    assert pick(model, 1, 512, 512, 65536, 0, 0).splits > 1
    assert pick(model, 1, 4096, 4096, 4096, 0, 0).config[:2] == (128, 256)


def test_rows_off_sectors_cost_more():
    on_lines, off_sectors = (estimates(model_of(), 1, 2048, 1024, 4096, pitch, pitch) for pitch in (8192, 8208))
    assert (on_lines < off_sectors).all()


def test_a_thin_product_follows_the_memorys_rate():
    slower, faster = (estimates(model_of(memory_rate=rate), 1, 8, 16384, 16384, 0, 0).min() for rate in (1e6, 2e6))
    assert slower / faster == pytest.approx(2, rel=0.05)


def test_the_benchmarks_shapes_have_thin_ones_among_them():
    shapes = random_shapes()
    assert len(set(shapes)) == 100
    assert sum(m <= 64 for m, _, _ in shapes) >= 25
    assert min(m for m, _, _ in shapes) < 4


@on("sm_90")
def test_a_last_wave_in_clusters_of_another_shape(machine, monkeypatch):
    tail = next(config for config in CONFIGS if config[:2] == (128, 128) and config.cluster == (2, 2))
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    monkeypatch.setattr(gemm_plans, "pick", lambda *_: Choice(CONFIGS[0], 1, tail, 1))
    a, b = operands(250, 400, 64, "nt")
    assert_rounded(machine(ops.matmul, a, b), wide(a) @ wide(b), 64)


@pytest.mark.parametrize(("transposes", "side", "is_odd"), [("nt", "n", True), ("nn", "n", False), ("tn", "m", False)])
def test_only_a_side_that_runs_across_rows_may_be_odd(monkeypatch, transposes, side, is_odd):
    offered = []
    monkeypatch.setattr(gemm_plans, "pick", lambda model, *_: offered.extend(model.configs))
    monkeypatch.setattr(gemm_plans, "launch_product", lambda *_: None)
    with tw.simulate("sm_90"):
        ops.matmul(*operands(64, 64, 64, transposes))
    assert any(getattr(config, side) % 64 for config in offered if getattr(config, side) > 64) == is_odd


@tw.kernel(warps=1)
def places_in_bands(out, rows, columns):
    for number in range(tw.thread_index(), rows * columns, 32):
        out[number, 0], out[number, 1] = in_bands(number, rows, columns)


@pytest.mark.parametrize(
    ("rows", "heights"), [(1, [1]), (8, [8]), (11, [11]), (12, [8, 4]), (17, [8, 9]), (23, [8, 8, 7])]
)
def test_bands_cover_every_tile_and_none_is_thin(rows, heights):
    out = np.zeros((3 * rows, 2), np.int32)
    with tw.simulate("sm_80"):
        places_in_bands(out, rows, 3)
    tops = np.cumsum([0, *heights])
    assert out.tolist() == [
        [top + i, j] for top, n in zip(tops, heights, strict=False) for j in range(3) for i in range(n)
    ]


@pytest.mark.parametrize(("depth", "is_offered"), [(64, True), (67, False)])
def test_the_largest_tiles_are_not_offered_where_the_producer_must_copy(monkeypatch, depth, is_offered):
    offered = []
    monkeypatch.setattr(gemm_plans, "pick", lambda model, *_: offered.extend(model.configs))
    monkeypatch.setattr(gemm_plans, "launch_product", lambda *_: None)
    with tw.simulate("sm_90"):
        ops.matmul(*operands(64, 64, depth, "nt"))
    assert any(config[:2] == (256, 208) for config in offered) == is_offered
