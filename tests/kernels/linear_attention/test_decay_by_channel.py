"""Gated linear attention (GLA), which runs on the delta rule's kernels."""

import pytest
import torch
from attentions import INF, QUIET, surroundings as surroundings
from linear_attentions import NAMES, check, operands
from machines import sampled

import tilewright as tw
from tilewright import ops
from tilewright.kernels.delta_rule import plans

pytestmark = QUIET


def by_channel(*sizes, **options):
    inputs = operands(*sizes, **options)
    return inputs | {"log_decay": torch.rand(inputs["k"].shape) * -0.04}


@sampled("sm_70", "sm_75", "sm_80", "sm_90", quick=["sm_80"], only_simulated=["sm_100"])
def test_both_passes_with_some_channels_reset(machine):
    inputs = by_channel(36 if machine.target == "sm_80" else 68, 32)  # two chunks
    inputs["log_decay"][..., 20, ::2] = -INF
    found, _ = check(machine, inputs)
    assert not found["d_log_decay"][..., 20, ::2].any()


@sampled("sm_90")
@pytest.mark.parametrize("log_decay", [-6, 0.01])
def test_fast_decay_and_growth(machine, log_decay):
    inputs = by_channel(68, dtype=torch.bfloat16)
    check(machine, inputs | {"log_decay": log_decay * (1 + torch.rand_like(inputs["log_decay"]))})


@sampled("sm_80")
@pytest.mark.parametrize(("length", "wanted"), [(1, NAMES), (40, ["log_decay"]), (0, NAMES)], ids=str)
def test_short_sequences_and_one_gradient_alone(machine, length, wanted):
    check(machine, by_channel(length, heads=2), wanted=wanted)


@sampled("sm_80")
def test_sequences_cut_into_spans(machine, monkeypatch):
    monkeypatch.setattr(plans, "span_for", lambda *_: 2)
    check(machine, by_channel(150, 40, 72))


def test_a_decay_for_each_value_is_refused():
    inputs = by_channel(8, 16, 24) | {"log_decay": torch.zeros(1, 1, 8, 24)}
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=r"`log_decay` has shape.* must have \(1, 1, 8, 16\)"):
        ops.linear_attention(**inputs)
