"""gated_delta_rule in torch, in Qwen3-Next and in the commands."""

from copy import deepcopy

import pytest
import torch
from attentions import QUIET, moved, normal, running_on, surroundings as surroundings
from delta_rules import NAMES, operands, packed, with_state
from linear_attentions import check_compiled, placed
from machines import sampled
from torch.utils.flop_counter import FlopCounterMode
from torch_paths import on_torch_paths

import tilewright as tw
from tilewright import ops
from tilewright.harness.subjects import Subject
from tilewright.kernels.delta_rule.conformance import cases
from tilewright.kernels.delta_rule.op import gated_delta_rule_backward, gated_delta_rule_forward

pytestmark = QUIET


@sampled("sm_75", "sm_80", "sm_90", only_simulated=["sm_100"])
def test_a_qwen3_next_layer_has_the_same_output_and_gradients(machine, monkeypatch):
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 24, "linear_num_key_heads": 1}
    config = model.Qwen3NextConfig(hidden_size=32, num_hidden_layers=1, linear_num_value_heads=2, **sizes)
    layer, (x, d_out) = on_torch_paths(model.Qwen3NextGatedDeltaNet(config, 0)), torch.randn(2, 1, 70, 32)
    layer.A_log.data = torch.tensor([0.02, 2.0]).log()

    def scan(q, k, v, g, beta, **_):
        q, k = (model.l2norm(each[:, :, ::2]) for each in (q, k))  # the layer has repeated their heads
        tokens = [each.half() for each in (q * q.shape[-1] ** -0.5, k, v)]
        return ops.gated_delta_rule(*(each.transpose(1, 2) for each in (*tokens, g, beta))).transpose(
            1, 2
        ).float(), None

    def run(layer, x, d_out):
        out = layer(x := x.clone().requires_grad_())
        return [each.cpu() for each in (out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], d_out))]

    theirs = run(layer, x, d_out)
    monkeypatch.setattr(model, "torch_chunk_gated_delta_rule", scan)
    with running_on(machine):
        ours = run(deepcopy(layer).to("cuda" if machine.is_gpu else "cpu"), *moved(machine, (x, d_out)))
    errors = [float((found - exact).norm() / exact.norm()) for found, exact in zip(ours, theirs, strict=True)]
    assert errors[0] > 0
    assert max(errors) < 1e-2, errors


def test_autocast_converts_only_the_queries_keys_and_values():
    inputs = operands(1, dtype=torch.float32)
    with tw.simulate("sm_80"):
        by_hand = with_state(**inputs | {name: inputs[name].bfloat16() for name in "qkv"})
        with torch.autocast("cpu", torch.bfloat16):
            assert all(map(torch.equal, with_state(**inputs), by_hand))


@pytest.mark.exhaustive
def test_flops_are_those_of_the_recurrence():
    inputs = {name: x.to("meta") for name, x in operands(10, 16, 8, heads=4, key_heads=2).items()}
    with FlopCounterMode(display=False) as counter:
        with_state(**inputs)
    assert counter.get_total_flops() == 6 * 4 * 10 * 16 * 8


@pytest.mark.exhaustive
def test_there_is_no_second_derivative():
    q = torch.empty(1, 2, 8, 16, device="meta", requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.gated_delta_rule(q, q, q, q[..., 0], q[..., 0]), q, q, create_graph=True)
    with pytest.raises(tw.Error, match="no second derivative"):
        torch.autograd.grad(gradient, q, q)


@sampled("sm_80")
@pytest.mark.parametrize("is_packed", [False, True])
def test_opcheck(machine, is_packed):
    inputs = operands(8, heads=2) | {"v": normal(1, 8, 2, 64).transpose(1, 2)}
    inputs = placed(machine, packed(inputs, 2) if is_packed else inputs)
    leaves = [x.detach().requires_grad_() for x in inputs.values()]
    offsets = moved(machine, torch.tensor([0, 3, 8])) if is_packed else None
    with running_on(machine):
        torch.library.opcheck(*gated_delta_rule_forward.as_torch_op(*leaves, offsets, True))
        gradients = inputs["v"], inputs["initial_state"]
        torch.library.opcheck(*gated_delta_rule_backward.as_torch_op((*inputs.values(), offsets), *gradients))


@sampled("sm_80")
def test_compiled_with_any_length(machine):
    check_compiled(machine, with_state, operands, NAMES, lengths=(12, 36))


@pytest.mark.gpu
def test_a_captured_call_follows_new_offsets():
    inputs = {name: x.cuda() for name, x in packed(operands(900, heads=2), 3).items()}
    offsets, graph = torch.tensor([0, 1, 2, 900], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_state(**inputs, offsets=offsets)
    for new in [0, 300, 301, 900], [5, 5, 700, 800]:
        offsets.copy_(torch.tensor(new))
        graph.replay()
        assert all(map(torch.equal, captured, with_state(**inputs, offsets=offsets)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["one token", "packed", "each channel"])
def test_the_reports_cases_pass(name):
    (case,) = (case for case in cases(Subject("sm_80", True)) if case.name.endswith(name))
    assert case.work().status == "passed"
