"""linear_attention in torch, in Mamba-2 and in the commands."""

import runpy

import pytest
import torch
from attentions import moved, normal, running_on, surroundings as surroundings
from linear_attentions import NAMES, assert_close, check_compiled, operands, placed, recurrence, with_state
from machines import has_gpu, sampled
from places import ROOT

import tilewright as tw
from tilewright import ops
from tilewright.harness.subjects import Subject
from tilewright.kernels.linear_attention import op as linear_op
from tilewright.kernels.linear_attention.conformance import cases as linear_attention_cases
from tilewright.kernels.linear_attention.op import linear_attention_backward, linear_attention_forward

MAMBA2 = str(ROOT / "examples" / "mamba2.py")


def test_autocast_leaves_the_decay_and_the_state_in_float32(monkeypatch):
    seen = []
    monkeypatch.setattr(linear_op, "plan_forward", lambda plan, scan, *_: seen.extend(x.dtype for x in scan[:5]))
    with tw.simulate("sm_90"), torch.autocast("cpu", torch.bfloat16):
        out, state = with_state(**operands(8, dtype=torch.float32))
    assert seen == [tw.bfloat16] * 3 + [tw.float32] * 2
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.exhaustive
def test_there_is_no_second_derivative():
    q = torch.empty(1, 2, 8, 16, device="meta", requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.linear_attention(q, q, q), q, q, create_graph=True)
    with pytest.raises(tw.Error, match="no second derivative"):
        torch.autograd.grad(gradient, q, q)


@sampled("sm_90")
def test_opcheck(machine):
    inputs = placed(machine, operands(8, heads=2))
    inputs["v"] = moved(machine, normal(1, 8, 2, 64)).transpose(1, 2)
    leaves = [x.detach().requires_grad_() for x in inputs.values()]
    with running_on(machine):
        torch.library.opcheck(*linear_attention_forward.as_torch_op(*leaves, True))
        gradients = inputs["v"], inputs["initial_state"]
        torch.library.opcheck(*linear_attention_backward.as_torch_op(tuple(inputs.values()), *gradients, NAMES))


@sampled("sm_90")
def test_compiled_with_any_length(machine):
    check_compiled(machine, with_state, operands, NAMES, lengths=(12, 68))


@pytest.mark.gpu
def test_a_captured_call_on_a_side_stream_follows_new_values():
    inputs = {name: x.cuda() for name, x in operands(4099, heads=2).items()}  # which is cut into spans

    def step():
        leaves = [x.detach().requires_grad_() for x in inputs.values()]
        results = with_state(*leaves)
        return [*results, *torch.autograd.grad(results, leaves, (inputs["v"], inputs["initial_state"]))]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(3):
        for name, x in operands(4099, heads=2).items():
            inputs[name].copy_(x)
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")
@pytest.mark.parametrize("where", [pytest.param("GPU", marks=pytest.mark.gpu) if has_gpu() else "simulator"])
def test_the_example_checks_itself(where, capsys):
    runpy.run_path(MAMBA2, run_name="__main__")
    assert f"the {where}" in capsys.readouterr().out


@sampled("sm_90")
@pytest.mark.parametrize("groups", [1, 2])
def test_the_example_is_the_scan_of_transformers(machine, groups):
    model = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    x, (b, c), state = torch.randn(2, 45, 4, 16), torch.randn(2, 2, 45, groups, 32), torch.randn(2, 4, 16, 32)
    inputs = x, torch.rand(2, 45, 4) * 0.1, -4 * torch.rand(4), b, c, torch.randn(4)
    theirs = model.mamba2_chunk_scan(*inputs[:5], 16, inputs[5], initial_states=state, return_final_states=True)
    with running_on(machine):
        ours = runpy.run_path(MAMBA2)["scan"](*moved(machine, (*inputs, state)))
    for name, found, exact in zip(("y", "state"), ours, theirs, strict=True):
        assert_close(name, found.cpu(), exact.double(), torch.float32)


@pytest.mark.parametrize(("scale", "status"), [(1, "passed"), (1.05, "wrong")])
def test_the_report_judges_by_the_recurrence(monkeypatch, scale, status):
    def stand_in(q, k, v, log_decay, *, initial_state, return_state):
        return [x.float() for x in recurrence(q, k, v, log_decay * scale, initial_state)]

    monkeypatch.setattr("tilewright.kernels.linear_attention.conformance.linear_attention", stand_in)
    assert next(linear_attention_cases(Subject("sm_80", True))).work().status == status
