from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch
from attentions import INF, NAN, QUIET, moved, normal, running_on, surroundings as surroundings
from linear_attentions import NAMES, assert_close, check, operands, recurrence, with_state
from machines import random, relative_error, sampled

import tilewright as tw
from tilewright import ops
from tilewright.kernels.linear_attention import configs as linear_configs, plans as linear_plans
from tilewright.targets import TARGETS

pytestmark = QUIET
EVERY_KIND = "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"
ON_HOPPER = sampled("sm_90", quick=["sm_90"])  # these tests share their kernels


@sampled(*EVERY_KIND, only_simulated=["sm_100", "sm_120"])
def test_both_passes_on_every_target(machine):
    check(machine, operands(132, heads=2) if machine.is_gpu else operands(68))


@sampled("sm_80", "sm_90", only_simulated=["sm_100"])
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (128, 64), (256, 40), (24, 256), (100, 7), (1, 1)])
def test_head_sizes(machine, depth, width):
    check(machine, operands(70, depth, width, dtype=torch.bfloat16))


@sampled("sm_60", "sm_70", "sm_75", "sm_86", "sm_90")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_largest_heads_fit_every_target(machine, dtype):
    check(machine, operands(34, 256, 16, dtype=dtype), wanted=["log_decay"] if machine.is_gpu else [])


@sampled("sm_75", "sm_90")
def test_every_tensor_in_bfloat16(machine):
    check(machine, {name: x.bfloat16() for name, x in operands(70, 32).items()})


@sampled("sm_80", "sm_90")
@pytest.mark.parametrize("length", [1, 63, 64, 255, 257])
def test_lengths(machine, length):
    check(machine, operands(length, heads=2))


@sampled("sm_80", "sm_90", quick=["sm_80"])
def test_numpy_arrays_with_no_decay_and_no_state(machine):
    q, k, v = (random((2, 1, 40, size), ml_dtypes.bfloat16, seed) for seed, size in enumerate((32, 32, 24)))
    out = machine(ops.linear_attention, q, k, v)
    assert (type(out), out.dtype) == (np.ndarray, q.dtype)
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    assert relative_error(out, np.tril(q @ k.swapaxes(2, 3)) @ v) < 4e-3


@sampled("sm_90")
@pytest.mark.parametrize("missing", [["log_decay"], ["initial_state"]], ids=str)
def test_gradients_without(machine, missing):
    check(machine, operands(70) | dict.fromkeys(missing))


@sampled("sm_90")
@pytest.mark.parametrize("name", NAMES)
def test_one_gradient_alone(machine, name):
    check(machine, operands(70), wanted=[name])


@sampled("sm_90")
@pytest.mark.parametrize("used", ["out", "state"])
def test_a_loss_on_one_result(machine, used):
    gradients = (normal(1, 1, 70, 64), None) if used == "out" else (None, torch.randn(1, 1, 64, 64))
    check(machine, operands(70), gradients=gradients)


@ON_HOPPER
def test_both_passes(machine):
    inputs = operands(68, heads=2)
    inputs["log_decay"][0, 1, 20] = -INF
    found, _ = check(machine, inputs)
    assert found["d_log_decay"][0, 1, 20] == 0


@sampled("sm_90", "sm_80")
def test_a_reset_forgets_everything_and_has_no_gradient(machine):
    inputs, resets = operands(132), [0, 30, 31, 63, 131]
    inputs["log_decay"][..., resets] = torch.tensor([-INF, -1e30, -INF, -1e4, -INF])
    found, _ = check(machine, inputs)
    assert not found["d_log_decay"][..., resets].any()
    assert not found["d_initial_state"].any()
    inputs["v"][:, :, :30] *= 100
    with running_on(machine):
        out, _ = with_state(**{name: moved(machine, x) for name, x in inputs.items()})
    assert torch.equal(out[:, :, 30:].cpu(), found["out"][:, :, 30:])


@sampled("sm_90")
@pytest.mark.parametrize("log_decay", [-6, 0.01])
def test_fast_decay_and_growth(machine, log_decay):
    """At -6, the decay's gradient is a thousandth of the terms that a running sum over the sequence would cancel."""
    check(machine, operands(68) | {"log_decay": log_decay * (1 + torch.rand(1, 1, 68))})


@sampled("sm_80")
def test_resets_cost_float32_no_precision(machine):
    inputs = operands(64, 32, dtype=torch.float32)
    inputs["log_decay"][..., ::3] = -INF
    check(machine, inputs)


@ON_HOPPER
def test_a_nan_decay_is_not_taken_for_a_reset(machine):
    inputs = operands(68)
    inputs["log_decay"][..., 66] = NAN
    with running_on(machine):
        out, state = with_state(**{name: moved(machine, x) for name, x in inputs.items()})
    assert out[:, :, 66:].isnan().all()
    assert state.isnan().all()
    assert out[:, :, :66].isfinite().all()


def followed_by_nan(x, offset=0):
    whole = torch.full((x.numel() + 4096,), NAN, dtype=x.dtype)
    return whole[offset : offset + x.numel()].view(x.shape).copy_(x)


@sampled("sm_80", "sm_90")
@pytest.mark.parametrize("offset", [0, 1])
def test_a_loss_on_the_lone_token_of_the_last_chunk(machine, offset):
    inputs, d_out = {name: followed_by_nan(x, offset) for name, x in operands(65).items()}, normal(1, 1, 65, 64)
    d_out[:, :, :64] = 0
    check(machine, inputs, gradients=(followed_by_nan(d_out, offset), None))


@sampled("sm_80", "sm_90")
def test_strides(machine):
    inputs = operands(70, batch=2, heads=3)
    inputs["q"] = inputs["q"][:, :1].expand(-1, 3, -1, -1)
    inputs["k"] = inputs["k"].mT.contiguous().mT
    inputs["v"] = inputs["v"].transpose(1, 2).contiguous().transpose(1, 2)
    inputs["log_decay"] = inputs["log_decay"][:1, :, :1].expand(2, 3, 70)
    inputs["initial_state"] = inputs["initial_state"].mT
    found, _ = check(machine, inputs, gradients=(normal(1).expand(2, 3, 70, 64), torch.randn(2, 3, 64, 128)[..., ::2]))
    assert found["out"].transpose(1, 2).is_contiguous()


@sampled("sm_75", "sm_90")
@pytest.mark.parametrize(
    "sizes", [(0, 2, 5, 8, 8), (2, 0, 5, 8, 8), (1, 2, 0, 8, 8), (1, 2, 5, 0, 8), (1, 2, 5, 8, 0)], ids=str
)
def test_empty(machine, sizes):
    check(machine, operands(*sizes[2:], batch=sizes[0], heads=sizes[1]))


@sampled("sm_80", "sm_90", only_simulated=["sm_100"])
@pytest.mark.parametrize("variant", ["plain", "bare", "last state"])
def test_sequences_cut_into_spans(machine, monkeypatch, variant):
    cut = []
    monkeypatch.setattr(linear_plans, "span_for", lambda _, chunks, *__: cut.append(chunks) or chunks // 3 + 1)
    inputs = operands(290, 72, 24) | (dict.fromkeys(NAMES[3:]) if variant == "bare" else {})
    check(machine, inputs, wanted=["initial_state"] if variant == "last state" else NAMES)
    assert cut


@sampled("sm_90")
def test_a_long_sequence_with_few_heads_is_cut_and_stays_accurate(machine, monkeypatch):
    joins, launch = [], linear_plans.Plan.launch

    def noting(plan, kernel, *arguments, **keywords):
        joins.append(kernel is linear_plans.join_spans)
        launch(plan, kernel, *arguments, **keywords)

    monkeypatch.setattr(linear_plans.Plan, "launch", noting)
    monkeypatch.setattr(tw, "simulate", partial(tw.simulate, sms=4))
    inputs = operands(20001 if machine.is_gpu else 2001, 32, dtype=torch.bfloat16)
    inputs["log_decay"] *= 0.02
    check(machine, inputs, wanted=["log_decay"])
    assert sum(joins) == 3


def test_every_size_has_tiles_with_the_chunk_that_its_gradient_needs():
    sizes = 1, 33, 65, 129, 256
    for target, dtype, depth, width in product(TARGETS.values(), (tw.float16, tw.bfloat16, tw.float32), sizes, sizes):
        both = (depth, width), (width, depth)
        chunk = min(linear_configs.config_for(target, dtype, *each).tiling.chunk for each in both)
        assert [linear_configs.config_for(target, dtype, *each, chunk).tiling.chunk for each in both] == [chunk] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": None}, "`q` must be a torch tensor or a NumPy array, not NoneType"),
        ({"log_decay": -0.5}, "`log_decay` must be a torch tensor or a NumPy array, not float"),
        ({"log_decay": torch.zeros(1, 2, 8).double()}, "float16, bfloat16 or float32, and `log_decay` is float64"),
        ({"v": torch.zeros(1, 2, 8, 24)}, "must have one type, not float16, float16 and float32"),
        ({"q": normal(2, 8, 16)}, r"`q` must be \[batch, heads, length, size\]"),
        ({"k": normal(1, 2, 8, 24)}, r"`k` has shape \(1, 2, 8, 24\).* must have \(1, 2, 8, 16\)"),
        ({"v": normal(1, 1, 8, 24)}, r"(?s)`v` has shape.*Nothing is broadcast"),
        ({"v": normal(1, 2, 8, 512)}, "`v` has heads of size 512; the state stays on chip, so 256 is the most"),
        ({"log_decay": torch.zeros(1, 8, 2)}, r"`log_decay` has shape \(1, 8, 2\).* must have \(1, 2, 8\)"),
        ({"initial_state": torch.zeros(1, 2, 24, 16)}, r"`initial_state` has shape.* must have \(1, 2, 16, 24\)"),
        ({"return_state": "yes"}, "return_state is False or True, not 'yes'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.linear_attention(**operands(8, 16, 24, heads=2) | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size"), [(300, 64), (140, 128), (2, 128)])
def test_several_waves_or_spans_repeat_bit_for_bit(heads, size):
    inputs = {name: x.cuda().requires_grad_() for name, x in operands(4100, size, heads=heads).items()}
    runs = []
    for _ in range(5):
        results = with_state(**inputs)
        runs.append([*results, *torch.autograd.grad(results, [*inputs.values()], [x.detach() / 64 for x in results])])
    assert all(torch.equal(*pair) for run in runs[1:] for pair in zip(run, runs[0], strict=True))
    with torch.no_grad():
        for name, found, exact in zip(("out", "state"), runs[0], recurrence(**inputs), strict=False):
            assert_close(name, found, exact, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "length"), [(65, 512, 1024), (1, 65537, 4)])
def test_offsets_past_32_bits_and_many_heads(batch, heads, length):
    if torch.cuda.mem_get_info()[0] < 24 * batch * heads * length * 64:
        pytest.skip("the GPU has too little free memory")
    x = torch.randn(batch, heads, length, 64, dtype=torch.float16, device="cuda")
    log_decay, runs = torch.rand(x.shape[:3], device="cuda") * -0.04, []
    for tokens, decays in ((x, log_decay), (x[-1:, -1:], log_decay[-1:, -1:])):
        leaves = [each.detach().requires_grad_() for each in (tokens, tokens, tokens, decays)]
        out = ops.linear_attention(*leaves)
        runs.append([each[-1, -1].clone() for each in (out, *torch.autograd.grad(out, leaves, tokens))])
    for found, alone in zip(*runs, strict=True):
        assert_close("the last head", found, alone.double(), torch.float16)
