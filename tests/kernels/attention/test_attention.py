"""attention's features against float64. A test keeps to few kernels, and varies what is decided at run time."""

import random
from itertools import accumulate

import ml_dtypes
import numpy as np
import pytest
import torch
from attentions import (
    INF,
    NAN,
    QUIET,
    assert_close,
    both_passes,
    capped_alibi,
    check,
    dropout_mask,
    every_third_hidden,
    formula,
    integers,
    normal,
    operands,
    running_on,
    surroundings as surroundings,
)
from machines import Machine, sampled

from tilewright import ops
from tilewright.runtime.planning import plans

pytestmark = QUIET
TENSOR_CORES = {
    "sm_70": "mma.sync.aligned.m8n8k4",
    "sm_75": "mma.sync.aligned.m16n8k8",
    "sm_80": "mma.sync.aligned.m16n8k16",
    "sm_90": "wgmma.mma_async",
}


@sampled("sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", quick=["sm_80", "sm_90"])
@pytest.mark.thinned
def test_causal_grouped_heads(machine):
    check(machine, *operands(70, 140, heads=2, key_heads=1), is_causal=True, enable_gqa=True, align="bottom_right")


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", pytest.param("sm_70", marks=pytest.mark.exhaustive)])
def test_both_passes_use_tensor_cores(target):
    inputs = [x.requires_grad_() for x in operands(20, 40, heads=2, key_heads=1)]

    def issued():
        return sum(count for name, count in run.instructions.items() if name.startswith(TENSOR_CORES[target]))

    with running_on(Machine(target, False)) as run:
        out, _ = ops.attention(*inputs, is_causal=True, enable_gqa=True, return_lse=True)
        in_forward = issued()
        out.backward(torch.ones_like(out))
    assert 0 < in_forward < issued()
    assert_close("out", out.detach(), formula(*(x.detach().double() for x in inputs), is_causal=True)[0], out.dtype)


@sampled("sm_80", "sm_90")
def test_more_tiles_than_blocks(machine):
    length, batch, heads = (400, 3, 24) if machine.is_gpu else (200, 1, 5)
    check(machine, *operands(length, length, 128, batch=batch, heads=heads, dtype=torch.bfloat16), is_causal=True)


@sampled("sm_90", only_simulated=["sm_70", "sm_75", "sm_80"])
@pytest.mark.parametrize(("depth", "width"), [(1, 3), (40, 96), (192, 128), (256, 256)])
def test_head_sizes(machine, depth, width):
    check(machine, *operands(70, 90, depth, width))


@sampled(only_simulated=["sm_70", "sm_75", "sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize(("depth", "width"), [(255, 1), (8, 200), (129, 65)])
def test_lopsided_head_sizes(machine, depth, width):
    check(machine, *operands(40, 70, depth, width), is_causal=True)


@sampled("sm_70", "sm_75", only_simulated=["sm_80"])
def test_the_largest_head_with_a_mask(machine):
    check(machine, *operands(40, 72, 256), torch.rand(40, 72) < 0.8)


@sampled("sm_90", only_simulated=["sm_70", "sm_75", "sm_80"])
def test_windows(machine):
    for queries, keys, window, align in [
        (300, 300, (3, 0), "top_left"),
        (150, 300, (130, 17), "bottom_right"),
        (300, 100, (0, 0), "bottom_right"),
        (300, 70, [20, 200], "top_left"),
        (33, 50, (2**40, 2**31), "top_left"),
    ]:
        check(machine, *operands(queries, keys), window=window, align=align)
    check(machine, *operands(140, 140), window=(64, 9), is_causal=True)


@sampled(only_simulated=["sm_80", "sm_90"])
@pytest.mark.parametrize("window", [(40, None), (None, 40)])
def test_one_sided_windows(machine, window):
    for align in ("top_left", "bottom_right"):
        check(machine, *operands(290, 200), window=window, align=align)


@sampled("sm_90", only_simulated=["sm_70", "sm_75", "sm_80"])
def test_boolean_masks_broadcast(machine):
    for shape in [(2, 2, 70, 144), (70, 144), (2, 1, 1, 144), (2, 70, 144), (144,)]:
        check(machine, *operands(70, 144, batch=2, heads=2), torch.rand(shape) < 0.7)


@sampled(only_simulated=["sm_80", "sm_90"])
def test_masks_of_any_strides(machine):
    for mask in [torch.rand(37, 1) < 0.7, (torch.rand(51, 37) < 0.7).T, normal(38, 53)[1:, 2:], torch.tensor(0.5)]:
        check(machine, *operands(37, 51), mask, mask_gradient=mask.dtype == torch.float16)


@sampled("sm_90", only_simulated=["sm_70", "sm_75", "sm_80"])
def test_additive_masks_get_gradients(machine):
    for shape in [(2, 2, 70, 80), (70, 80), (2, 1, 1, 80), (1, 2, 70, 80)]:
        mask = normal(*shape).masked_fill(torch.rand(shape) < 0.2, -INF)
        check(machine, *operands(70, 80, batch=2, heads=2), mask, mask_gradient=True)


@sampled(only_simulated=["sm_90"])
def test_a_broadcast_masks_gradient_can_be_deterministic(machine):
    check(machine, *operands(24, 40, batch=2, heads=2), normal(2, 1, 40), mask_gradient=True, deterministic=True)


@sampled(only_simulated=["sm_80", "sm_90"])
def test_any_scale(machine):
    for scale in (0.3, 1e-6, 0.0, -0.2):
        check(machine, *operands(40, 70), scale=scale, is_causal=True)


@sampled("sm_90", only_simulated=["sm_75", "sm_80"])
def test_key_lengths(machine):
    q, k, v = operands(5, 200, batch=5)
    lengths = integers(0, 33, 130, 999, -4)
    for sequence, length in enumerate(lengths.clamp(min=0)):
        k[sequence, :, length:] = v[sequence, :, length:] = NAN
    for align in ("top_left", "bottom_right"):
        check(machine, q, k, v, key_lengths=lengths, is_causal=True, align=align)


@sampled("sm_80", "sm_90", only_simulated=["sm_70", "sm_75"], quick=["sm_90"])
def test_one_query_and_a_long_cache(machine):
    q, k, v = operands(1, 3000, heads=4, key_heads=1)
    for length in (3000, 700, 0):
        k[:, :, length:] = v[:, :, length:] = NAN
        check(machine, q, k, v, key_lengths=integers(length), enable_gqa=True, backward=False)


@sampled(only_simulated=["sm_80", "sm_90"])
def test_split_keys_with_everything_else(machine):
    q, k, v = operands(1, 2048, heads=2, key_heads=1)
    check(machine, q, k, v, torch.rand(1, 2, 1, 2048) < 0.5, is_causal=True, align="bottom_right")
    check(machine, q, k, v, normal(2048), window=(1500, 0), align="bottom_right", through_lse=True)
    check(machine, q, k, v, is_causal=True, backward=False)
    offsets = {"query_offsets": integers(0, 1), "key_offsets": integers(5, 2000)}
    check(machine, *(x[0].transpose(0, 1) for x in (q, k, v)), **offsets, backward=False)


@pytest.mark.exhaustive
def test_one_query_keeps_every_sm_busy(monkeypatch):
    launched, launch = [], plans.Plan.launch
    monkeypatch.setattr(plans.Plan, "launch", lambda *a, **k: launched.append(a[1].__name__) or launch(*a, **k))
    check(Machine("sm_90", False), *operands(1, 4096), backward=False)
    assert launched == ["attention_forward", "merge_splits"]


def packed(query_offsets, key_offsets, tokens, size=64, heads=2, key_heads=1):
    sizes = (tokens[0], heads), (tokens[1], key_heads), (tokens[1], key_heads)
    return [normal(*each, size) for each in sizes], {"query_offsets": query_offsets, "key_offsets": key_offsets}


@sampled("sm_70", "sm_80", "sm_90", only_simulated=["sm_75"], quick=["sm_90"])
def test_packed_batches(machine):
    inputs, offsets = packed(integers(2, 2, 72, 75, 80), integers(1, 4, 140, 140, 143), (83, 150))
    check(machine, *inputs, **offsets, is_causal=True, align="bottom_right", through_lse=True)


@sampled("sm_90", only_simulated=["sm_80"])
def test_packed_batches_of_many_or_no_sequences(machine):
    lengths = random.Random(0).choices([0, 1, 7, 64, 129, 300], k=30 if machine.is_gpu else 9)
    for ends, tokens in [([0, *accumulate(lengths)], sum(lengths)), ([0], 5), ([0, 0], 5), ([3, 10**6], 20)]:
        inputs, offsets = packed(torch.tensor(ends), torch.tensor(ends), (tokens, tokens), heads=1)
        check(machine, *inputs, **offsets, window=(100, 5))


@sampled("sm_90", only_simulated=["sm_70", "sm_75", "sm_80"], quick=["sm_90"])
@pytest.mark.exhaustive
def test_score_function_with_mask_dropout_and_log_sum_exp(machine):
    function = {"score_function": capped_alibi, "score_inputs": (torch.tensor([0.01, 0.04]), 2.0)}
    inputs = operands(40, 56, batch=2, heads=2, key_heads=1)
    check(machine, *inputs, torch.randn(40, 56), **function, dropout_p=0.25, through_lse=True, mask_gradient=True)


@sampled(only_simulated=["sm_80", "sm_90"])
def test_a_score_function_can_hide_keys(machine):
    check(machine, *operands(70, 140), score_function=every_third_hidden, is_causal=True)


@sampled("sm_90", only_simulated=["sm_75", "sm_80"])
def test_dropout_is_fair_and_seeded(machine):
    inputs = operands(128, 128, batch=2, heads=2)
    kept = dropout_mask(machine, 1, *inputs, dropout_p=0.3).double()
    assert abs(kept.mean() - 0.7) < 0.01
    for axis in (-1, -2):
        assert (kept.mean(axis) - 0.7).abs().max() < 0.22
    centred = kept - kept.mean()
    others = [*(centred.roll(1, axis) for axis in range(4)), centred.mT]
    others.append(dropout_mask(machine, 2, *inputs, dropout_p=0.3).double() - kept.mean())
    for other in others:
        assert abs((centred * other).mean() / centred.var()) < 0.03
    check(machine, *inputs, dropout_p=0.3)  # whose formula takes the forward pass's mask into the backward pass
    everything_dropped = both_passes(machine, *inputs, dropout_p=1.0, d_out=inputs[0])
    assert not any(everything_dropped[name].any() for name in ("out", "d_q", "d_k", "d_v"))


@sampled("sm_90", only_simulated=["sm_80"])
def test_deterministic_results_ignore_the_rest_of_the_batch(machine):
    lengths = [8192, *range(1, 64)] if machine.is_gpu else [1200, 3, 70]
    offsets = integers(0, *accumulate(lengths[::-1]))
    q, k, v, d_out = (normal(sum(lengths), 2 if machine.is_gpu else 1, 64) for _ in range(4))

    def last_sequence(offsets):
        start, options = len(q) - int(offsets[-1]), {"query_offsets": offsets, "key_offsets": offsets}
        found = both_passes(
            machine, q[start:], k[start:], v[start:], d_out=d_out[start:], deterministic=True, **options
        )
        return [x[-lengths[0] :] for x in found.values()]

    assert all(map(torch.equal, last_sequence(offsets), last_sequence(integers(0, lengths[0]))))


@sampled("sm_80", only_simulated=["sm_75", "sm_90"])
def test_deterministic_gradients_are_right(machine):
    check(machine, *operands(70, 1300, heads=2, key_heads=1), deterministic=True, is_causal=True, align="bottom_right")


@sampled("sm_90", only_simulated=["sm_80"], quick=["sm_90"])
def test_results_follow_their_inputs_order(machine):
    q, k, v = (x.transpose(1, 2) for x in normal(2, 20, 3, 2, 64).unbind(2))
    found = check(machine, q, k.contiguous(), v, is_causal=True)
    assert all(found[name].transpose(1, 2).is_contiguous() for name in ("out", "d_q", "d_v"))
    assert found["d_k"].is_contiguous()


@sampled("sm_90", only_simulated=["sm_75", "sm_80"])
def test_any_strides_and_alignment(machine):
    def framed(rows, pitch, start):
        return torch.full((1, 2, rows + 1, pitch), NAN).half()[:, :, :rows, start : start + 64].normal_()

    check(machine, framed(40, 65, 0), framed(50, 72, 3), framed(50, 80, 8), d_out=framed(40, 67, 1))
    every_other, repeated = normal(1, 2, 50, 128)[..., ::2], normal(1, 2, 1, 64).expand(-1, -1, 50, -1)
    check(machine, normal(1, 2, 40, 64), every_other, repeated, d_out=torch.ones(()).half().expand(1, 2, 40, 64))


@sampled(only_simulated=["sm_80", "sm_90"])
def test_transposed_inputs(machine):
    found = check(machine, *(normal(1, 2, 64, length).mT for length in (40, 50, 50)))
    assert all(found[name].mT.is_contiguous() for name in ("out", "d_q", "d_k", "d_v"))


@sampled(only_simulated=["sm_90"])
def test_leading_axes_broadcast(machine):
    for q, k, v in [
        ((), (), ()),
        ((3,), (), (3,)),
        ((2, 2), (1, 1), (2, 1)),
        ((1, 1), (2, 2), (2,)),
        ((2, 2, 1), (2, 2, 1), (2, 2, 1)),
        ((2, 2, 2), (2, 1, 1), (1, 2, 1)),
    ]:
        check(machine, normal(*q, 8, 64), normal(*k, 16, 64), normal(*v, 16, 64))


@sampled(only_simulated=["sm_90"])
def test_five_axes_with_a_mask(machine):
    q, k, v = (normal(2, 3, 1, length, 64).transpose(0, 1) for length in (8, 16, 16))
    for shape in [(3, 1, 1, 8, 16), (2, 1, 1, 16), (8, 16)]:
        check(machine, q, k, v, torch.randn(shape), mask_gradient=True, key_lengths=integers(1, 5, 16, 9, 0, 12))


@sampled("sm_90", quick=["sm_90"])
def test_numpy_arrays_and_inference(machine):
    inputs = operands(20, 30, dtype=torch.bfloat16)
    out = machine(ops.attention, *(x.float().numpy().astype(ml_dtypes.bfloat16) for x in inputs))
    assert out.dtype == ml_dtypes.bfloat16
    exact, _ = formula(*(x.double() for x in inputs))
    assert_close("out", torch.from_numpy(out.astype(np.float32)), exact, torch.bfloat16)


def _random_call(seed):
    draw = random.Random(seed)
    queries, keys = (draw.choice([1, 2, 17, 64, 65, 130, 200]) for _ in range(2))
    batch, key_heads, group = (draw.choice([1, 2]) for _ in range(3))
    options = {
        "is_causal": draw.random() < 0.5,
        "align": draw.choice(["top_left", "bottom_right"]),
        "window": draw.choice([None, None, (draw.randrange(100), draw.randrange(100)), (draw.randrange(100), None)]),
        "scale": draw.choice([None, None, 0.05]),
        "deterministic": draw.random() < 0.3,
        "through_lse": draw.random() < 0.3,
        "enable_gqa": True,
    }
    depth, width = draw.choice([(64, 64), (24, 40), (128, 128), (80, 64), (160, 96)])
    dtype = draw.choice([torch.float16, torch.bfloat16])
    inputs = operands(
        queries, keys, depth, width, batch=batch, heads=key_heads * group, key_heads=key_heads, dtype=dtype
    )
    if draw.random() < 0.3 and keys > 2:  # with fewer, gradients cancel to the rounding of the rescaled output
        options["dropout_p"] = 0.2
    if draw.random() < 0.3:
        options |= {"score_function": capped_alibi, "score_inputs": (torch.rand(4) / 100, 3.0)}
    if draw.random() < 0.3:
        for name, tokens in (("query_offsets", queries), ("key_offsets", keys)):
            options[name] = integers(*sorted([0, tokens, *draw.choices(range(tokens + 1), k=2)]))
        return [x[0].transpose(0, 1) for x in inputs], options
    if draw.random() < 0.3:
        options["key_lengths"] = torch.randint(keys + 1, (batch,))
    mask = torch.randn([draw.choice([1, size]) for size in (batch, key_heads * group, queries)] + [keys])
    mask = draw.choice([None, mask > -0.5, mask, mask.to(dtype)])
    return [*inputs, mask], options | {"mask_gradient": mask is not None and mask.dtype != torch.bool}


@sampled("sm_90", only_simulated=["sm_70", "sm_75", "sm_80"])
@pytest.mark.parametrize("number", range(4))
def test_random_combinations(machine, number):
    inputs, options = _random_call(f"{machine.target} {number}")
    check(machine, *inputs, **options)
