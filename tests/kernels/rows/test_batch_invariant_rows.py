"""A row of a norm or a softmax, and its gradient, has the same bits in any batch."""

from functools import partial

import pytest
import torch
from products import EVERY_TARGET, sampled
from rowwise import BF16, F32, F64, SLOW, assert_near, on_machine, randn

import tilewright as tw
from tilewright import ops
from tilewright.kernels.common import invariance_benchmark
from tilewright.kernels.rows.benchmark import invariance_trials


def weighted(norm, x, **keywords):
    return norm(x, x.shape[-1], randn(x.shape[-1]).to(x).requires_grad_(), **keywords)


OPS = {
    "rms_norm": partial(weighted, ops.rms_norm),
    "layer_norm": partial(weighted, ops.layer_norm),
    "with a residual": lambda x, **keywords: weighted(ops.rms_norm, x, residual=x.detach(), **keywords)[0],
    "softmax": partial(ops.softmax, dim=-1),
}


def passes(machine, function, x, slopes):
    def run(x, slopes):
        out = function(leaf := x.detach().requires_grad_())
        return out.detach(), *torch.autograd.grad(out, leaf, slopes)

    return on_machine(machine, run, x, slopes)


def assert_rows_match(machine, function, tensors, *selections):
    together = passes(machine, function, *tensors)
    for rows in selections:
        for own, whole in zip(passes(machine, function, *(each[rows] for each in tensors)), together, strict=True):
            assert torch.equal(own, whole[rows])
    return together


@sampled(["sm_90"], EVERY_TARGET)
@pytest.mark.parametrize("op", [op if op == "layer_norm" else pytest.param(op, marks=SLOW) for op in OPS])
def test_contiguous_rows_need_no_keyword(machine, op):
    tensors = randn(11, 77), randn(11, 77, seed=1)
    tensors[0][0] = torch.inf
    assert_rows_match(machine, OPS[op], tensors, slice(3, 4), slice(1, 10))


@sampled([], ["sm_80", "sm_90"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("width", "dtype"), [(8, F32), (1024, F64), (4099, BF16), (9001, F32), (40000, F32)])
def test_nor_do_those_that_are_parked_or_spread_over_a_cluster(machine, op, width, dtype):
    tensors = randn(5, width, dtype=dtype), randn(5, width, dtype=dtype, seed=1)
    assert_rows_match(machine, OPS[op], tensors, slice(3, 4), slice(1, 3), 4)


@sampled(["sm_80"], ["sm_60", "sm_90"])
@pytest.mark.parametrize("op", [op if op == "rms_norm" else pytest.param(op, marks=SLOW) for op in OPS])
@pytest.mark.parametrize("width", [256, pytest.param(9000, marks=SLOW), pytest.param(9001, marks=SLOW)])
def test_rows_of_which_only_some_are_aligned(machine, op, width):
    tensors = [randn(9, width + 1, seed=seed)[:, :width] for seed in range(2)]
    found = assert_rows_match(machine, partial(OPS[op], batch_invariant=True), tensors, slice(4, 5), slice(1, 3))
    dense = passes(machine, OPS[op], *(each.contiguous() for each in tensors))
    assert all(map(torch.equal, found, dense))
    if width == 256:
        assert not all(map(torch.equal, found, passes(machine, OPS[op], *tensors)))


@sampled([], ["sm_90"])
@pytest.mark.parametrize("op", OPS)
def test_rows_that_are_columns_or_are_broadcast(machine, op):
    tensors = randn(9000, 9).T, randn(9, 1).expand(9, 9000)
    assert_rows_match(machine, partial(OPS[op], batch_invariant=True), tensors, slice(4, 5), slice(1, 3))


@sampled([], ["sm_80", "sm_90"])
@pytest.mark.parametrize("shape", [(300, 12), pytest.param((2, 300, 3, 12), marks=SLOW)])
def test_softmax_along_a_leading_axis(machine, shape):
    tensors, axis = (randn(*shape), randn(*shape, seed=1)), shape.index(300)
    function = partial(ops.softmax, dim=axis, batch_invariant=True)
    out, _ = assert_rows_match(machine, function, tensors, (..., slice(4, 5)), (..., slice(1, 4)))
    assert out.is_contiguous()
    assert_near(out, tensors[0].double().softmax(axis))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_more_rows_than_a_grid_has_blocks(op):
    x = torch.randn(140_000, 4096, device="cuda")
    assert torch.equal(OPS[op](x)[-3:], OPS[op](x[-3:]))


def test_what_cannot_be_honoured_is_refused():
    with tw.simulate("sm_80"):
        with pytest.raises(tw.Error, match="mask depends on a row's place"):
            ops.rms_norm(randn(2, 8), 8, dropout_p=0.1, batch_invariant=True)
        for function in OPS.values():
            with pytest.raises(tw.Error, match="batch_invariant is False or True"):
                function(randn(2, 8), batch_invariant=None)


@SLOW
def test_the_benchmark_checks_invariance_and_times_both_ways(monkeypatch):
    def pretended(_, rivals, calls):
        torch.testing.assert_close(*(rival(calls - 1) for rival in rivals))
        return [2e-6, 1e-6]

    monkeypatch.setattr(invariance_benchmark, "device_seconds", pretended)
    trials = list(invariance_trials(torch, 9, 256, "float32", "cpu"))
    with tw.simulate("sm_80"):
        table = invariance_benchmark.cost_table(torch, "", trials)
        assert [row[2:] for row in table.rows] == [["2.0", "1.0", "0.50"]] * 7
        varying = trials[0]._replace(function=lambda x, **_: x * (1 + 2**-23 * (len(x) > 1)), exact=lambda x: x)
        with pytest.raises(tw.Error, match="not batch invariant"):
            invariance_benchmark.measure(torch, varying)
