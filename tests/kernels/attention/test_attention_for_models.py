"""What today's models ask of attention: few key heads, sinks, learned biases, large heads, float32 and fp8."""

import pytest
import torch
from attentions import (
    INF,
    QUIET,
    both_passes,
    check,
    formula,
    integers,
    moved,
    normal,
    operands,
    running_on,
    surroundings as surroundings,
)
from machines import sampled

import tilewright as tw
from tilewright import ops
from tilewright.kernels.attention.costs import backward_splits

pytestmark = QUIET


@sampled("sm_80", "sm_90", quick=["sm_80"])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.exhaustive
def test_many_heads_on_one_key_head(machine, deterministic):
    inputs, options = operands(200, 70, 32, heads=5, key_heads=1), {"enable_gqa": True, "deterministic": deterministic}
    d_out = normal(1, 5, 200, 32)
    first = check(machine, *inputs, d_out=d_out, is_causal=True, **options)
    if machine.is_gpu:
        again = both_passes(machine, *inputs, d_out=d_out, is_causal=True, **options)
        assert all(torch.equal(first[name], again[name]) for name in ("d_k", "d_v", "d_q")[: 2 + deterministic])


@pytest.mark.parametrize(("key_heads", "group", "length"), [(4, 7, 4096), (2, 8, 2048), (1, 8, 8192)])
def test_few_key_heads_fill_the_gpu_in_the_backward_pass(key_heads, group, length):
    tasks = key_heads * length // 256
    assert 120 <= tasks * backward_splits(tasks, group * length // 64, 2, 132) <= 132


@sampled("sm_70", "sm_80", "sm_90", only_simulated=["sm_100"], quick=["sm_90"])
def test_sinks(machine):
    sinks = torch.tensor([2.0, -1.5, -INF, 30.0], dtype=torch.float16)
    inputs = operands(70, 40, batch=2, heads=4, key_heads=2)
    options = {"is_causal": True, "align": "bottom_right", "enable_gqa": True, "through_lse": True}
    check(machine, *inputs, sinks=sinks, learns=["sinks"], **options)


@sampled("sm_90")
@pytest.mark.parametrize("case", ["decoding", "packed", "biased"])
def test_sinks_with(machine, case):
    inputs, options = operands(1, 3000, heads=4, key_heads=1), {"enable_gqa": True}
    if case == "packed":
        inputs = [normal(150, 4, 64) for _ in range(3)]
        options = dict.fromkeys(("query_offsets", "key_offsets"), integers(0, 3, 3, 150))
    if case == "biased":
        inputs = *operands(40, 50, heads=4), torch.randn(40, 50)
    check(machine, *inputs, sinks=torch.randn(4) + 4, learns=["sinks"], **options)


def learned(scores, batch, head, i, j, slopes, table, gains, unused):
    gain = gains[head, j] if isinstance(gains, torch.Tensor) else gains[head][j]
    return scores * gain - slopes[head] * slopes[head] * abs(i - j) + table[head, (i - j + 1000) % 7]


@sampled("sm_80", "sm_90", quick=["sm_90"])
@pytest.mark.exhaustive
def test_gradients_of_a_score_functions_tensors(machine):
    inputs = torch.tensor([0.1, 0.2]), normal(2, 7), 1 + 0.1 * torch.randn(2, 70), torch.ones(3)
    options = {"score_function": learned, "score_inputs": inputs, "learns": [0, 1, 2]}
    check(machine, *operands(80, 70, heads=2), is_causal=True, **options)


@sampled("sm_75", "sm_80", "sm_90")
@pytest.mark.parametrize(("depth", "width"), [(96, 96), (192, 128), (192, 192), (320, 40), (512, 512)])
def test_large_and_odd_head_sizes(machine, depth, width):
    check(
        machine,
        *operands(70, 90, depth, width, heads=2, key_heads=1),
        is_causal=True,
        enable_gqa=True,
        through_lse=True,
    )


@sampled("sm_90")
@pytest.mark.parametrize(("depth", "width"), [(192, 128), (192, 192), (256, 256)])
def test_large_heads_over_several_tiles(machine, depth, width):
    check(machine, *operands(150, 260, depth, width, heads=1), is_causal=True, align="bottom_right", deterministic=True)


@sampled("sm_80", "sm_90")
@pytest.mark.parametrize("window", [None, (100, 30)])
def test_a_groups_queries_go_down_for_one_tile_of_keys_and_up_for_the_next(machine, window):
    inputs = operands(390, 390, 128, heads=6, key_heads=2)
    check(machine, *inputs, is_causal=window is None, window=window, enable_gqa=True)


@sampled("sm_70", "sm_80", "sm_90", only_simulated=["sm_120"], quick=["sm_80"])
def test_float32(machine):
    check(machine, *operands(70, 50, 32, dtype=torch.float32), is_causal=True)


@sampled("sm_90")
@pytest.mark.parametrize("size", [128, 256])
def test_float32_with_larger_heads_and_a_mask(machine, size):
    check(machine, *operands(40, 150, size, dtype=torch.float32), torch.randn(40, 150), mask_gradient=True)


def fp8_error(machine, inputs, scales, with_lse=True, **options):
    """Against float64 on the same fp8 numbers. `scales` are for each head, or numbers."""
    rounded = [x.to(torch.float8_e4m3fn) for x in inputs]
    axes = (-1, 1) if "query_offsets" in options else (-1, 1, 1)
    wide = [x.double() * torch.as_tensor(scale).view(axes) for x, scale in zip(rounded, scales, strict=True)]
    exact, exact_lse = formula(*wide, **options)
    options |= dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    with running_on(machine):
        given = {name: moved(machine, value) for name, value in options.items()}
        out = ops.attention(*moved(machine, tuple(rounded)), return_lse=with_lse, **given)
    if with_lse:
        out, lse = out
        torch.testing.assert_close(lse.cpu().double(), exact_lse, atol=5e-3, rtol=1e-3)
    assert out.dtype == options.get("out_dtype", torch.bfloat16)
    return (out.cpu().double() - exact).norm() / exact.norm()


@sampled("sm_75", "sm_89", "sm_90", only_simulated=["sm_100"], quick=["sm_90"])
def test_fp8(machine):
    scales = torch.tensor([0.5, 1.5]), 0.75, torch.tensor([3.0])
    inputs = operands(70, 200, 64, heads=2, key_heads=1)
    assert fp8_error(machine, inputs, scales, is_causal=True, align="bottom_right", enable_gqa=True) < 0.03


@sampled("sm_90")
@pytest.mark.parametrize("size", [96, 128, 192, 256, 384])
@pytest.mark.parametrize("with_lse", [False, True])
def test_fp8_in_a_packed_batch(machine, size, with_lse):
    options = dict.fromkeys(("query_offsets", "key_offsets"), integers(0, 3, 3, 200))
    inputs = [normal(200, 2, size) for _ in range(3)]
    assert fp8_error(machine, inputs, (1.0, 1.0, 2.0), with_lse, out_dtype=torch.float32, **options) < 0.03


@sampled("sm_90")
@pytest.mark.parametrize("with_lse", [False, True])
def test_fp8_sums_do_not_drift_over_128k_keys(machine, with_lse):
    q, k, v = operands(4, 2**17, 128 if machine.is_gpu else 32)
    assert fp8_error(machine, (q, k, v + 3), (0.5, 1.0, 1.0), with_lse, out_dtype=torch.float32) < 3e-3


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float16, {"sinks": torch.zeros(3)}, "`sinks` has one for each of the 2 heads"),
        (torch.float16, {"sinks": integers(0, 0)}, "`sinks` is float16"),
        (torch.float16, {"q_scale": 2.0}, "`q_scale` is for fp8 operands"),
        (torch.float16, {"out_dtype": "float32"}, "out_dtype is for fp8 operands"),
        (torch.float8_e4m3fn, {"k_scale": -1.0}, "`k_scale` must be finite, and not negative"),
        (torch.float8_e4m3fn, {"v_scale": torch.ones(3)}, "does not broadcast to its sequences and heads"),
        (torch.float8_e4m3fn, {"q_scale": torch.ones(2, requires_grad=True)}, "attention in fp8 has none"),
    ],
)
def test_bad_arguments_are_named(dtype, options, message):
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match=message):
        ops.attention(*operands(4, 4, heads=2, dtype=dtype), **options)
