import math

import numpy as np
import pytest
from machines import poisoned, random
from products import (
    BF16,
    EVERY_TARGET,
    LOWERINGS,
    assert_refused,
    assert_rounded,
    counted,
    force,
    issued,
    matrix,
    repack_everything,
    sampled,
    slow,
    wide,
)

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm import plans as gemm_plans
from tilewright.kernels.gemm.costs import Choice


def written(n, uplo):
    return {"full": np.ones((n, n), bool), "lower": np.tri(n, dtype=bool), "upper": np.tri(n, dtype=bool).T}[uplo]


def check(machine, a, uplo="full", alpha=1.0, beta=0.0, dtype=None):
    """`c` has NaN wherever it must not be read, and -7 wherever it must not be written."""
    n = a.shape[-2]
    old = random((*a.shape[:-1], n), dtype or a.dtype, 3)
    old = np.where(written(n, "lower"), old, old.mT)
    is_read = written(n, "upper" if uplo == "upper" else "lower") & (beta != 0)
    c = np.where(written(n, uplo), np.where(is_read, old, np.nan), -7).astype(old.dtype)
    _, run = counted(machine, ops.syrk, a, c, alpha=alpha, beta=beta, uplo=uplo)
    assert_rounded(c, np.where(written(n, uplo), alpha * wide(a) @ wide(a).mT + beta * wide(old), -7), a.shape[-1] + 1)
    assert uplo != "full" or c.tobytes() == c.mT.tobytes()
    return run


@sampled(["sm_90"], ["sm_80", "sm_75", "sm_120"])
@pytest.mark.parametrize(
    ("uplo", "beta"),
    [
        *[("full", 0.0), ("full", -0.5), ("lower", 0.0), ("upper", -0.5)],
        *(pytest.param(*each, marks=slow) for each in [("lower", -0.5), ("upper", 0.0)]),
    ],
)
def test_triangles(machine, uplo, beta):
    check(machine, random((136, 40), np.float16), uplo, 0.25, beta)


@sampled([], LOWERINGS)
@pytest.mark.parametrize(("uplo", "beta"), [("full", 0.0), ("full", 2.0), ("upper", 2.0)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_large_tiles(machine, monkeypatch, uplo, beta, dtype):
    force(monkeypatch, config=0)
    check(machine, random((328, 24), dtype), uplo, 1.0, beta)


@sampled(["sm_75"], EVERY_TARGET)
@pytest.mark.filterwarnings("ignore:(?s).*has no bfloat16")
@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (np.float64, np.float64),
        (np.float16, np.float32),
        *(pytest.param(each, each, marks=slow) for each in (np.float32, BF16)),
    ],
)
def test_types(machine, dtype, result):
    if run := check(machine, random((72, 40), dtype), "full", 1 / 3, 0.0, result):
        first = {np.float64: 80, np.float16: 70, BF16: 80}.get(dtype, np.inf)
        assert bool(issued(run, "mma")) == (run._target.capability >= first)
        assert dtype != np.float64 or issued(run, "fma.rn.f64") or issued(run, "mma", ".f64.f64")


@sampled(["sm_80"], LOWERINGS)
def test_the_other_triangle_is_left_alone_or_is_zero_in_a_new_result(machine):
    a, c = np.ones((67, 5), np.float16), np.full((67, 67), -7, np.float16)
    returned = machine(ops.syrk, a, c, uplo="lower")
    assert machine.is_gpu or returned is c
    np.testing.assert_array_equal(c, np.where(written(67, "lower"), 5, -7))
    for uplo in ("lower", "upper"):
        poisoned((67, 67), np.float16)  # the allocator gives this out next
        np.testing.assert_array_equal(machine(ops.syrk, a, uplo=uplo), 5 * written(67, uplo))


@sampled([], LOWERINGS)
def test_with_beta_zero_c_is_not_read_and_with_alpha_zero_a_is_not(machine):
    c = poisoned((65, 65), np.float16)
    machine(ops.syrk, np.ones((65, 16), np.float16), c)
    assert (c == 16).all()
    machine(ops.syrk, poisoned((65, 16), np.float16), c, alpha=0, beta=0.5)
    assert (c == 8).all()


@sampled([], LOWERINGS)
@pytest.mark.parametrize("shape", [(3, 70, 24), (2, 3, 9, 8), (1, 1), (5, 0), (0, 5), (0, 4, 4)], ids=str)
def test_batches_and_small_sizes(machine, shape):
    a = random(shape, np.float16)
    assert_rounded(machine(ops.syrk, a, uplo="lower"), np.tril(wide(a) @ wide(a).mT), shape[-1])
    check(machine, a, beta=1.0)


@sampled([], LOWERINGS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_order_in_memory_and_repacked_operands(machine, monkeypatch, dtype):
    check(machine, matrix((72, 40), dtype, order="t"))
    check(machine, random((40, 50), dtype)[:, 1::2])
    repack_everything(monkeypatch)
    for order in "nt":
        check(machine, matrix((67, 35), dtype, order=order))


@sampled([], ["sm_90"])
def test_c_may_be_a(machine):
    a = random((136, 136), np.float16)
    exact = np.where(written(136, "lower"), wide(a) @ wide(a).T + 2 * wide(a), a)
    machine(ops.syrk, a, a, beta=2, uplo="lower")
    assert_rounded(a, exact, 136)


@sampled(["sm_90"], LOWERINGS)
@pytest.mark.parametrize(
    ("uplo", "beta", "config"),
    [
        ("full", 0.0, -1),
        *(pytest.param(*x, marks=slow) for x in [("full", 0.0, 0), ("full", 2.0, -1), ("upper", 2, 0)]),
    ],
)
def test_cut_along_the_depth(machine, monkeypatch, uplo, beta, config):
    force(monkeypatch, config=config, cut=True)
    check(machine, random((59, 600), np.float16), uplo, 0.5, beta)


@sampled(["sm_90"], LOWERINGS)
@pytest.mark.parametrize(("uplo", "beta", "splits"), [pytest.param("full", 0.0, 2, marks=slow), ("lower", 2.0, 1)])
def test_a_last_wave_in_smaller_tiles(machine, monkeypatch, uplo, beta, splits):
    def pick(model, batch, m, *_):
        first, tail = model.configs[0], model.configs[-1]
        finer, side = math.prod(first.group) // math.prod(tail.group), tw.cdiv(m, first.group[0])
        return Choice(first, 1, tail, (model.count(side, side) - 1) * finer, splits)

    force(monkeypatch)
    monkeypatch.setattr(gemm_plans, "pick", pick)
    check(machine, random((272, 136), np.float16), uplo, 0.5, beta)


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_90", marks=slow)])
@pytest.mark.parametrize("tiles", [3, pytest.param(11, marks=slow)])
def test_only_one_triangles_tiles_are_computed(target, tiles, monkeypatch):
    made, counts = force(monkeypatch), []
    for _ in range(2):
        a = random((tiles * made[0].config.group[0] if made else 16, 16), np.float16)
        with tw.simulate(target) as run:
            assert_rounded(ops.syrk(a), wide(a) @ wide(a).T, 16)
        counts.append(sum(line.mmas for line in run.profile.values()))
    assert counts[1] == counts[0] * tiles * (tiles + 1) // 2


A = np.ones((4, 8), np.float16)
C = np.ones((4, 4), np.float16)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.syrk(A.astype(np.int8)), TypeError, "not int8"),
        (lambda: ops.syrk(A[0]), ValueError, "a matrix or a batch"),
        (lambda: ops.syrk(A, 0.5), TypeError, "`c` must be a torch tensor or a NumPy array, not float"),
        (lambda: ops.syrk(1.0, C), TypeError, "`a` must be a torch tensor"),
        (lambda: ops.syrk(A, uplo="L"), ValueError, "uplo is 'full', 'lower' or 'upper'"),
        (lambda: ops.syrk(A, beta=1), ValueError, "no `c` for it to scale"),
        (lambda: ops.syrk(A, alpha=np.ones(1)), TypeError, "alpha must be a real number, not ndarray"),
        (lambda: ops.syrk(A, C, beta="1"), TypeError, "beta must be a real number"),
        (lambda: ops.syrk(A, A.copy()), ValueError, r"`c` has shape \(4, 8\)"),
        (lambda: ops.syrk(A, np.eye(4)), TypeError, "not float64"),
        (lambda: ops.syrk(A, C, out_dtype="f32"), TypeError, "`c` is float16, but out_dtype is float32"),
        (lambda: ops.syrk(A, np.broadcast_to(C[0], (4, 4))), ValueError, "broadcast view"),
    ],
)
def test_bad_arguments(call, kind, message):
    assert_refused(call, kind, message)
