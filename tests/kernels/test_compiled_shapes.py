"""Under torch.compile: sizes that depend on data, and floats that change from call to call."""

import pytest
import torch
import torch._dynamo.testing

import tilewright as tw
from tilewright import ops


def half(*shape):
    return torch.randn(*shape).half()


def fp8_product(x, w):
    a, scales = ops.quantize(x, per="row")
    return ops.scaled_matmul(a, w.to(torch.float8_e4m3fn).T, scales, 1.0, out_dtype=torch.float16)


# Each takes the rows that a mask has kept, and a tensor of a fixed shape.
ON_KEPT_ROWS = {
    "matmul of a batch": (lambda x, w: ops.matmul(x, w), (4, 8, 16), (16, 16)),
    "matmul of rows": (lambda x, w: ops.matmul(x, w, bias=w[0], activation="gelu"), (4, 16), (16, 16)),
    "matmul along the depth": (lambda x, w: ops.matmul(x.T, x) + w, (4, 16), (16, 16)),
    "attention of a batch": (lambda x, w: ops.attention(x, x * w, x, is_causal=True), (4, 1, 8, 16), (16,)),
    "attention of queries": (lambda x, w: ops.attention(x[None, None], w, w), (4, 16), (1, 1, 8, 16)),
    "attention of keys": (lambda x, w: ops.attention(w, x[None, None], x[None, None]), (4, 16), (1, 1, 8, 16)),
    "rms_norm": (lambda x, w: ops.rms_norm(x, [16], w), (4, 16), (16,)),
    "layer_norm": (lambda x, w: ops.layer_norm(x, [16], w, w, residual=x)[0], (4, 2, 16), (16,)),
    "softmax": (lambda x, w: ops.softmax(x * w, -1), (4, 16), (16,)),
    "rotary": (lambda x, w: ops.rotary(x, w.cos(), w.sin()), (4, 2, 8, 16), (8, 8)),
    "gated_delta_rule": (
        lambda x, w: ops.gated_delta_rule(x, x * w / 16, x, -x[..., 0].abs(), x[..., 1].sigmoid()),
        (4, 1, 8, 16),
        (16,),
    ),
    "linear_attention": (lambda x, w: ops.linear_attention(x, x * w, x), (4, 1, 8, 16), (16,)),
    "linear_cross_entropy": (
        lambda x, w: ops.linear_cross_entropy(x, w, x.argmin(-1), reduction="sum"),
        (4, 2, 16),
        (24, 16),
    ),
    "gated_mlp": (lambda x, w: ops.gated_mlp(x, w / 4, w / 8, w.T / 4), (4, 2, 16), (24, 16)),
    "gated_mlp in fp8": (lambda x, w: ops.gated_mlp(x, w / 4, w / 8, w.T / 4, fp8=True), (4, 16), (24, 16)),
    "gated_activation": (lambda x, w: ops.gated_activation(x, x * w), (4, 16), (16,)),
    "fp8_linear": (lambda x, w: ops.fp8_linear(x, w, w[:, 0]), (4, 16), (24, 16)),
    "fft_conv": (lambda x, w: ops.fft_conv(x, w), (4, 2, 16), (2, 16)),
}
WITHOUT_GRADIENTS = {
    "syrk": (lambda x, w: ops.syrk(x) + w, (4, 16), ()),
    "sample": (lambda x, w: ops.sample(x, temperature=x[:, 0].abs(), seeds=1), (4, 16), ()),
    "quantize and scaled_matmul": (fp8_product, (4, 16), (16, 16)),
}


@pytest.fixture(autouse=True)
def simulated():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with tw.simulate("sm_80"):
        yield


@pytest.mark.thinned
@pytest.mark.parametrize("name", ON_KEPT_ROWS | WITHOUT_GRADIENTS)
@pytest.mark.exhaustive
def test_a_size_may_depend_on_data(name):
    call, *shapes = (ON_KEPT_ROWS | WITHOUT_GRADIENTS)[name]
    inputs = [half(*shape or [1]).requires_grad_(name in ON_KEPT_ROWS) for shape in shapes]

    def eager(x, w, keep):
        return call(x[keep], w)

    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    for kept in ([1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]):
        got, want = (run(*inputs, torch.tensor(kept, dtype=torch.bool)) for run in (compiled, eager))
        torch.testing.assert_close(got, want)
        if name in ON_KEPT_ROWS:
            gradients = (torch.autograd.grad(result.float().square().sum(), inputs) for result in (got, want))
            torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


@tw.kernel(warps=1)
def scale_into(out, x, factor):
    for i in range(out.shape[0]):
        out[i] = x[i % x.shape[0]] * factor


@tw.op(backward=lambda saved, wanted, gradient: {"x": scaled(gradient, saved.factor)})
def scaled(x, factor):
    out = torch.empty_like(x)
    scale_into(out, x, factor)
    return out


@tw.op
def stretched(x, factor):
    out = x.new_empty(int(x.shape[0] * factor))
    scale_into(out, x, 1.0)
    return out


WITH_A_FLOAT = {
    "an author's op": (lambda x, number: scaled(x.float().flatten(), number), True),
    "rms_norm": (lambda x, number: ops.rms_norm(x, [16], eps=number), True),
    "attention": (lambda x, number: ops.attention(x, x, x, scale=number), True),
    "linear_cross_entropy": (lambda x, n: ops.linear_cross_entropy(x, x, torch.arange(2), z_loss=n, softcap=n), True),
    "syrk": (lambda x, number: ops.syrk(x, alpha=number), True),
    "an epilogue's input": (lambda x, n: ops.matmul(x, x.T, epilogue=lambda t, s: t * s, epilogue_inputs=(n,)), False),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in WITH_A_FLOAT), ("an author's op", "eager")]
)
@pytest.mark.exhaustive
def test_a_float_that_changes_is_compiled_once_more(name, backend):
    call, has_gradient = WITH_A_FLOAT[name]
    x, counter = half(2, 16).requires_grad_(has_gradient), torch._dynamo.testing.CompileCounterWithBackend(backend)
    compiled = torch.compile(call, fullgraph=True, backend=counter)
    numbers = (0.5, 0.25, 1.5, 0.1)
    results = [compiled(x, number) for number in numbers]
    assert counter.frame_count == 2
    for got, number in zip(results, numbers, strict=True):
        assert torch.equal(got, want := call(x, number))
        if has_gradient:
            assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (got, want)))


def test_a_float_may_decide_a_size():
    compiled = torch.compile(lambda x, factor: stretched(x, factor) + 1, fullgraph=True, backend="aot_eager")
    assert [len(compiled(torch.ones(4), factor)) for factor in (1.0, 1.5, 2.5)] == [4, 6, 10]
