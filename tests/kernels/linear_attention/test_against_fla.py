"""The benchmark of the recurrent layers, with the simulator for a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright.kernels.delta_rule import benchmark as delta_rule
from tilewright.kernels.linear_attention import against_fla, benchmark as linear_attention

LAYERS = linear_attention.LAYERS | delta_rule.LAYERS


def test_it_says_that_its_rival_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    assert "pip install fla-core" in next(delta_rule.BENCHMARKS["gated_delta_rule"](torch)).skipped


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def layer(request, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *sizes, device, randn=torch.randn: randn(*sizes))
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    monkeypatch.setattr(against_fla, "sixteen_bit_type", lambda _: "float16")
    return request.param._replace(shapes=[(2, 40, 2, 64)])


@pytest.mark.exhaustive
def test_it_gives_both_sides_and_the_formula_the_same_problem(monkeypatch, layer):
    def like_fla(q, *others, scale):
        return layer.exact(*(x.transpose(1, 2) for x in (q * scale, *others)))[0].transpose(1, 2).to(q.dtype), None

    def compare(_, shape, case, *, inputs, ours, rival, exact, **__):
        given = inputs()
        errors.extend(float((side(*given) - exact(*given)).norm() / exact(*given).norm()) for side in (ours, rival))
        return against_fla.Skipped(shape, case, "there is no GPU")

    errors = []
    monkeypatch.setitem(sys.modules, f"fla.ops.{layer.rival}", SimpleNamespace(**{f"chunk_{layer.rival}": like_fla}))
    monkeypatch.setattr(against_fla, "compare", compare)
    with tw.simulate("sm_80"):
        list(against_fla.bench_layer(layer, torch))
    assert len(errors) == 2
    assert max(errors) < 1e-3


@pytest.mark.exhaustive
def test_it_checks_the_gradients_that_it_times(monkeypatch, layer):
    monkeypatch.setattr(against_fla, "device_seconds", lambda *_: (4.0, 1.0, 6.0))
    monkeypatch.setattr(against_fla, "or_skipped", lambda *arguments: arguments[-1]())
    monkeypatch.setattr(against_fla, "_CHECKED_TOKENS", 33)
    with tw.simulate("sm_80"):
        line = against_fla.measure_backward(torch, layer, against_fla.on_tokens_first(layer.ours), *layer.shapes)
    assert line.ratio == 2
    assert 0 < line.rival_error < 1e-3
    assert 0 < line.error < 1e-3
