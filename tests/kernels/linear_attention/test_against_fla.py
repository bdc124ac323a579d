"""The benchmark of the recurrent layers, with the simulator for a GPU."""

import sys

import pytest
import torch

import tilewright as tw
from tilewright.kernels.delta_rule import benchmark as delta_rule
from tilewright.kernels.linear_attention import against_fla, benchmark as linear_attention

LAYERS = linear_attention.LAYERS | delta_rule.LAYERS


def test_it_says_that_its_rival_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    assert "pip install fla-core" in next(delta_rule.BENCHMARKS["gated_delta_rule"](torch)).skipped


@pytest.mark.exhaustive
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_it_checks_the_gradients_that_it_times(monkeypatch, layer):
    monkeypatch.setattr(torch, "randn", lambda *sizes, device, randn=torch.randn: randn(*sizes))
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    monkeypatch.setattr(against_fla, "sixteen_bit_type", lambda _: "float16")
    monkeypatch.setattr(against_fla, "device_seconds", lambda *_: (4.0, 1.0, 6.0))
    monkeypatch.setattr(against_fla, "or_skipped", lambda *arguments: arguments[-1]())
    monkeypatch.setattr(against_fla, "_CHECKED_TOKENS", 33)
    with tw.simulate("sm_80"):
        line = against_fla.measure_backward(torch, layer, against_fla.on_tokens_first(layer.ours), (2, 40, 2, 64))
    assert line.ratio == 2
    assert 0 < line.rival_error < 1e-3
    assert 0 < line.error < 1e-3
