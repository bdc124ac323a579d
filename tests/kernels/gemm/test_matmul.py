import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from machines import Machine, on, poisoned, random, relative_error
from products import BF16, EVERY_TARGET, LOWERINGS, TRANSPOSES, assert_product, assert_refused, force, operands

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm.configs import configs_for
from tilewright.kernels.gemm.kernel import gemm
from tilewright.targets import as_target

# Between them, these two have each operand in each order.
TWO_ORDERS_ALWAYS = [pytest.param(t, marks=[] if t in ("nn", "tt") else [pytest.mark.exhaustive]) for t in TRANSPOSES]


@on(*EVERY_TARGET)
@pytest.mark.parametrize("transposes", TWO_ORDERS_ALWAYS)
@pytest.mark.thinned
def test_ragged_sizes(machine, transposes):
    a, b = operands(136, 72, 104, transposes)
    assert_product(machine(ops.matmul, a, b), a, b)


@on(*(target for target in EVERY_TARGET if target not in ("sm_61", "sm_89", "sm_103")))
@pytest.mark.parametrize(("transposes", "extra"), [("nt", 0), ("tn", 0), ("nn", 3)])
@pytest.mark.thinned
def test_every_configuration(machine, transposes, extra, pytestconfig):
    configs = configs_for(as_target(machine.target), tw.float16)
    if not (machine.is_gpu or pytestconfig.getoption("--everything")):
        configs = configs[["nt", "tn", "nn"].index(transposes) :: 3][:3]  # the first nine, each in one of the orders
    for config in (each for each in configs if not (extra and each.needs_aligned_operands)):
        a, b = operands(2 * config.m + 8 + extra, config.n + 16 + extra, 2 * config.k + 8 + extra, transposes)
        c = poisoned((len(a), b.shape[1]), np.float16)
        machine(gemm, a, b, c, **config.keywords())
        assert_product(c, a, b)


INSTRUCTIONS = {
    "sm_60": ["fma.rn.f32"],
    "sm_61": ["fma.rn.f32"],
    "sm_70": ["mma.sync.aligned.m8n8k4."],
    "sm_75": ["mma.sync.aligned.m16n8k8.", "ldmatrix"],
    "sm_80": ["mma.sync.aligned.m16n8k16.", "ldmatrix", "cp.async.cg"],
    "sm_86": ["mma.sync.aligned.m16n8k16.", "ldmatrix", "cp.async.cg"],
    "sm_89": ["mma.sync.aligned.m16n8k16.", "ldmatrix", "cp.async.cg"],
    "sm_90": ["wgmma.mma_async", "multicast::cluster", "stmatrix", "global.shared::cta.bulk_group", "setmaxnreg"],
    "sm_100": ["tcgen05.mma.cta_group::2", "bytes.cta_group::2", "tcgen05.ld", "stmatrix", "shared::cta.bulk_group"],
    "sm_120": ["mma.sync.aligned.m16n8k16.", "ldmatrix", "cp.async.bulk.tensor.2d.shared::cta.global"],
}
PRODUCTS_IN_ONE = {"sm_60": 32, "sm_61": 32, "sm_70": 4 * 8 * 8 * 4, "sm_75": 16 * 8 * 8, "sm_90": 16 * 256 * 16}
PRODUCTS_IN_ONE["sm_100"] = 256 * 256 * 16


@pytest.mark.parametrize("target", INSTRUCTIONS)
@pytest.mark.parametrize("transposes", TWO_ORDERS_ALWAYS)
@pytest.mark.thinned
def test_instructions_all_do_useful_work_without_bank_conflicts(target, transposes, monkeypatch):
    force(monkeypatch, config=0)
    a, b = operands(256, 256, 64, transposes)
    with tw.simulate(target, sms=2) as run:
        assert_product(ops.matmul(a, b), a, b)
    counts = [sum(n for opcode, n in run.instructions.items() if part in opcode) for part in INSTRUCTIONS[target]]
    assert all(counts)
    assert counts[0] * PRODUCTS_IN_ONE.get(target, 16 * 8 * 16) == 256 * 256 * 64
    assert run.bank_conflicts == 0


@on("sm_90", "sm_80")
@pytest.mark.thinned
def test_bfloat16_over_several_waves(machine):
    a, b = operands(640, 520, 328, "nt", BF16)
    assert_product(machine(ops.matmul, a, b), a, b)


@on("sm_60", "sm_70", "sm_75")
def test_bfloat16_before_ampere_is_right_and_warns_once(machine):
    a, b = operands(40, 24, 48, "nt", BF16)
    a[0, 0] = 2.0**100  # far outside float16
    fresh = tw.kernel(gemm.__wrapped__)
    c = poisoned((40, 24), BF16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            machine(fresh, a, b, c, **configs_for(as_target(machine.target), tw.bfloat16)[-1].keywords())
    assert_product(c, a, b)
    assert len(caught) == 1
    assert "no bfloat16" in str(caught[0].message)
    assert "float16, which" in str(caught[0].message)


@on(*LOWERINGS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 64, 64), (64, 1, 64), (7, 64, 511), (67, 35, 41)])
@pytest.mark.thinned
def test_rows_that_are_not_a_multiple_of_16_bytes(machine, shape):
    for transposes in ("nn", "tt"):
        a, b = operands(*shape, transposes)
        assert_product(machine(ops.matmul, a, b), a, b)


@on(*LOWERINGS)
@pytest.mark.thinned
def test_misaligned_and_strided_views_after_an_aligned_call(machine):
    storage, b = random(64 * 200, np.float16), random((64, 64), np.float16, 1)
    views = [storage[start : start + 4096].reshape(64, 64) for start in range(4)]
    views += [storage[: 64 * 65].reshape(64, 65)[:, :64], storage[: 64 * 128].reshape(64, 128)[:, ::2]]
    views += [np.broadcast_to(storage[:64], (64, 64))]
    for a in views:
        assert_product(machine(ops.matmul, a, b), a, b)
        assert_product(machine(ops.matmul, b, a), b, a)


@on(*LOWERINGS)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.thinned
def test_aligned_views_of_odd_size_touch_nothing_around_them(machine, order):
    def inside_nans(rows, columns):
        whole = np.full((96, 96), np.nan, np.float16, order=order)
        return whole, whole[8 : 8 + rows, 8 : 8 + columns]

    (_, a), (_, b), (around, c) = inside_nans(67, 43), inside_nans(43, 35), inside_nans(67, 35)
    a[:], b[:] = operands(67, 35, 43)
    machine(ops.matmul, a, b, out=c)
    assert_product(c, a, b)
    assert np.isnan(around).sum() == around.size - c.size


def test_negative_strides():
    a, b = operands(40, 48, 56)
    assert_product(Machine("sm_90", False)(ops.matmul, a[::-1], b[:, ::-1]), a[::-1], b[:, ::-1])


@on("sm_90", "sm_80")
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 40, 24), (3, 24, 16)),
        ((3, 40, 24), (24, 16)),
        ((40, 24), (3, 24, 16)),
        ((2, 1, 8, 24), (1, 3, 24, 16)),
        ((2, 1, 2, 1, 8, 8), (2, 1, 2, 8, 8)),
        ((24,), (2, 24, 16)),
        ((2, 16, 24), (24,)),
        ((24,), (24,)),
    ],
)
@pytest.mark.thinned
def test_batches_and_vectors(machine, left, right):
    a, b = random(left, np.float16, 1), random(right, np.float16, 2)
    assert_product(machine(ops.matmul, a, b), a, b)


@on(*LOWERINGS)
def test_zero_sizes(machine):
    for m, n, k in [(0, 8, 8), (8, 0, 8), (8, 8, 0)]:
        out = poisoned((m, n), np.float16)
        machine(ops.matmul, *operands(m, n, k), out=out)
        np.testing.assert_array_equal(out, np.zeros((m, n)))
    assert machine(ops.matmul, random((0, 4, 8), np.float16), random((8, 4), np.float16)).shape == (0, 4, 4)


@on(*LOWERINGS)
def test_float32_result(machine):
    a, b = operands(72, 88, 200)
    result = machine(ops.matmul, a, b, out_dtype=np.float32)
    assert result.dtype == np.float32
    assert relative_error(result, a.astype(np.float64) @ b.astype(np.float64)) < 1e-6


@on("sm_90")
def test_output_may_be_an_operand(machine):
    a, b = operands(200, 200, 200)
    before = a.copy()
    machine(ops.matmul, a, b, out=a)
    assert_product(a, before, b)


@given(st.sampled_from(LOWERINGS), st.sampled_from(TRANSPOSES), *[st.integers(1, 19)] * 3, st.sampled_from([1, 8, 8]))
@pytest.mark.exhaustive
def test_random_shapes(target, transposes, m, n, k, unit):
    a, b = operands(m * unit, n * unit, k * unit, transposes)
    assert_product(Machine(target, False)(ops.matmul, a, b), a, b)


def test_cpu_torch_tensors_give_torch_tensors():
    a, b = torch.randn(40, 24).bfloat16(), torch.randn(16, 24).bfloat16().T
    with tw.simulate("sm_80"):
        result = ops.matmul(a, b)
    torch.testing.assert_close(result, (a.double() @ b.double()).bfloat16())


@pytest.mark.parametrize(
    ("left", "right"),
    [((9, 8), (8, 5)), ((2, 3, 9, 8), (3, 8, 5)), ((1, 9, 8), (2, 8, 5)), ((8,), (2, 8, 5)), ((8,), (8,))],
)
@pytest.mark.thinned
def test_backward_runs_where_forward_ran(left, right):
    torch.manual_seed(0)
    a, b = (torch.randn(shape).half().requires_grad_() for shape in (left, right))
    with tw.simulate("sm_80") as run:
        result = ops.matmul(a, b)
    forward = run.instructions.total()
    weights = torch.randn(result.shape).half()
    ours = torch.autograd.grad(result, (a, b), weights)
    exact = torch.autograd.grad(a.double() @ b.double(), (a, b), weights.double())
    torch.testing.assert_close(ours, exact)
    assert run.instructions.total() > forward


HALF, BYTES = np.ones((4, 4), np.float16), np.ones((4, 4), np.int8)


class Unhashable(list):
    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.matmul(HALF, HALF[:3]), ValueError, "4 columns and `b` has 3 rows"),
        (lambda: ops.matmul(np.stack([HALF] * 2), np.stack([HALF] * 3)), ValueError, "do not broadcast"),
        (lambda: ops.matmul(HALF[0, 0, ...], HALF), ValueError, "at least one axis"),
        (lambda: ops.matmul(HALF, HALF.astype(BF16)), TypeError, "float16 and bfloat16"),
        (lambda: ops.matmul(HALF.astype(complex), HALF), TypeError, "complex128"),
        (lambda: ops.matmul([[1.0]], HALF), TypeError, "`a` must be a torch tensor or a NumPy array, not list"),
        (lambda: ops.matmul(torch.ones(4, 4).half(), HALF), TypeError, "one library.* NumPy and torch"),
        (lambda: ops.matmul(torch.eye(4).half().to_sparse(), torch.eye(4).half()), TypeError, "sparse"),
        (lambda: ops.matmul(HALF, HALF, out_dtype="int32"), TypeError, "not int32"),
        (lambda: ops.matmul(HALF, HALF, out=HALF[:3].copy()), ValueError, r"`out` has shape \(3, 4\)"),
        (lambda: ops.matmul(HALF, HALF, out=HALF.copy(), out_dtype="f32"), TypeError, "`out` is float16"),
        (lambda: ops.matmul(HALF, HALF, out=np.broadcast_to(HALF[0], (4, 4))), ValueError, "broadcast view"),
        (lambda: ops.matmul(np.broadcast_to(HALF[0], (2**31, 4)), HALF), ValueError, "elements at most"),
        (lambda: ops.matmul(HALF, 2.0), TypeError, "`b` must be a torch tensor or a NumPy array, not float"),
        (lambda: ops.matmul(None, None), TypeError, "was given none"),
        (lambda: ops.matmul(HALF, HALF, out=0), TypeError, "`out` must be a torch tensor"),
        (lambda: ops.matmul(*[HALF.astype("float8_e5m2")] * 2), TypeError, "scaled_matmul multiplies fp8"),
        (lambda: ops.matmul(HALF, HALF, bias=1.0), TypeError, "`bias` must be a torch tensor"),
        (lambda: ops.matmul(HALF, HALF, bias=np.ones(4)), TypeError, "bias of a float16 product .* not float64"),
        (lambda: ops.matmul(BYTES, BYTES, bias=HALF), TypeError, "is int32, not float16"),
        (lambda: ops.matmul(HALF, HALF, bias=HALF[0, :3]), ValueError, r"`bias` has shape \(3,\)"),
        (lambda: ops.matmul(HALF, HALF, bias=HALF[None]), ValueError, "does not broadcast"),
        (lambda: ops.matmul(HALF, HALF, activation=["relu"]), ValueError, "activation is None, 'relu'"),
        (lambda: ops.matmul(BYTES, BYTES, activation="gelu"), ValueError, "only activation of an int8 product"),
        (lambda: ops.matmul(HALF, HALF, precision="high"), ValueError, "precision is 'ieee', 'tf32' or 'split'"),
        (lambda: ops.matmul(np.eye(4), np.eye(4), precision="tf32"), ValueError, "these are float64"),
        (lambda: ops.matmul(HALF, HALF, epilogue="relu"), TypeError, "epilogue must be a function"),
        (lambda: ops.matmul(HALF, HALF, epilogue=Unhashable()), TypeError, "must be hashable"),
        (lambda: ops.matmul(HALF, HALF, epilogue=tw.maximum), TypeError, "called with the product and 0"),
        (lambda: ops.matmul(HALF, HALF, epilogue=lambda x: x.sum(0)), TypeError, "must return a tile of the shape"),
        (lambda: ops.matmul(HALF, HALF, epilogue_inputs=[HALF]), ValueError, "no epilogue to take them"),
        (lambda: ops.matmul(HALF, HALF, epilogue=tw.maximum, epilogue_inputs=HALF), TypeError, "a tuple or list"),
        (lambda: ops.matmul(HALF, HALF, epilogue=tw.maximum, epilogue_inputs=[None]), TypeError, "not None"),
        (lambda: ops.matmul(HALF, HALF, epilogue=tw.maximum, epilogue_inputs=["1"]), TypeError, r"inputs\[0\]` must"),
        (lambda: ops.matmul(HALF, HALF, schedule=lambda n: n), TypeError, "a number, rows and columns"),
    ],
)
def test_bad_arguments(call, kind, message):
    assert_refused(call, kind, message)


def test_cpu_arrays_outside_the_simulator():
    with pytest.raises(tw.Error, match=r"tw\.simulate"):
        ops.matmul(HALF, HALF)


def test_new_sizes_trace_nothing_new(monkeypatch):
    monkeypatch.setattr(gemm, "_specialisations", {})
    with tw.simulate("sm_90"):
        for m in range(1, 60, 3):
            a, b = operands(m, 16, 8)
            assert_product(ops.matmul(a, b), a, b)
    assert len(gemm._specialisations) <= len(configs_for(as_target("sm_90"), tw.float16))
