"""The norms, softmax and rotary as torch's operators, in the command, and as compiled code."""

from functools import partial

import pytest
import torch
from attentions import Recording
from machines import on
from rowwise import BF16, F16, F32, SLOW, assert_near, on_machine, randn, with_gradients

import tilewright as tw
from tilewright import ops
from tilewright.harness.subjects import Subject
from tilewright.kernels.rows import benchmark as bench_rows
from tilewright.kernels.rows.conformance import check_rows


def layer(x, weight, bias, cos, sin):
    """`x` is `[batch, length, heads, size]`."""
    normalised, total = ops.layer_norm(x, x.shape[-1:], weight, bias, residual=x * 2, dropout_p=0.25)
    turned = ops.rotary(ops.rms_norm(normalised, [x.shape[-1]], weight).transpose(1, 2), cos, sin)
    return ops.softmax(turned, -1), total


def operands(length, dtype=F32):
    return (
        randn(2, length, 3, 16, dtype=dtype),
        randn(16),
        randn(16, seed=1),
        randn(length, 4),
        randn(length, 4, seed=1),
    )


def seeded(function, *tensors):
    torch.manual_seed(0)
    return with_gradients(function, tensors)


def meta(*tensors):
    return [tensor.to("meta").requires_grad_() for tensor in tensors]


def test_shapes_types_and_what_inference_keeps():
    inputs = meta(*operands(5, BF16))
    out, total = layer(*inputs)
    assert (out.shape, out.dtype, total.shape) == ((2, 3, 5, 16), BF16, (2, 5, 3, 16))
    gradients = torch.autograd.grad(out, inputs, out)
    assert [(each.shape, each.dtype) for each in gradients] == [(each.shape, each.dtype) for each in inputs]
    with Recording() as recording, torch.no_grad():
        ops.layer_norm(inputs[0], 16)
    assert len(recording.calls) == len(recording.ours) == 1
    assert len(torch.utils._pytree.tree_leaves(recording.ours[0][2])) == 1


@pytest.mark.parametrize("function", [partial(ops.softmax, dim=-1), partial(ops.layer_norm, normalized_shape=8)])
def test_a_second_derivative_is_refused(function):
    (x,) = meta(randn(2, 8))
    (gradient,) = torch.autograd.grad(function(x), x, x, create_graph=True)
    with pytest.raises(tw.Error, match="no second derivative"):
        torch.autograd.grad(gradient, x, x)


@SLOW
@on("sm_90")
def test_autocast_keeps_the_norms_and_softmax_in_float32(machine):
    def run(x, weight, _, cos, sin):
        with torch.autocast(x.device.type, F16):
            turned = ops.rotary(x.transpose(1, 2), cos, sin)
            return (
                ops.layer_norm(x, 16, weight),
                ops.rms_norm(x, 16),
                ops.softmax(x, 1),
                turned,
                ops.softmax(x, 1, dtype=F16),
            )

    found = on_machine(machine, run, *(given := operands(4, F16)))
    assert [each.dtype for each in found] == [F32, F32, F32, F16, F16]
    assert_near(found[2], given[0].double().softmax(1))


@SLOW
@on("sm_90")
def test_opcheck(machine):
    def run(*tensors):
        with Recording() as recording:
            with_gradients(layer, tensors)
        assert len(recording.ours) == 9
        for number, (operator, arguments, _) in enumerate(recording.ours):
            floats = [
                x.detach().requires_grad_(number < 4 and x.is_floating_point()) if torch.is_tensor(x) else x
                for x in arguments
            ]
            torch.library.opcheck(operator, tuple(floats))
        return []

    on_machine(machine, run, *operands(4))


@SLOW
@on("sm_90")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_with_any_length(machine, backend):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in [(5, "default"), (9, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance), torch._inductor.config.patch(fallback_random=True):
            found = on_machine(machine, partial(seeded, compiled), *operands(length))
        torch.testing.assert_close(found, on_machine(machine, partial(seeded, layer), *operands(length)))


@pytest.mark.gpu
def test_graphs_replay_with_new_values_and_new_dropout_masks():
    x, graph, masks = torch.zeros(64, 40000, dtype=BF16, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):  # which is also the first call
        leaf = x.detach().requires_grad_()
        _, total = ops.layer_norm(leaf, 40000, residual=torch.zeros_like(x), dropout_p=0.5)
        (gradient,) = torch.autograd.grad(total, leaf, torch.ones_like(x))
    for value in (1, 2, 4):
        x.fill_(value)
        graph.replay()
        masks.append(total != 0)
        assert torch.equal(total, masks[-1].to(BF16) * 2 * value)
        assert torch.equal(gradient, masks[-1].to(BF16) * 2)
    assert 0.49 < (masks[0] != masks[1]).float().mean() < 0.51


@pytest.mark.gpu
def test_side_streams_and_no_synchronisation():
    x, *others = (each.cuda() for each in operands(50))

    def run(x):
        torch.cuda.manual_seed(0)
        leaf = x.detach().requires_grad_()
        out, _ = layer(leaf, *others)
        return out.detach(), *torch.autograd.grad(out, leaf, out.detach())

    expected = run(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = run(late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


@SLOW
def test_a_report_finds_a_wrong_gradient(monkeypatch):
    subject, right = Subject("sm_80", True), ops.softmax
    assert check_rows(subject, "softmax", "float32", (3, 20)).status == "passed"
    monkeypatch.setattr(
        "tilewright.kernels.rows.softmax_op.softmax", lambda x, dim: right(x + (x - x.detach()) / 100, dim)
    )
    assert "`d_x` has an error" in check_rows(subject, "softmax", "float32", (3, 20)).reason


@SLOW
@pytest.mark.parametrize(("op", "shape"), [("layer_norm", (4, 32)), ("rotary interleaved", (1, 2, 4, 16))])
def test_the_benchmark_runs_each_turn_and_subtracts_the_forward_pass(monkeypatch, op, shape):
    def pretended(_, rivals, calls):
        assert [len(result) if isinstance(result := rival(0), list) else 0 for rival in rivals[:3]] == [0, 0, 1]
        assert len(rivals[3](0)) == len(rivals[6](0)) > 1
        return [1.0, 2.0, 3.0, 5.0, 4.0, 5.0, 11.0]

    monkeypatch.setattr(bench_rows, "device_seconds", pretended)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    with tw.simulate("sm_90"):
        line = bench_rows.measure(torch, op, shape, "bfloat16", "cpu")
    assert (line.of_copy, line.of_compiled, line.backward_ratio) == (0.5, 2, 3)
    assert len(line.cells()) == len(bench_rows._HEADINGS)
