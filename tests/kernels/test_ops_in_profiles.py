"""What torch's profiler and FLOP counter say of the ops."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from torch.utils import flop_counter
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright import distributed, ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def random(request):
    torch.manual_seed(0)
    with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
        yield lambda *shape: torch.randn(shape, device=request.param, dtype=torch.half, requires_grad=True)


def meta(*shape, dtype=torch.half):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype is torch.half)


def flops(function, *arguments, **keywords):
    """Forward, and backward."""
    with FlopCounterMode(display=False) as counter:
        result = function(*arguments, **keywords)
        forward = counter.get_total_flops()
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    return forward, counter.get_total_flops() - forward


def test_a_profile_has_each_call_with_its_shapes_and_kernels(random):
    x, gain, weight = random(8, 32), random(32), random(32, 16)
    with torch.profiler.profile(record_shapes=True) as profile:
        ops.matmul(ops.rms_norm(x, 32, gain), weight).sum().backward()
        with torch.no_grad():
            ops.matmul(x, weight)
    events = [event for event in profile.events() if event.name.startswith("tilewright::")]
    assert [(event.name.removeprefix("tilewright::"), event.input_shapes[:2]) for event in events] == [
        ("rms_norm", [[8, 32], [32]]),
        ("matmul", [[8, 32], [32, 16]]),
        ("matmul", [[8, 16], [16, 32]]),
        ("matmul", [[32, 8], [8, 16]]),
        ("rms_norm_backward", [[8, 32], [32]]),
        ("matmul", [[8, 32], [32, 16]]),
    ]
    assert all(bool(event.kernels) == x.is_cuda for event in events)


def test_a_users_op_shows_once_under_autocast_and_an_error_ends_it():
    @tw.op(autocast="low", name="halved")
    def function(x, fails=False):
        if fails:
            raise ValueError
        return x / 2

    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
        with pytest.raises(ValueError):
            function(torch.ones(2), fails=True)
        function(torch.ones(3))
    events = [event for event in profile.events() if event.name == "tilewright::halved"]
    assert [(event.input_shapes, event.cpu_parent) for event in events] == [([[2]], None), ([[3]], None)]


def test_a_layer_counts_as_torchs_does(random):
    x, weight, bias = random(2, 4, 32), random(16, 32), random(16)
    assert flops(lambda: ops.matmul(x, weight.T, bias=bias)) == flops(functional.linear, x, weight, bias)


@pytest.mark.parametrize("shapes", [((3, 5, 7), (3, 7, 9)), ((5, 7), (3, 7, 9)), ((2, 1, 5, 7), (3, 7, 9))], ids=str)
def test_batched_products_count_as_torchs_do(shapes):
    a, b = (meta(*shape) for shape in shapes)
    assert flops(ops.matmul, a, b) == flops(torch.matmul, a, b)


def test_other_products():
    assert flops(ops.syrk, meta(3, 5, 7)) == (2 * 3 * 5 * 5 * 7,) * 2
    assert flops(ops.matmul, meta(5, 7).detach(), meta(7, 9).detach(), out=meta(5, 9).detach()) == (2 * 5 * 7 * 9, 0)
    a, b = (meta(*shape, dtype=torch.float8_e4m3fn) for shape in ((5, 32), (32, 9)))
    assert flops(ops.scaled_matmul, a, b, 1.0, 1.0, out_dtype=torch.half) == (2 * 5 * 32 * 9, 0)
    a, b = (meta(*shape, dtype=torch.float4_e2m1fn_x2) for shape in ((5, 32), (32, 9)))
    scales = (meta(*shape, dtype=torch.float8_e8m0fnu) for shape in ((5, 2), (2, 9)))
    assert flops(ops.scaled_matmul, a, b, *scales, out_dtype=torch.half) == (2 * 5 * 64 * 9, 0)
    q, v = meta(2, 3, 10, 16), meta(2, 3, 10, 8)
    assert flops(ops.linear_attention, q, q, v) == (4 * 60 * 16 * 8, 8 * 60 * 16 * 8)


def test_attention_counts_as_torchs_does():
    q, k, v, out = (2, 4, 10, 32), (2, 4, 12, 32), (2, 4, 12, 16), (2, 4, 10, 16)
    expected = flop_counter.sdpa_flop_count(q, k, v), flop_counter.sdpa_backward_flop_count(out, q, k, v)
    assert flops(ops.attention, meta(*q), meta(*k), meta(*v), is_causal=True) == expected
    assert flops(ops.attention, meta(*q), meta(2, 2, 12, 32), meta(2, 2, 12, 16), enable_gqa=True) == expected


def test_packed_attention_counts_each_sequence(random):
    q = random(12, 2, 16).detach()
    offsets = torch.tensor([0, 4, 12], device=q.device)
    found = flops(ops.attention, q, q, q, query_offsets=offsets, key_offsets=offsets)
    assert found == (4 * 2 * (4 * 4 + 8 * 8) * 16, 0)


def test_a_rank_counts_its_own_share():
    def count(*_):
        a, b, q = meta(8, 16), meta(16, 32), meta(1, 2, 8, 16)
        assert flops(distributed.all_gather_matmul, a, b)[0] == 2 * 16 * 16 * 32
        assert flops(distributed.matmul_reduce_scatter, a, b)[0] == 2 * 8 * 16 * 32
        return flops(distributed.ring_attention, q, q, q)

    with tw.simulate(devices=2) as run:
        counts = run.on_each_device(count)
    q, k = meta(1, 2, 8, 16), meta(1, 2, 16, 16)
    assert counts == [flops(ops.attention, q, k, k)] * 2


def test_a_counter_counts_an_op_that_was_first_traced_after_it_was_made():
    counter, x = FlopCounterMode(display=False), meta(5).detach()
    doubled = tw.op(lambda x, by: x * by, flops=lambda result, x, by: by * result.numel())
    operator, operands = doubled.as_torch_op(x, 2)
    with counter:
        doubled(x, 3)
    assert counter.get_total_flops() == 15
    assert flops(lambda: operator(*operands)[0]) == (10, 0)


def test_a_count_must_be_a_number():
    with pytest.raises(tw.Error, match="`flops` of negated must give a number, not None"):
        flops(tw.op(lambda x: -x, flops=lambda result, x: None, name="negated"), torch.ones(1))
