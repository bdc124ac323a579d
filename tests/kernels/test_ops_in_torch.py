"""The ops as torch's own: gradients, autocast and torch.compile, in the simulator and on the GPU."""

from contextlib import nullcontext

import pytest
import torch
from products import slow
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gemm.gradients import DEEPEST_RECOMPUTED

gpu = pytest.mark.gpu
ACTIVATIONS = {None: lambda x: x, "relu": functional.relu, "gelu": functional.gelu, "silu": functional.silu}
UPLOS = ["full", "lower", "upper"]


def random_on(*devices):
    @pytest.fixture(params=devices)
    def fixture(request):
        def random(*shape, dtype=torch.float64, requires_grad=True):
            return torch.randn(shape, device=request.param).to(dtype).requires_grad_(requires_grad)

        torch.manual_seed(0)
        with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
            yield random

    return fixture


random = random_on("cpu", pytest.param("cuda", marks=gpu))
slow_random = random_on(pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu))


def linear(activation):
    """Ours, and torch's."""
    return (
        lambda a, b, bias: ops.matmul(a, b, bias=bias, activation=activation),
        lambda a, b, bias: ACTIVATIONS[activation](a @ b + bias),
    )


def update(uplo, alpha=0.5, beta=-2.0):
    def reference(a, c):
        if uplo == "full":
            c = c.tril() + c.tril(-1).mT
        new, written = alpha * a @ a.mT + beta * c, torch.ones_like(c, dtype=torch.bool)
        return torch.where({"full": written, "lower": written.tril(), "upper": written.triu()}[uplo], new, c)

    return lambda a, c: ops.syrk(a, c.clone(), alpha=alpha, beta=beta, uplo=uplo), reference


def assert_same_gradients(ours, reference, *inputs, order=1, tolerance=1e-12):
    def derivatives(function, inputs):
        found = [function(*inputs)]
        latest = found[:]
        for step in range(order):
            loss = sum((x * torch.arange(x.numel(), device=x.device).cos().view(x.shape).half()).sum() for x in latest)
            latest = torch.autograd.grad(loss, inputs, create_graph=step + 1 < order, materialize_grads=True)
            found += latest
        return found

    exact = derivatives(reference, [x.detach().double().requires_grad_() for x in inputs])
    for found, expected in zip(derivatives(ours, inputs), exact, strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("activation", ["relu", "gelu", pytest.param("silu", marks=slow)])
def test_gradients_of_a_fused_layer(random, activation):
    inputs = (random(*shape, dtype=torch.half) for shape in ((2, 8, 24), (24, 16), (16,)))
    assert_same_gradients(*linear(activation), *inputs, tolerance=2e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("order", [1, 2])
def test_first_and_second_derivatives_in_float64(slow_random, activation, order):
    assert_same_gradients(*linear(activation), slow_random(10, 6), slow_random(6, 4), slow_random(4), order=order)


def test_a_deep_product_keeps_the_input_of_its_activation(slow_random):
    depth = DEEPEST_RECOMPUTED + 8
    a, b, bias = (x.half() for x in (slow_random(8, depth) / 32, slow_random(depth, 8), slow_random(8)))
    assert "activated" in linear("gelu")[0](a, b, bias).grad_fn.name()
    assert_same_gradients(*linear("gelu"), a, b, bias, tolerance=2e-3)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_second_derivatives_of_a_fused_layer(slow_random, activation):
    inputs = (slow_random(*shape, dtype=torch.half) for shape in ((16, 8), (8, 16), (16,)))
    assert_same_gradients(*linear(activation), *inputs, order=2, tolerance=5e-3)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 4, 6), (2, 6, 8), (2, 1, 8)),
        ((4, 6), (3, 6, 8), (4, 1)),
        ((4, 6), (6, 8), (4, 8)),
        ((6,), (2, 6, 8), ()),
        ((2, 4, 6), (6,), (4,)),
        ((6,), (6,), ()),
        ((0, 4, 6), (6, 8), (8,)),
        ((4, 0), (0, 8), (1,)),
    ],
    ids=str,
)
def test_gradients_of_broadcast_and_empty_arguments(slow_random, shapes):
    assert_same_gradients(*linear("silu"), *(slow_random(*shape) for shape in shapes))


def test_a_wrong_keyword_names_the_op(random):
    with pytest.raises(TypeError, match=r"matmul\(\) got an unexpected keyword argument 'bais'"):
        ops.matmul(random(2, 2), random(2, 2), bais=None)


def test_gradients_have_their_operands_type_and_order(slow_random):
    x, w, bias = (slow_random(*shape, dtype=torch.bfloat16) for shape in ((16, 24), (8, 24), (8,)))
    weight, bias = w.T, bias.float()
    result = ops.matmul(x, weight, bias=bias, activation="relu", out_dtype=torch.float32)
    for found, given in zip(torch.autograd.grad(result.sum(), (x, weight, bias)), (x, weight, bias), strict=True):
        assert (found.dtype, found.stride()) == (given.dtype, given.stride())


def test_tf32_holds_for_the_backward_pass_too(slow_random):
    a = slow_random(8, 8, dtype=torch.float32)
    b = torch.eye(8, device=a.device) * (1 + 2**-12)
    for precision, expected in (("ieee", 1 + 2**-12), ("tf32", 1)):
        assert (torch.autograd.grad(ops.matmul(a, b, precision=precision).sum(), a)[0] == expected).all()


@pytest.mark.parametrize("uplo", ["full", "lower", pytest.param("upper", marks=slow)])
def test_gradients_of_syrk(random, uplo):
    inputs = (random(*shape, dtype=torch.half) for shape in ((16, 8), (16, 16)))
    assert_same_gradients(*update(uplo), *inputs, tolerance=2e-3)


@pytest.mark.parametrize("uplo", UPLOS)
@pytest.mark.parametrize(("alpha", "beta", "order"), [(0.3, 0.7, 1), (1, 0, 1), (0, 1, 1), (0.3, 0.7, 2)])
def test_derivatives_of_syrk_in_float64(slow_random, uplo, alpha, beta, order):
    a, c = slow_random(2, 70, 6), slow_random(2, 70, 70)
    ours, reference = update(uplo, alpha, beta)
    assert_same_gradients(lambda *x: ours(*x).square(), lambda *x: reference(*x).square(), a, c, order=order)
    assert_same_gradients(lambda a: ops.syrk(a, alpha=alpha, uplo=uplo), lambda a: reference(a, 0 * c.detach()), a)


def test_syrk_updates_a_view_in_place_with_a_gradient(random):
    a, whole = random(16, 8, dtype=torch.half), random(2, 16, 16, dtype=torch.half, requires_grad=False)
    c = whole[1]
    assert ops.syrk(a, c) is c
    assert_close(torch.autograd.grad(whole.sum(), a)[0], (2 * a.double().sum(0)).half().expand(16, 8))


def test_a_small_alpha_does_not_underflow_the_gradient(slow_random):
    a = (slow_random(16, 8) * 1000).half()
    assert_same_gradients(lambda a: ops.syrk(a, alpha=1e-7), lambda a: 1e-7 * a @ a.T, a, tolerance=2e-3)


def test_a_gradient_that_does_not_exist_is_refused_by_name(random):
    x = random(16, 16, dtype=torch.half)
    plain, small = x.detach(), x.detach().to(torch.float8_e4m3fn)
    for message, call in {
        "writes to `out`": lambda: ops.matmul(x, x, out=plain.clone()),
        "`b` requires a gradient, and matmul with an epilogue": lambda: ops.matmul(plain, x, epilogue=tw.exp),
        r"`epilogue_inputs\[0\]` requires": lambda: ops.matmul(plain, plain, epilogue=tw.maximum, epilogue_inputs=[x]),
        "`scale_a` requires": lambda: ops.scaled_matmul(small, small, x[0, 0].float(), 1.0, out_dtype=torch.half),
        "`x` requires a gradient, and quantize": lambda: ops.quantize(x),
        "is a leaf": lambda: ops.syrk(plain, x),
    }.items():
        with pytest.raises(tw.Error, match=message):
            call()


def test_autocast(slow_random):
    a, b, bias = (slow_random(*shape, dtype=torch.float32) for shape in ((16, 24), (24, 8), (8,)))
    with torch.autocast(a.device.type, torch.bfloat16):
        layer, square = ops.matmul(a, b, bias=bias, activation="relu", precision="tf32"), ops.syrk(a)
        assert_close(layer, torch.addmm(bias, a, b).relu(), atol=0.05, rtol=0.02)
        assert_close(square, a @ a.T)
        assert ops.syrk(a.detach(), a.new_zeros(16, 16)).dtype == torch.float32
    assert {x.dtype for x in torch.autograd.grad(layer.sum() + square.sum(), (a, b, bias))} == {torch.float32}


def gated(x, gate):
    return x * gate


def model(x, w, bias):
    hidden = ops.matmul(x, w.T, bias=bias, activation="gelu")
    square = ops.syrk(hidden, ops.syrk(x, uplo="lower"), alpha=0.25, beta=0.5)
    (a, scale_a), (b, scale_b) = ops.quantize(x.detach(), per="row"), ops.quantize(w.detach().T, per="column")
    rough = ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype=x.dtype)
    ops.matmul(x.detach(), w.detach().T, epilogue=gated, epilogue_inputs=(rough,), out=rough)
    return ops.matmul(square, hidden), rough


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(slow_random, dynamic):
    w, bias = slow_random(16, 32, dtype=torch.half), slow_random(16, dtype=torch.half)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="inductor" if w.is_cuda else "aot_eager")
    for rows in (24, 40)[: 1 + dynamic]:
        x = (slow_random(rows, 32) / 4).half().detach().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if rows == 40 else "default"):
            found, expected = compiled(x, w, bias), model(x, w, bias)
        assert_close(found, expected, atol=0, rtol=0)
        gradients = [torch.autograd.grad(each[0].sum(), (x, w, bias)) for each in (found, expected)]
        assert_close(*gradients, atol=0.1, rtol=0.01)


def test_compiles_with_a_gradient(random):
    inputs = [random(*shape, dtype=torch.half) for shape in ((2, 8, 24), (24, 16), (16,))]
    ours, reference = linear("relu")
    assert_same_gradients(torch.compile(ours, fullgraph=True, backend="aot_eager"), reference, *inputs, tolerance=2e-3)


def nvfp4_product(x, w, multiply=ops.scaled_matmul):
    a, scale_a, of_a = ops.quantize(x, "e2m1", per=(1, 16))
    b, scale_b, of_b = ops.quantize(w.T, "e2m1", per=(16, 1))
    return multiply(a, b, scale_a, scale_b, out_dtype=x.dtype, tensor_scale_a=of_a, tensor_scale_b=of_b)


def mxfp8_product(x, w):
    (a, scale_a), (b, scale_b) = ops.quantize(x, per=(1, 32)), ops.quantize(w.T, per=(32, 1))
    return ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype=x.dtype)


@pytest.mark.parametrize("product", [nvfp4_product, mxfp8_product])
@pytest.mark.parametrize("dynamic", [False, True])
def test_microscaled_products_compile(slow_random, product, dynamic):
    x, w = (slow_random(rows, 72, dtype=torch.half, requires_grad=False) for rows in (24, 16))
    torch.compiler.reset()
    compiled = torch.compile(product, fullgraph=True, dynamic=dynamic, backend="inductor" if w.is_cuda else "aot_eager")
    found = compiled(x, w)
    assert_close(found, product(x, w), atol=0, rtol=0)
    assert (found - x @ w.T).norm() < 0.2 * found.norm()


CALLS = {
    "matmul": lambda x, y: ops.matmul.as_torch_op(x, x.detach().T, bias=y[0].clone(), activation="silu"),
    "matmul into": lambda x, y: ops.matmul.as_torch_op(x.detach(), x.detach().T, out=y),
    "syrk": lambda x, y: ops.syrk.as_torch_op(x, alpha=0.5, uplo="upper"),
    "syrk into": lambda x, y: ops.syrk.as_torch_op(x.detach(), y, beta=2.0),
    "quantize": lambda x, y: ops.quantize.as_torch_op(x.detach(), per=(128, 1)),
    "scaled_matmul": lambda x, y: ops.scaled_matmul.as_torch_op(
        *(each.detach().to(torch.float8_e4m3fn) for each in (y, x)), y[:, :1].float(), 2.0, out_dtype=torch.half
    ),
    "quantize to MXFP8": lambda x, y: ops.quantize.as_torch_op(x.detach(), per=(1, 32)),
    "quantize to NVFP4": lambda x, y: ops.quantize.as_torch_op(x.detach(), "e2m1", per=(16, 1)),
    "scaled_matmul in NVFP4": lambda x, y: nvfp4_product(x.detach(), x.detach(), ops.scaled_matmul.as_torch_op),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(slow_random, name):
    x, y = slow_random(16, 32, dtype=torch.half), slow_random(16, 16, dtype=torch.half, requires_grad=False)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The first compares the arguments with allclose, which torch lacks for fp8.
    torch.library.opcheck(*CALLS[name](x, y), test_utils=checks[name.startswith("scaled_matmul") :])


def test_meta_tensors_get_shapes_and_errors():
    x = torch.empty(3, 200, 300, dtype=torch.half, device="meta")
    assert ops.matmul(x, x[0].T, out_dtype=torch.float32).shape == ops.syrk(x).shape == (3, 200, 200)
    values, scales = ops.quantize(x[0], per=(128, 1))
    assert (values.stride(), scales.shape) == ((1, 200), (2, 300))
    values, scales, _ = ops.quantize(x[0], torch.float4_e2m1fn_x2, per=(1, 16))
    assert (values.dtype, values.shape, scales.shape) == (torch.float4_e2m1fn_x2, (200, 150), (200, 19))
    assert ops.scaled_matmul(values, values.T, scales, scales.T, out_dtype=x.dtype).shape == (200, 200)
    with pytest.raises(tw.Error, match="300 columns and `b` has 200 rows"):
        ops.matmul(x, x)


def test_torch_does_none_of_the_arithmetic(random):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "aten" and not function.is_view:
                seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    inputs = [random(*shape, dtype=torch.half) for shape in ((2, 8, 24), (24, 16), (16,), (16, 8))]
    seen = set()
    with Recorder():
        results = linear("gelu")[0](*inputs[:3]), ops.syrk(inputs[3], alpha=0.5)
        torch.autograd.grad(results, inputs, results)
    assert seen <= {"clone", "new_ones", "_unsafe_view"}
