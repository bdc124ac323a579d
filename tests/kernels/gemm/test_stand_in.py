"""The stand-in gives the bits of every choice, with one kernel."""

from math import prod

import numpy as np
import pytest
from machines import poisoned, random
from products import BF16, assert_product, matrix, operands, sampled, slow

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm import plans as gemm_plans
from tilewright.kernels.gemm.configs import Arithmetic, configs_for, stand_in_config
from tilewright.kernels.gemm.costs import Choice
from tilewright.kernels.gemm.stand_in import stand_in
from tilewright.targets import TARGETS

LAUNCHES = gemm_plans.launch_product, gemm_plans.launch_stand_in


def both_ways(machine, monkeypatch, choose, *arguments, **keywords):
    results = []
    monkeypatch.setattr(gemm_plans, "pick", choose)
    for launch in LAUNCHES:
        monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
        monkeypatch.setattr(gemm_plans, "launch_product", launch)
        if machine.is_gpu:
            results.append(machine(ops.matmul, *arguments, **keywords))
        else:
            with tw.simulate(machine.target, exact=True, check=launch is LAUNCHES[1]):
                results.append(ops.matmul(*arguments, **keywords))
    np.testing.assert_array_equal(*(each.view(np.uint8) for each in results))
    return results[0]


def as_it_is(config, splits=1):
    def choose(model, batch, m, n, *_):
        found = config(model.configs)
        groups = batch * tw.cdiv(m, found.group[0]) * tw.cdiv(n, found.group[1])
        return Choice(found, groups) if splits == 1 else Choice(found, 0, found, groups, splits)

    return choose


def with_a_tail(model, batch, m, n, *_):
    first, tail = model.configs[0], model.configs[-1]
    groups = batch * tw.cdiv(m, first.group[0]) * tw.cdiv(n, first.group[1])
    return Choice(first, groups - 1, tail, prod(first.group) // prod(tail.group), 2)


def least_split_in_a_cluster(configs):
    return min((each for each in configs if each.splits > 2), key=lambda each: (each.splits, each.m * each.n))


@sampled(["sm_90"], [])
def test_a_split_within_a_cluster(machine, monkeypatch):
    a, b = operands(9, 40, 712, "nt", BF16)
    split = both_ways(machine, monkeypatch, as_it_is(least_split_in_a_cluster), a, b, out_dtype=np.float32)
    assert_product(split, a, b)
    whole = both_ways(machine, monkeypatch, as_it_is(lambda configs: configs[-1]), a, b, out_dtype=np.float32)
    assert (split != whole).any()


@sampled(["sm_80"], ["sm_60", "sm_70", "sm_75", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (np.float16, "ieee"),
        *(pytest.param(each, "ieee", marks=slow) for each in (np.int8, np.float32, np.float64)),
        pytest.param(np.float32, "tf32", marks=slow),
    ],
)
def test_a_split_through_memory(machine, monkeypatch, dtype, precision):
    a, b = operands(24, 40, 456, "nt", dtype)
    others = {"out_dtype": np.float32} if dtype == np.float16 else {"precision": precision}
    both_ways(machine, monkeypatch, as_it_is(lambda configs: configs[-1], 3), a, b, **others)


def mixed(product, rows, columns, residual):
    return product * rows + rows * columns + residual * 0.3


@sampled(["sm_90"], ["sm_75", "sm_80", "sm_100"])
@pytest.mark.exhaustive
def test_a_split_tail_in_a_batch_with_an_epilogue(machine, monkeypatch):
    a, b = matrix((2, 24, 264), np.float16, 1), matrix((2, 264, 136), np.float16, 2, "t")
    inputs = random((24, 1), seed=3), random(136, seed=4), random((2, 24, 136), seed=5)
    others = {"bias": random(136, np.float16), "activation": "gelu", "epilogue": mixed, "epilogue_inputs": inputs}
    both_ways(machine, monkeypatch, with_a_tail, a, b, out_dtype=np.float32, **others)


@sampled([], ["sm_90"])
@pytest.mark.parametrize("number", range(8))
@pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")  # the largest tiles have no room for this epilogue
def test_every_configuration(machine, monkeypatch, number):
    a, b = operands(*((300, 520, 2248) if machine.is_gpu else (20, 24, 648)), "nt", BF16)
    inputs = random((len(a), 1), seed=3), random(b.shape[1], seed=4), random((len(a), b.shape[1]), seed=5)
    others = {"activation": "gelu", "epilogue": mixed, "epilogue_inputs": inputs} if number % 2 else {}
    monkeypatch.setattr(gemm_plans, "_room", lambda *_: 255)
    monkeypatch.setattr(gemm_plans, "_model", gemm_plans._model.__wrapped__)
    for config in configs_for(TARGETS[90], tw.bfloat16)[number::8]:
        both_ways(machine, monkeypatch, as_it_is(lambda _, found=config: found), a, b, out_dtype=np.float32, **others)


def test_one_kernel_serves_every_choice(monkeypatch):
    monkeypatch.setattr(stand_in, "_specialisations", traces := {})
    monkeypatch.setattr(gemm_plans, "launch_product", gemm_plans.launch_stand_in)
    a, b = operands(136, 264, 136, "nt")
    for choose in (as_it_is(lambda configs: configs[0]), as_it_is(least_split_in_a_cluster), with_a_tail):
        monkeypatch.setattr(gemm_plans, "pick", choose)
        with tw.simulate("sm_90", check=False):
            assert_product(ops.matmul(a, b, out=poisoned((136, 264), np.float16)), a, b)
    assert len(traces) == 1


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_its_tile_divides_all_that_it_must_follow(target):
    for dtype in (tw.int8, tw.float16, tw.float32, tw.float64):
        for arithmetic in (Arithmetic.PLAIN, *[Arithmetic.TF32] * (dtype is tw.float32)):
            own, configs = stand_in_config(target, dtype, arithmetic), configs_for(target, dtype, arithmetic)
            assert configs[0].group[0] % own.m == configs[0].group[1] % own.n == 0
            assert configs[0].splits == 1
            assert all(each.k % own.k == 0 and not (each.may_be_cut and each.splits > 1) for each in configs)


def test_only_plain_products_have_one(monkeypatch):
    found = []
    monkeypatch.setattr(
        gemm_plans, "launch_product", lambda _, product, __: found.append(gemm_plans.has_stand_in(product))
    )
    a, b = operands(16, 16, 16)
    with tw.simulate("sm_90"):
        ops.matmul(a, b, activation="relu")
        ops.matmul(a, b, schedule=lambda number, rows, columns: divmod(number, columns))
        ops.syrk(a)
    assert found == [True, False, False]
