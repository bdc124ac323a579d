"""`moe` and its router against float64."""

import numpy as np
import pytest
import torch
from machines import on, random, relative_error
from products import slow

import tilewright as tw
from tilewright import ops
from tilewright.kernels.moe.op import NAMES, moe_backward, moe_forward, settings_of
from tilewright.kernels.moe.reference import exact_moe, exact_router
from tilewright.kernels.moe.router_op import router_backward

FORMS = {
    "swiglu": {},
    "geglu": {"activation": "geglu"},
    "gpt-oss": {"activation": "clamped_swiglu", "interleaved": True, "alpha": 1.3, "limit": 0.75},
}


def layer(tokens, count=3, top=2, hidden=72, inner=40, dtype=np.float16, biases=False):
    """Some choices are of no expert, and none is of the last. What belongs to those is NaN."""
    given = {
        "x": random((tokens, hidden), dtype),
        "w_up": (random((count, 2 * inner, hidden), seed=1) / hidden**0.5).astype(dtype),
        "w_down": (random((count, hidden, inner), seed=2) / inner**0.5).astype(dtype),
        "experts": np.random.default_rng(0).integers(-1, count - 1, (tokens, top), np.int32),
        "weights": random((tokens, top), seed=3),
    }
    if biases:
        given |= {name: given[name].swapaxes(1, 2).copy().swapaxes(1, 2) for name in ("w_up", "w_down")}
        given |= {"bias_up": random((count, 2 * inner), dtype, 4), "bias_down": random((count, hidden), dtype, 5)}
    given["weights"][given["experts"] < 0] = given["w_up"][-1] = given["w_down"][-1] = np.nan
    return given


def exact_passes(given, d_out, **settings):
    tensors = {name: torch.from_numpy(x.astype(np.float64)).requires_grad_() for name, x in given.items()}
    experts = tensors.pop("experts")
    out = exact_moe(**tensors, experts=experts.detach(), **settings)
    gradients = torch.autograd.grad(out, [*tensors.values()], torch.from_numpy(d_out.astype(np.float64)))
    return [each.detach().numpy() for each in (out, *gradients)]


def both_passes(d_out, activation="swiglu", interleaved=False, alpha=None, limit=None, **given):
    inputs, settings = tuple(given.get(name) for name in NAMES), settings_of(activation, interleaved, alpha, limit)
    out, kept = moe_forward(*inputs, settings, True)
    return out, *moe_backward(inputs, kept, d_out, settings, tuple(name for name in given if name != "experts"))


def check_both_passes(machine, given, error=1.5e-3, **settings):
    d_out = random(given["x"].shape, given["x"].dtype, seed=6)
    found = machine(both_passes, d_out, **given, **settings)
    errors = [relative_error(*pair) for pair in zip(found, exact_passes(given, d_out, **settings), strict=True)]
    assert all(each < error for each in errors), errors


@on("sm_90")
def test_the_forward_pass(machine):
    given = layer(210)
    out = machine(ops.moe, **given)
    assert relative_error(out, exact_passes(given, out)[0]) < 1e-3


@slow
@on("sm_60", "sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
@pytest.mark.parametrize("tokens", [5, 20, 40, 210])
@pytest.mark.parametrize("form", ["swiglu", "gpt-oss"])
def test_every_tile_on_every_target(machine, tokens, form):
    settings = FORMS[form] | ({"limit": 20.0} if form == "gpt-oss" else {})  # rounding would carry values across one
    check_both_passes(machine, layer(tokens, inner=136, biases=form == "gpt-oss"), **settings)


@slow
@on("sm_80", "sm_90")
@pytest.mark.parametrize("form", FORMS)
def test_each_activation_in_float32_with_odd_sizes(machine, form):
    check_both_passes(machine, layer(9, 5, 11, 37, 19, np.float32, biases=True), 2e-6, **FORMS[form])


@slow
@on("sm_90")
@pytest.mark.parametrize("count", [4, 300])
def test_a_sort_in_several_blocks(machine, count):
    given = layer(600, count, 4, 8, 8)
    given["experts"] = np.where(given["experts"] < 0, -1, given["experts"] % 3 * np.int64(count // 2 - 1))
    out = machine(ops.moe, **given)
    assert relative_error(out, exact_passes(given, out)[0]) < 1e-3


@slow
def test_no_bit_depends_on_timing():
    given, d_out, runs = layer(600, 4, 2, 16, 8), random((600, 16), np.float16), []
    for seed in range(2):
        with tw.simulate("sm_80", seed=seed, sms=2 + seed):
            runs.append([each.tobytes() for each in both_passes(d_out, **given)])
    assert runs[0] == runs[1]


@slow
@on("sm_90")
def test_an_expert_out_of_range_counts_as_none(machine, checks_off):
    given = layer(5)
    out = machine(ops.moe, **given | {"experts": np.where(given["experts"] < 0, np.int64(2**32), given["experts"])})
    assert relative_error(out, exact_passes(given, out)[0]) < 1e-3


def test_the_simulator_names_an_expert_out_of_range():
    with tw.simulate("sm_90"), pytest.raises(tw.SimulationError, match="has the number 3 and there are 3"):
        ops.moe(**layer(210) | {"experts": np.full((210, 2), 3, np.int32)})


@slow
@on("sm_90")
@pytest.mark.parametrize(("tokens", "top"), [(0, 2), (3, 0), (3, 2)])
def test_with_no_choices_all_is_zero(machine, tokens, top):
    given = layer(tokens, top=top, biases=True) | {"experts": np.full((tokens, top), -1, np.int32)}
    found = machine(both_passes, given["x"], **given)
    assert found[0].shape == given["x"].shape
    assert not any(each.any() for each in found)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((1, 4, 72), np.float16)}, r"`x` must be \[tokens, hidden\]"),
        ({"x": np.ones((4, 72), np.float32)}, "one type"),
        ({"w_up": np.ones((3, 72, 80), np.float16)}, r"`w_up` has shape .* must have \(3, 80, 72\)"),
        ({"weights": np.ones((4, 3), np.float32)}, "`weights` has shape"),
        ({"experts": np.ones((4, 2), np.float32)}, "int32 or int64"),
        ({"bias_down": np.ones(72, np.float16)}, "`bias_down` has shape"),
        ({"activation": "relu"}, "activation is"),
        ({"limit": 3.0}, "belong to"),
        ({"activation": "clamped_swiglu", "limit": -1}, "negative"),
        (layer(4, 1025, hidden=8, inner=8), "up to 1024 experts"),
    ],
)
def test_refusals(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.moe(**layer(4) | changes)


@on("sm_90")
@pytest.mark.parametrize(
    ("count", "top", "normalize"),
    [(6, 3, True), *(pytest.param(*each, marks=slow) for each in [(128, 8, False), (520, 10, True), (1, 1, False)])],
)
def test_the_router_and_its_gradient(machine, count, top, normalize):
    logits, d_weights = (random((37, count)) * 2).round() + np.float32(1000), random((37, top), seed=1)
    logits[3, 1:] = -np.inf
    leaf = torch.from_numpy(logits).double().requires_grad_()
    exact_experts, exact = exact_router(leaf, top, normalize=normalize)
    experts, weights = machine(ops.moe_router, logits, top, normalize=normalize)
    assert experts.tolist() == exact_experts.tolist()
    np.testing.assert_allclose(weights, exact.detach(), atol=1e-6)
    (d_logits,) = torch.autograd.grad(exact, leaf, torch.from_numpy(d_weights).double())
    np.testing.assert_allclose(machine(router_backward, logits, experts, d_weights, normalize), d_logits, atol=1e-6)


@on("sm_90")
def test_a_nan_among_the_logits_shows_in_the_weights(machine):
    logits = random((3, 6))
    logits[0], logits[1, 2] = np.nan, np.nan
    experts, weights = machine(ops.moe_router, logits, 3)
    assert experts[0].tolist() == [0, 1, 2]
    assert np.isnan(weights).all(1).tolist() == [True, True, False]


@pytest.mark.parametrize("top", [0, 7, 2.0, True])
def test_the_router_refuses_a_bad_top(top):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match="top is"):
        ops.moe_router(random((3, 6)), top)
