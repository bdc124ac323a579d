"""attention as one of torch's operators."""

import threading

import pytest
import torch
from attentions import (
    NAN,
    QUIET,
    Recording,
    capped_alibi,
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
from tilewright.kernels.attention import shapes

pytestmark = QUIET


def leaves(machine, tensors):
    return [moved(machine, x).requires_grad_() for x in tensors]


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def causal(q, k, v):
    return ops.attention(q, k, v, is_causal=True)


def with_gradients(function, inputs, d_out):
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]


def test_inference_keeps_no_statistics_and_draws_no_seed():
    q = meta(2, 4, 8, 16).requires_grad_()
    with Recording() as recording:
        with torch.no_grad():
            ops.attention(q, q, q, dropout_p=0.0)
        ops.attention(q, q, q)
    assert [len(result) for _, _, result in recording.ours] == [1, 2]
    assert not any("rand" in operator.name() for operator, _, _ in recording.calls)


def test_torch_can_ask_for_determinism(monkeypatch):
    asked = []
    monkeypatch.setattr(shapes, "plan_forward", lambda plan, call, *_: asked.append(call.deterministic))
    with tw.simulate("sm_90"):
        ops.attention(*operands(4, 4))
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        ops.attention(*operands(4, 4))
    assert asked == [False, True]


def test_a_second_derivative_is_refused():
    q = meta(1, 2, 8, 16).requires_grad_()
    (gradient,) = torch.autograd.grad(ops.attention(q, q, q), q, q, create_graph=True)
    with pytest.raises(tw.Error, match="no second derivative"):
        torch.autograd.grad(gradient, q, q)


@sampled("sm_90", quick=["sm_90"])
def test_autocast_and_a_loss_on_the_log_sum_exp_alone(machine):
    q, k, v = leaves(machine, operands(8, 16, dtype=torch.float32))
    with running_on(machine), torch.autocast(q.device.type, torch.float16):
        out, lse = ops.attention(q, k, v, is_causal=True, return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    d_q, d_v = torch.autograd.grad(lse, (q, v), torch.ones_like(lse))
    weights = (q @ k.mT / 8 + torch.full((8, 16), -torch.inf, device=q.device).triu(1)).softmax(-1)
    assert torch.allclose(d_q, weights @ k / 8, atol=2e-3)
    assert not d_v.any()


@sampled("sm_90")
def test_opcheck(machine):
    inputs = leaves(machine, [x.transpose(1, 2) for x in normal(3, 1, 8, 2, 64)])
    with running_on(machine):
        with Recording() as recording:
            with_gradients(causal, inputs, torch.ones_like(inputs[0]))
        (forward, arguments, _), (backward, more_arguments, _) = recording.ours
        torch.library.opcheck(forward, arguments)
        torch.library.opcheck(backward, tuple(x.detach() if torch.is_tensor(x) else x for x in more_arguments))


@sampled("sm_90")
def test_compiled_with_any_length(machine):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: causal(*inputs).transpose(1, 2), fullgraph=True, dynamic=True)
    for length, stance in [(9, "default"), (20, "fail_on_recompile")]:
        inputs = leaves(machine, [normal(2, length, heads, 64).transpose(1, 2) for heads in (3, 1, 1)])
        d_out = torch.randn_like(inputs[0])
        with running_on(machine), torch.compiler.set_stance(stance):
            found = with_gradients(lambda *inputs: compiled(*inputs).transpose(1, 2), inputs, d_out)
            assert all(map(torch.equal, found, with_gradients(causal, inputs, d_out)))


@sampled("sm_90")
def test_compiled_with_every_option(machine):
    def layer(q, k, v, mask, lengths, slopes, left):
        options = {"window": (left, None), "key_lengths": lengths, "return_lse": True, "scale": 0.1}
        function = {"score_function": capped_alibi, "score_inputs": [slopes, 2.0]}
        return ops.attention(q, k, v, mask, 0.5, True, align="bottom_right", **options, **function)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = leaves(machine, [*operands(8, 16, heads=2), torch.randn(8, 16)])
    for left in (5, 6):
        found, others = [], (*moved(machine, (integers(12), torch.rand(2))), left)
        for function in (layer, compiled):
            torch.manual_seed(left)
            with running_on(machine):
                results = function(*inputs, *others)
                found.append([*results, *torch.autograd.grad(results, inputs, [x.detach() for x in results])])
        assert all(map(torch.equal, *found))


@pytest.mark.gpu
def test_graphs_replay_with_new_values_and_new_dropout_masks():
    q, k = torch.zeros(2, 1, 2, 64, 64, dtype=torch.float16, device="cuda")
    v, d_out = (torch.eye(64, dtype=torch.float16, device="cuda").repeat(1, 2, 1, 1) for _ in range(2))
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):  # which is also the first call
        values = v.detach().requires_grad_()
        out = ops.attention(q, k, values, dropout_p=0.5)
        (d_v,) = torch.autograd.grad(out, values, d_out)
    for factor in (1, 2, 4):
        v.copy_(d_out * factor)
        graph.replay()
        masks.append(out != 0)
        assert torch.equal(out, masks[-1].half() * factor / 32)
        assert torch.equal(d_v, masks[-1].mT.half() / 32)
    assert 0.4 < (masks[0] != masks[1]).float().mean() < 0.6


@pytest.mark.gpu
def test_a_captured_decoding_step_follows_the_cache():
    q, k, v = (x.cuda() for x in operands(1, 8192, heads=4, key_heads=1))
    lengths, graph = integers(1).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.attention(q, k, v, key_lengths=lengths)
    for length in range(1, 8192, 700):
        for x, value in ((lengths, length), (out, NAN), (q, length / 8192)):
            x.fill_(value)
        graph.replay()
        assert torch.equal(out, ops.attention(q, k, v, key_lengths=lengths))


@pytest.mark.gpu
def test_side_streams_new_threads_and_no_synchronisation():
    offsets, found = integers(0, 50, 128).cuda(), []
    inputs = [normal(128, 2, 64).cuda().requires_grad_() for _ in range(3)]

    def packed(q, k, v):
        return ops.attention(q, k, v, query_offsets=offsets, key_offsets=offsets)

    with_gradients(packed, inputs, inputs[0].detach())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = [x.detach().clone() for x in inputs]
        torch.cuda._sleep(200_000_000)
        inputs[2].fill_(2)
        torch.cuda.set_sync_debug_mode("error")
        try:
            out, *_ = with_gradients(packed, [x.requires_grad_() for x in inputs], inputs[0].detach())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert ((out - 2).abs() < 0.01).all()
    thread = threading.Thread(target=lambda: found.append(packed(*inputs)))
    thread.start()
    thread.join()
    assert torch.equal(found[0], out)
