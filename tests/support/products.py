"""What the tests of the matrix products share."""

import ml_dtypes
import numpy as np
import pytest
from machines import Machine, random

import tilewright as tw
from tilewright.kernels.gemm import plans as gemm_plans
from tilewright.kernels.gemm.costs import choice_of, estimates
from tilewright.targets import TARGETS

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
# test_targets.py holds each of these to the other's programs, so only that one need be run.
TWINS = {72: 70, 87: 80, 88: 86, 101: 100, 107: 103, 110: 100, 121: 120}
EVERY_TARGET = [target.name for target in TARGETS.values() if target.capability not in TWINS]
LOWERINGS = ["sm_90", "sm_80", "sm_75"]
TRANSPOSES = ["nn", "nt", "tn", "tt"]
slow = pytest.mark.exhaustive


def sampled(usual, others):
    """As `on`, but only `make test-all` simulates the other targets."""
    machines = [
        pytest.param(Machine(target, False), id=f"simulated-{target}", marks=[] if target in usual else [slow])
        for target in dict.fromkeys((*usual, *others))
    ]
    machines += [
        pytest.param(Machine(target, True), id=f"gpu-{target}", marks=pytest.mark.gpu)
        for target in dict.fromkeys((*usual, *others))
    ]
    return pytest.mark.parametrize("machine", machines)


def matrix(shape, dtype, seed=0, order="n"):
    if order == "t":
        return matrix((*shape[:-2], shape[-1], shape[-2]), dtype, seed).swapaxes(-1, -2)
    if dtype == np.int8:
        return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)
    return random(shape, dtype, seed)


def operands(m, n, k, transposes="nn", dtype=np.float16):
    return matrix((m, k), dtype, 1, transposes[0]), matrix((k, n), dtype, 2, transposes[1])


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_rounded(result, exact, depth):
    """Every element is the exact one, rounded once, but for the error in a sum of `depth` terms near 1."""
    assert result.shape == exact.shape
    if result.dtype.kind == "i":
        return np.testing.assert_array_equal(result, exact)
    per_term = 4e-15 if result.dtype == np.float64 else 2e-6
    last_place = float(ml_dtypes.finfo(result.dtype).eps)
    return np.testing.assert_allclose(wide(result), exact, rtol=last_place, atol=per_term * (depth + 0.5))


def assert_product(result, a, b):
    assert_rounded(result, wide(a) @ wide(b), a.shape[-1])


def counted(machine, function, /, *args, **kwargs):
    """The result, and the simulator's run; None on the GPU."""
    if machine.is_gpu:
        return machine(function, *args, **kwargs), None
    with tw.simulate(machine.target) as run:
        return function(*args, **kwargs), run


def issued(run, *parts):
    return sum(count for opcode, count in run.instructions.items() if all(part in opcode for part in parts))


def choices(model, *sizes):
    """All that the model weighs for `pick`'s arguments."""
    return [choice_of(model, number, *sizes[:4]) for number in range(len(estimates(model, *sizes)))]


def force(monkeypatch, *, config=-1, cut=False):
    """Takes the choice from the cost model, and gives a list that holds the choices made."""
    made = []

    def pick(model, *sizes):
        every = [each for each in choices(model, *sizes) if (each.tail or each.config) == model.configs[config]]
        made.append(next(each for each in every if bool(each.cut) == cut))
        return made[-1]

    monkeypatch.setattr(gemm_plans, "pick", pick)
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    return made


def repack_everything(monkeypatch):
    monkeypatch.setattr(gemm_plans, "_WORTH_REPACKING", 0)
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})


def assert_refused(call, kind, message):
    with tw.simulate("sm_80"), pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, tw.Error)
