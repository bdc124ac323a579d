"""With `batch_invariant`, a row of a product has the same bits in any batch. MMAs round as the hardware's do."""

from itertools import product

import numpy as np
import pytest
import torch
from building import launched
from machines import random
from products import BF16, EVERY_TARGET, assert_product, matrix, operands, sampled, slow
from rowwise import randn

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm import plans as gemm_plans
from tilewright.kernels.gemm.costs import Choice


def exactly(machine, function, *arguments, **keywords):
    """With enough SMs that a few rows leave most of them idle, as on a GPU."""
    if machine.is_gpu:
        return machine(function, *arguments, **keywords)
    with tw.simulate(machine.target, exact=True, check=False, sms=32):
        return function(*arguments, **keywords)


def invariant(machine, a, b, **keywords):
    wide = {"out_dtype": np.float32} if a.itemsize == 2 else {}  # rounding would hide most differences
    return exactly(machine, ops.matmul, a, b, **{"batch_invariant": True} | wide | keywords)


def assert_same_bits(found, wanted):
    np.testing.assert_array_equal(*(np.ascontiguousarray(each).view(np.uint8) for each in (found, wanted)))


@sampled(["sm_90"], ["sm_75", "sm_80", "sm_100", "sm_120"])
def test_a_row_alone_where_by_default_the_depth_is_split(machine):
    a, b = operands(*((3000, 1024, 8192) if machine.is_gpu else (40, 16, 1024)), "nt")
    a[1], a[-1] = np.inf, np.nan
    together = invariant(machine, a, b)
    assert_product(together[2:-1], a[2:-1], b)
    assert_same_bits(invariant(machine, a[33:34], b), together[33:34])
    if machine.target == "sm_90":
        assert (invariant(machine, a[33:34], b, batch_invariant=False) != together[33:34]).any()
    for rows in (2, 7, 16, 17, 64, 100, 129, 700) if machine.is_gpu else ():
        assert_same_bits(invariant(machine, a[5 : 5 + rows], b), together[5 : 5 + rows])


TYPES = [(np.float16, "ieee"), (BF16, "ieee"), (np.float32, "ieee"), (np.float32, "tf32"), (np.float64, "ieee")]
NO_BFLOAT16 = pytest.mark.filterwarnings("ignore:.*has no bfloat16")


@sampled([], EVERY_TARGET)
@NO_BFLOAT16
@pytest.mark.parametrize(("dtype", "precision"), TYPES)
def test_any_strides_of_the_rows(machine, dtype, precision):
    (a, b), settings = operands(40, 24, 136, "nt", dtype), {"precision": precision, "bias": random(24, dtype)}
    spaced = np.zeros((40, 273), dtype)
    spaced[:, 1::2] = a
    together = invariant(machine, a, b, **settings)
    assert_same_bits(invariant(machine, np.asfortranarray(a)[8:11], b, **settings), together[8:11])
    assert_same_bits(invariant(machine, spaced[7, 1::2], b, **settings), together[7])
    assert_same_bits(
        invariant(machine, a.reshape(4, 10, 136)[:, 3:5], b, **settings), together.reshape(4, 10, 24)[:, 3:5]
    )


def each_choice(monkeypatch, call):
    """Gives what `call` does with each configuration that the planner may pick, with any tuning."""
    found, configs = [], [None]
    while len(found) < len(configs):

        def choose(model, batch, m, n, *_):
            configs[:] = dict.fromkeys(option.config for option in model.options)
            config = configs[len(found)]
            return Choice(config, batch * tw.cdiv(m, config.group[0]) * tw.cdiv(n, config.group[1]))

        monkeypatch.setattr(gemm_plans, "pick", choose)
        monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
        found.append(call())
    assert len(found) > 1
    return found


@sampled([], ["sm_60", "sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
@NO_BFLOAT16
@pytest.mark.parametrize(("dtype", "precision"), TYPES[1:])
@pytest.mark.parametrize("transposes", ["nt", "nn"])
def test_every_tile_and_the_stand_in_give_the_same_bits(machine, monkeypatch, dtype, precision, transposes):
    """The depth ends within a step of one tile and not of another, and one row's sums underflow from below."""
    dtype = np.float16 if dtype is BF16 and machine.target in ("sm_70", "sm_75") else dtype
    a, b = operands(9, 16, 192, transposes, dtype)
    if dtype in (BF16, np.float32):
        a[0], b[:, 0] = -1e-30, 1e-30
    first, *others = each_choice(monkeypatch, lambda: invariant(machine, a, b, precision=precision))
    monkeypatch.undo()
    monkeypatch.setattr(gemm_plans, "launch_product", gemm_plans.launch_stand_in)
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    for other in (*others, invariant(machine, a, b, precision=precision)):
        assert_same_bits(other, first)


@pytest.mark.thinned
@pytest.mark.parametrize("target", EVERY_TARGET)
def test_no_choice_splits_the_depth(monkeypatch, target):
    choices = []
    monkeypatch.setattr(gemm_plans, "launch_product", lambda plan, product, choice: choices.append(choice))

    def is_split(**keywords):
        choices.clear()
        for m, (n, k) in product((1, 130, 4300), ((512, 16384), (4096, 4096))):
            with tw.simulate(target, sms=132):
                ops.matmul(np.empty((m, k), np.float16), np.empty((n, k), np.float16).T, **keywords)
        return [choice.splits > 1 or choice.config.splits > 1 for choice in choices]

    assert any(is_split())
    assert is_split(batch_invariant=True) == [False] * 6


@slow
@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "ieee"), (np.float32, "tf32")])
@pytest.mark.parametrize("transposes", ["nt", "tn"])
def test_no_tile_falls_back_to_another_instruction(monkeypatch, target, dtype, precision, transposes):
    """Two generations' instructions need not round alike, though the simulator's do."""
    a, b = operands(9, 24, 67, transposes, dtype)
    with launched() as programs:

        def call():
            with tw.simulate(target):
                ops.matmul(a, b, precision=precision, batch_invariant=True)

        each_choice(monkeypatch, call)
    assert [note for program in programs for note in program.notes if "by mma.sync" in str(note)] == []


@sampled([], ["sm_80"])
def test_float32_is_not_cut_in_pieces(machine):
    a, b = operands(128, 128, 256, "nt", np.float32)
    assert_same_bits(invariant(machine, a, b, precision="split")[:1], invariant(machine, a[:1], b, precision="split"))


@sampled([], ["sm_90"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_training_gives_the_same_rows_as_inference_and_invariant_gradients(machine, activation):
    def run():
        device, found = "cuda" if machine.is_gpu else "cpu", []
        x, w, slopes = (randn(*shape).to(device) / 4 for shape in ((20, 512), (512, 520), (20, 520)))
        for rows in (slice(None), slice(7, 8)):
            leaf = x[rows].requires_grad_()
            out = ops.matmul(leaf, w, activation=activation, batch_invariant=True)
            found.append((out.detach(), *torch.autograd.grad(out, leaf, slopes[rows])))
        assert all(torch.equal(whole[7:8], own) for whole, own in zip(*found, strict=True))
        assert torch.equal(ops.matmul(x, w, activation=activation, batch_invariant=True), found[0][0])

    exactly(machine, run)


def test_it_is_true_or_false():
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match="batch_invariant is False or True, not 'yes'"):
        ops.matmul(*[matrix((8, 8), np.float16)] * 2, batch_invariant="yes")
