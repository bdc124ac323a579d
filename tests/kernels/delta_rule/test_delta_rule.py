from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch
from attentions import INF, NAN, QUIET, moved, normal, running_on, surroundings as surroundings
from delta_rules import NAMES, check, operands, packed, unit, with_state
from machines import relative_error, sampled

import tilewright as tw
from tilewright import ops
from tilewright.kernels.delta_rule import plans
from tilewright.kernels.delta_rule.configs import config_for
from tilewright.kernels.delta_rule.reference import recurrence
from tilewright.targets import TARGETS

pytestmark = QUIET
ON_AMPERE = sampled("sm_80", "sm_90", quick=["sm_80"])  # these tests share their kernels
EITHER_DECAY = pytest.mark.parametrize("channels", [False, True], ids=["by head", "by channel"])


def results(machine, inputs):
    with running_on(machine):
        return [x.cpu() for x in with_state(**{name: moved(machine, x) for name, x in inputs.items()})]


@sampled("sm_60", "sm_70", "sm_75", "sm_86", "sm_90", only_simulated=["sm_100", "sm_120"])
@EITHER_DECAY
def test_both_passes_on_every_target(machine, channels):
    check(machine, operands(132 if machine.is_gpu else 68, heads=2, key_heads=1, channels=channels))


@ON_AMPERE
def test_both_passes_with_shared_keys_and_a_reset(machine):
    inputs = operands(68, heads=2, key_heads=1)
    inputs["log_decay"][0, 1, 20] = -INF
    found = check(machine, inputs)
    assert found["d_log_decay"][0, 1, 20] == 0


@sampled("sm_80", "sm_90")
def test_each_channel_has_its_own_decay(machine):
    inputs = operands(40, channels=True)
    inputs["log_decay"] *= torch.logspace(-2, 4, 64)
    inputs["log_decay"][..., 9, ::3] = -INF
    check(machine, inputs, wanted=[])


@sampled("sm_90", quick=["sm_90"])
def test_the_forward_pass_at_a_models_head_size(machine):
    check(machine, operands(132, 128, dtype=torch.bfloat16), wanted=[], allowed=0.6)


@sampled("sm_75", "sm_90", only_simulated=["sm_100"])
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (256, 40), (24, 300), (100, 7), (1, 1)])
def test_head_sizes(machine, depth, width):
    check(machine, operands(70, depth, width), allowed=3 if depth == 1 else 1.5)


@sampled("sm_80", "sm_90", only_simulated=["sm_100"])
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (256, 40), (100, 7)])
def test_head_sizes_with_a_decay_for_each_channel(machine, depth, width):
    check(machine, operands(70, depth, width, dtype=torch.bfloat16, channels=True))


@sampled("sm_75", "sm_90")
@EITHER_DECAY
def test_float32(machine, channels):
    inputs = operands(40, 32, dtype=torch.float32, channels=channels)
    inputs["log_decay"][:, :, 3::7] = -INF
    check(machine, inputs)


@sampled("sm_75", "sm_90")
def test_every_tensor_in_bfloat16(machine):
    check(machine, {name: x.bfloat16() for name, x in operands(70, 32).items()})


def followed_by_nan(x):
    return torch.full((x.numel() + 4096,), NAN, dtype=x.dtype)[: x.numel()].view(x.shape).copy_(x)


@sampled("sm_80", "sm_90")
@pytest.mark.parametrize("length", [1, 63, 64, 65, 257])
def test_lengths(machine, length):
    check(machine, {name: followed_by_nan(x) for name, x in operands(length, heads=24 if length == 1 else 2).items()})


@ON_AMPERE
@pytest.mark.parametrize("beta", [0, 0.9, 1])
def test_one_key_repeated_with_no_decay(machine, beta):
    """A series for the inverse would have terms of 1e17 here."""
    inputs = operands(68, heads=2, key_heads=1)
    inputs["k"] = unit(inputs["k"][:, :, :1] + 0.02 * inputs["k"])
    inputs["log_decay"] *= 0
    inputs["beta"] = torch.full_like(inputs["beta"], beta)
    check(machine, inputs, wanted=[], allowed=3)


@sampled("sm_80", "sm_90")
@EITHER_DECAY
def test_gradients_with_three_keys_in_turn(machine, channels):
    inputs = operands(132, dtype=torch.bfloat16, channels=channels)
    inputs["k"] = inputs["k"][:, :, torch.arange(132) % 3]
    inputs["beta"] *= 2
    check(machine, inputs, allowed=3)


@sampled("sm_80", "sm_90")
@EITHER_DECAY
@pytest.mark.parametrize("log_decay", [-20, -6, 0.01])
def test_fast_decay_and_growth(machine, channels, log_decay):
    inputs = operands(68, dtype=torch.bfloat16, channels=channels)
    check(machine, inputs | {"log_decay": log_decay * (1 + torch.rand_like(inputs["log_decay"]))})


@sampled("sm_80", "sm_90")
@EITHER_DECAY
def test_a_reset_forgets_everything_and_has_no_gradient(machine, channels):
    inputs, resets = operands(132, channels=channels), [0, 30, 31, 63, 131]
    for token, value in zip(resets, [-INF, -1e30, -INF, -1e4, -INF], strict=True):
        inputs["log_decay"][:, :, token] = value
    found = check(machine, inputs)
    assert not found["d_log_decay"][:, :, resets].any()
    assert not found["d_initial_state"].any()
    inputs["v"][:, :, :30] *= 100
    assert torch.equal(results(machine, inputs)[0][:, :, 30:], found["out"][:, :, 30:])


@ON_AMPERE
def test_a_nan_decay_is_not_taken_for_a_reset(machine):
    inputs = operands(68, heads=2, key_heads=1)
    inputs["log_decay"][..., 66] = NAN
    out, state = results(machine, inputs)
    assert out[:, :, 66:].isnan().all()
    assert state.isnan().all()
    assert out[:, :, :64].isfinite().all()


@ON_AMPERE
@EITHER_DECAY
def test_decoding_keeps_the_state_in_float32(machine, channels):
    inputs = operands(3, 72, 40, batch=2, heads=4, key_heads=2, channels=channels)
    (exact_out, exact_state), state = recurrence(**inputs), inputs.pop("initial_state")
    for t in range(3):
        out, state = results(machine, {name: x[:, :, t, None] for name, x in inputs.items()} | {"initial_state": state})
        assert relative_error(out, exact_out[:, :, t, None].numpy()) < 5e-4
    assert relative_error(state, exact_state.numpy()) < 1e-6


@sampled("sm_75", "sm_80", "sm_90", only_simulated=["sm_100"])
@EITHER_DECAY
def test_packed_sequences(machine, channels):
    inputs = packed(operands(150, heads=2, key_heads=1, channels=channels), 4)
    found = check(machine, inputs, offsets=torch.tensor([2, 70, 70, 71, 140]))
    for name in ("out", *(f"d_{name}" for name in NAMES[:5])):
        assert not found[name][[0, 1, *range(140, 150)]].any()
    assert torch.equal(found["state"][1], inputs["initial_state"][1])


@ON_AMPERE
def test_a_nan_stays_in_its_own_sequence(machine):
    inputs = packed(operands(80), 2) | {"offsets": torch.tensor([0, 37, 78], dtype=torch.int32)}
    exact, _ = recurrence(**inputs)
    for name in NAMES[:5]:
        inputs[name][37:] = NAN
    out, state = results(machine, inputs)
    assert relative_error(out[:37], exact[:37].numpy()) < 1e-3
    assert state[0].isfinite().all()
    assert not out[78:].any()


@sampled("sm_80", "sm_90")
def test_offsets_are_clamped_to_the_tokens(machine):
    inputs = packed(operands(80), 3)
    wild, tame = (results(machine, inputs | {"offsets": torch.tensor(x)}) for x in ([-5, 9, 99, 2**40], [0, 9, 80, 80]))
    assert all(map(torch.equal, wild, tame))


@sampled("sm_80", "sm_90", only_simulated=["sm_100"])
@pytest.mark.parametrize(("channels", "width"), [(False, 24), (False, 72), (False, 136), (True, 24)])
def test_sequences_cut_into_spans(machine, monkeypatch, channels, width):
    cut = []
    monkeypatch.setattr(plans, "span_for", lambda chunks, *_: cut.append(chunks) or chunks // 3 + 1)
    inputs = operands(290, 72, width, channels=channels)
    inputs["log_decay"] *= 0.1
    check(machine, inputs)
    assert cut


@sampled("sm_90")
@pytest.mark.parametrize("used", ["out", "state"])
def test_a_loss_on_one_result_with_no_initial_state(machine, used):
    gradients = (normal(1, 1, 70, 64), None) if used == "out" else (None, torch.randn(1, 1, 64, 64))
    check(machine, operands(70) | {"initial_state": None}, gradients=gradients)


@sampled("sm_80", "sm_90")
def test_strides(machine):
    inputs = operands(70, batch=2, heads=3)
    inputs["q"] = inputs["q"][:, :1].expand(-1, 3, -1, -1)
    inputs["k"] = inputs["k"].mT.contiguous().mT
    for name in "v", "beta":
        inputs[name] = inputs[name].transpose(1, 2).contiguous().transpose(1, 2)
    inputs["log_decay"] = inputs["log_decay"][:1, :, :1].expand(2, 3, 70)
    inputs["initial_state"] = inputs["initial_state"].mT
    found = check(machine, inputs, gradients=(normal(1).expand(2, 3, 70, 64), torch.randn(2, 3, 64, 128)[..., ::2]))
    assert found["out"].transpose(1, 2).is_contiguous()


@sampled("sm_80")
def test_numpy_arrays(machine):
    tensors = list(operands(40, dtype=torch.bfloat16).values())[:5]
    arrays = [x.float().numpy().astype(ml_dtypes.bfloat16 if x.ndim == 4 else np.float32) for x in tensors]
    assert relative_error(machine(ops.gated_delta_rule, *arrays), recurrence(*tensors)[0].numpy()) < 6e-3


@sampled("sm_90")
@pytest.mark.parametrize(
    "sizes", [(0, 2, 5, 8, 8), (2, 0, 5, 8, 8), (1, 2, 0, 8, 8), (1, 2, 5, 0, 8), (1, 2, 5, 8, 0)], ids=str
)
def test_empty(machine, sizes):
    check(machine, operands(*sizes[2:], batch=sizes[0], heads=sizes[1]))


def test_only_the_largest_float32_keys_can_lack_tiles():
    for target, depth, width, by_channel in product(TARGETS.values(), (1, 65, 256), (1, 65), (False, True)):
        for dtype in (tw.float16, tw.bfloat16, tw.float32)[: 3 if depth < 256 or target.capability >= 80 else 2]:
            config = config_for(target, dtype, depth, width, by_channel=by_channel)
            assert config.scan.chunk == config.gradients.chunk
    with (
        tw.simulate("sm_60"),
        pytest.raises(tw.UnsupportedError, match="float32 keys of size 256 do not fit sm_60's 48"),
    ):
        ops.gated_delta_rule(**operands(8, 256, dtype=torch.float32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta": None}, "`beta` must be a torch tensor or a NumPy array, not NoneType"),
        ({"log_decay": torch.zeros(1, 2, 8).double()}, "float16, bfloat16 or float32, and `log_decay` is float64"),
        ({"v": torch.zeros(1, 2, 8, 24)}, "must have one type, not float16, float16 and float32"),
        ({"q": normal(2, 8, 16)}, r"`q` must be \[batch, heads, length, size\]"),
        ({"k": normal(1, 1, 8, 16)}, r"`k` has shape \(1, 1, 8, 16\).* must have \(1, 2, 8, 16\)"),
        ({"v": normal(1, 3, 8, 24)}, "`v` has 3 heads, which is no multiple of the 2 of `q`"),
        ({"v": normal(1, 0, 8, 24)}, "`log_decay` has shape"),
        ({"q": normal(1, 2, 8, 512)}, "`q` has heads of size 512; the state stays on chip, so 256 is the most"),
        ({"beta": torch.zeros(1, 8, 2)}, r"`beta` has shape \(1, 8, 2\).* must have \(1, 2, 8\)"),
        ({"log_decay": torch.zeros(1, 2, 8, 24)}, r"`log_decay` has shape.* must have \(1, 2, 8, 16\)"),
        ({"initial_state": torch.zeros(1, 2, 24, 16)}, r"`initial_state` has shape.* must have \(1, 2, 16, 24\)"),
        ({"offsets": torch.tensor([0, 8])}, r"`q` must be \[tokens, heads, size\], since there are `offsets`"),
        ({"offsets": torch.zeros(2)}, "`offsets` must be int32 or int64, not float32"),
        ({"offsets": torch.zeros(0).int()}, r"`offsets` must be a vector of sequences \+ 1 numbers"),
        ({"return_state": "yes"}, "return_state is False or True, not 'yes'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.gated_delta_rule(**operands(8, 16, 24, heads=2) | changes)


@pytest.mark.gpu
@EITHER_DECAY
@pytest.mark.parametrize("heads", [140, 2])
def test_several_waves_or_spans_repeat_bit_for_bit(heads, channels):
    inputs = {
        name: x.cuda().requires_grad_() for name, x in operands(4100, 128, heads=heads, channels=channels).items()
    }
    runs = []
    for _ in range(5):
        found = with_state(**inputs)
        runs.append([*found, *torch.autograd.grad(found, [*inputs.values()], [x.detach() / 64 for x in found])])
    assert all(torch.equal(*pair) for run in runs[1:] for pair in zip(run, runs[0], strict=True))
    with torch.no_grad():
        for found, exact in zip(runs[0], recurrence(**inputs), strict=False):
            assert (found - exact).norm() < 1e-3 * exact.norm()
