"""Inputs that have broken other attention kernels."""

import numpy as np
import pytest
import torch
from attentions import (
    INF,
    NAN,
    QUIET,
    assert_close,
    both_passes,
    check,
    formula,
    integers,
    normal,
    operands,
    surroundings as surroundings,
)
from machines import sampled

import tilewright as tw
from tilewright import ops

pytestmark = QUIET
GRADIENTS = ("d_q", "d_k", "d_v")


def mean_of_seen(machine, queries, values, **options):
    """With q = 0, each row is the mean of the values that it sees."""
    q, k, v = operands(queries, len(values))
    v[:] = torch.tensor(values)[:, None]
    found = both_passes(machine, q * 0, k, v, d_out=q, **options)
    assert all(found[name].isfinite().all() for name in GRADIENTS)
    return found["out"][0, 0, :, 0].tolist()


@sampled("sm_90", only_simulated=["sm_80"])
def test_lengths_that_are_no_multiple_of_a_tile(machine):
    for length in (1, 63, 65, 191, 193, *([1000, 1024] if machine.is_gpu else [])):
        x = normal(*((2, 8) if machine.is_gpu else (1, 1)), length, 64, dtype=torch.bfloat16)
        check(machine, x, x, x, backward=False)
    large = torch.full((1, 1, 1, 64), 133120, dtype=torch.bfloat16)
    assert torch.equal(both_passes(machine, large, large, large)["out"], large)


@sampled("sm_90", only_simulated=["sm_75", "sm_80"], quick=["sm_90"])
@pytest.mark.exhaustive
def test_boolean_masks_that_hide_nearly_everything(machine):
    mask = (torch.arange(8) < 4)[:, None].repeat(1, 16)
    found = check(machine, *operands(8, 16), mask)
    assert not found["out"][0, 0, 4:].any() and not found["d_q"][0, 0, 4:].any()
    assert (found["lse"][0, 0, 4:] == -INF).all()

    q, k, v = operands(8, 16)
    k[:, :, 1:] = NAN
    assert (both_passes(machine, q, k, v, (torch.arange(16) == 0).repeat(8, 1))["out"] == v[0, 0, 0]).all()

    q, k, v = operands(8, 1024)
    assert (both_passes(machine, q, k, v, (torch.arange(1024) == 700).repeat(8, 1))["out"] == v[0, 0, 700]).all()


@sampled("sm_90", only_simulated=["sm_75", "sm_80"])
def test_a_row_masked_with_the_lowest_float_gets_the_mean_of_the_values(machine):
    (q, k, v), mask = operands(8, 16), torch.zeros(8, 16)
    mask[4:6], mask[6], mask[7] = torch.finfo(torch.float32).min, torch.finfo(torch.bfloat16).min, -INF
    mask[:4, 9:] = torch.finfo(torch.float32).min
    found = both_passes(machine, q, k, v, mask, d_out=q)
    assert torch.allclose(found["out"][0, 0, 4:7].float(), v[0, 0].float().mean(0), atol=1e-3)
    check(machine, q, k, v, mask)


@sampled("sm_90", only_simulated=["sm_80"], quick=["sm_90"])
def test_causal_alignment(machine):
    assert mean_of_seen(machine, 2, range(5), is_causal=True) == [0, 0.5]
    assert mean_of_seen(machine, 2, range(5), is_causal=True, align="bottom_right") == [1.5, 2]
    assert mean_of_seen(machine, 5, [1, 3], is_causal=True, align="bottom_right") == [0, 0, 0, 1, 2]


@sampled("sm_90")
def test_a_window_counts_the_keys_beside_the_query(machine):
    assert mean_of_seen(machine, 300, range(300), is_causal=True, window=(4, None))[200] == 198
    assert mean_of_seen(machine, 300, range(300), window=(0, 2))[200] == 201


@sampled("sm_90", only_simulated=["sm_75", "sm_80"])
def test_nan_in_unused_cache_slots(machine):
    q, k, v = operands(1, 128)
    v[:], k[:, :, 33:], v[:, :, 33:] = 1, NAN, NAN
    assert (both_passes(machine, q, k, v, key_lengths=integers(33))["out"] == 1).all()


@sampled("sm_90", only_simulated=["sm_75", "sm_80"], quick=["sm_90"])
@pytest.mark.exhaustive
def test_packed_sequences_keep_to_themselves(machine):
    (q, k, v, d_out), offsets = normal(4, 130, 1, 64), integers(0, 50, 128)
    options = {"query_offsets": offsets, "key_offsets": offsets, "is_causal": True, "d_out": d_out}
    clean = check(machine, q, k, v, **options)
    for x in (q, k, v, d_out):
        x[50:] = NAN
    found = both_passes(machine, q, k, v, **options)
    for name in ("out", *GRADIENTS):
        assert torch.equal(found[name][:50], clean[name][:50])
        assert not found[name][128:].any()


@sampled("sm_90", only_simulated=["sm_80"])
@pytest.mark.parametrize("size", [64, 256])
def test_empty_sequences_in_a_packed_batch(machine, size):
    offsets = {"query_offsets": integers(0, 0, 1, 1, 2), "key_offsets": integers(0, 3, 6, 6, 11)}
    found = check(machine, normal(2, 4, size), normal(11, 1, size), normal(11, 1, size), **offsets, enable_gqa=True)
    assert not found["d_k"][:3].any() and not found["d_v"][:3].any()


@sampled("sm_90", quick=["sm_90"])
def test_misaligned_views_after_an_aligned_call(machine):
    data, found = normal(3, 1, 2, 64, 64), []
    for start in range(4):
        inputs = torch.empty(data.numel() + start).half()[start:].view(data.shape).copy_(data)
        found.append(both_passes(machine, *inputs, is_causal=True)["out"])
    assert all(torch.equal(each, found[0]) for each in found)


@sampled("sm_90", only_simulated=["sm_80"], quick=["sm_90"])
def test_zero_sizes(machine):
    for is_causal in (False, True):
        found = check(machine, *operands(4, 0), is_causal=is_causal)
        assert not found["out"].any() and (found["lse"] == -INF).all()
    check(machine, *operands(0, 4))
    check(machine, *operands(0, 0))
    check(machine, *operands(16, 16, batch=0, heads=4))
    check(machine, *operands(16, 16, heads=0, key_heads=1))


@sampled(only_simulated=["sm_80", "sm_90"])
def test_zero_sizes_with_everything_else(machine):
    for queries, keys, batch in [(4, 0, 1), (0, 4, 1), (4, 4, 0)]:
        inputs, lengths = operands(queries, keys, batch=batch), integers(*[3] * batch)
        options = {"key_lengths": lengths, "window": (2, 2), "align": "bottom_right", "mask_gradient": True}
        check(machine, *inputs, normal(queries, keys), **options)
    for queries, keys in [(4, 0), (0, 4)]:
        offsets = {"query_offsets": integers(0, queries), "key_offsets": integers(0, keys)}
        check(machine, normal(queries, 1, 64), normal(keys, 1, 64), normal(keys, 1, 64), **offsets)


def on_gpu(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def results(inputs, d_out, **options):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = ops.attention(*inputs, **options)
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]


def needs_gigabytes(count):
    if torch.cuda.mem_get_info()[0] < count * 2**30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


@pytest.mark.gpu
def test_a_token_stride_of_two_to_the_thirty():
    needs_gigabytes(6)
    offsets, (*inputs, d_out) = integers(0, 2, 3).cuda(), on_gpu(4, 3, 1, 64)
    storage = torch.empty(2**31 + 256, dtype=torch.bfloat16, device="cuda")
    *spread, spread_d_out = storage.as_strided((4, 3, 1, 64), (64, 2**30, 64, 1)).copy_(torch.stack([*inputs, d_out]))
    options = {"query_offsets": offsets, "key_offsets": offsets}
    expected = results(inputs, d_out, **options)
    assert all(map(torch.equal, results(inputs, spread_d_out, **options), expected))
    assert all(map(torch.equal, results(spread, spread_d_out, **options), expected))
    del storage, spread, spread_d_out
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_padded_scratch_memory_past_two_to_the_thirty_one():
    needs_gigabytes(12)
    *inputs, d_out = on_gpu(4, 8300, 16, 1, 128)
    out, d_q, d_k, d_v = results(inputs, d_out)
    assert torch.equal(out, inputs[2]) and torch.equal(d_v, d_out)
    assert d_q.abs().max() < 1e-3 and d_k.abs().max() < 1e-3
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_more_than_65535_sequences_or_heads():
    needs_gigabytes(4)
    for leading in [(65536, 1), (1, 65536)]:
        *inputs, d_out = on_gpu(4, *leading, 2, 16)
        wide = [x.cpu().double().requires_grad_() for x in inputs]
        out, _ = formula(*wide)
        expected = out.detach(), *torch.autograd.grad(out, wide, d_out.cpu().double())
        for name, found, exact in zip(("out", *GRADIENTS), results(inputs, d_out), expected, strict=True):
            assert_close(name, found.cpu(), exact, torch.bfloat16)
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_deterministic_gradients_repeat_bit_for_bit():
    needs_gigabytes(4)
    *inputs, d_out = on_gpu(4, 2, 8, 4096, 128)
    first = results(inputs, d_out, deterministic=True)
    for _ in range(30):
        assert all(map(torch.equal, results(inputs, d_out, deterministic=True), first))


@pytest.mark.gpu
def test_memory_is_linear_at_131072_tokens():
    *inputs, d_out = on_gpu(4, 1, 1, 131072, 128)
    torch.cuda.reset_peak_memory_stats()
    before, (out, d_q, _, _) = torch.cuda.memory_allocated(), results(inputs, d_out, is_causal=True)
    assert torch.cuda.max_memory_allocated() - before < 7 * d_out.nbytes
    q, k, v = (x.cpu().double() for x in inputs)
    last = q[:, :, -8:].requires_grad_()
    exact, _ = formula(last, k, v, is_causal=True, align="bottom_right")
    for found, wide in [(out, exact), (d_q, *torch.autograd.grad(exact, last, d_out[:, :, -8:].cpu().double()))]:
        assert (found[:, :, -8:].cpu() - wide).norm() < 0.01 * wide.norm()


def steeper_towards_the_end(scores, batch, head, query, key):
    return scores / (20 - query)


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"score_function": steeper_towards_the_end, "scale": 1.0}, 1 / (20 - np.arange(20.0)[:, None])),
        pytest.param({"scale": 1e-46}, np.zeros(1), marks=pytest.mark.exhaustive),
    ],
)
def test_scores_that_are_infinite_past_the_last_query_or_vanish(options, factor):
    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(1, 1, 20, 32, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    with tw.simulate("sm_80"):
        out = ops.attention(q, k, v, **options)
    exact = (q.double() @ k.double().mT * torch.from_numpy(factor)).softmax(-1) @ v.double()
    for ours, wanted in zip(*(torch.autograd.grad(x.sum(), inputs) for x in (out, exact)), strict=True):
        torch.testing.assert_close(ours, wanted, atol=0.02, rtol=0.01)
