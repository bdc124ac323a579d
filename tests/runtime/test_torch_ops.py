"""`tw.op` under autograd, autocast and torch.compile: on CPU tensors in the simulator, and on the GPU."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.dtypes import as_dtype
from tilewright.runtime import arrays
from tilewright.runtime.places import chosen

gpu = pytest.mark.gpu


@tw.kernel(warps=1)
def elementwise(out, inputs, *, function):
    i = tw.block_index(0) * 32 + tw.thread_index()
    if i < out.shape[0]:
        out[i] = function(*[x[i] if isinstance(x, tw.Tensor) else x for x in inputs]).astype(out.dtype)


def launched(function, *inputs):
    out = torch.empty_like(inputs[0])
    elementwise(out, inputs, function=function, grid=tw.cdiv(out.shape[0], 32))
    return out


def product(x, y):
    return x * y


def multiply_backward(saved, wanted, gradient):
    return {
        "x": multiply(gradient, saved.y) if wanted.x else None,
        "y": multiply(gradient, saved.x) if wanted.y else None,
    }


@tw.op(backward=multiply_backward, autocast="low")
def multiply(x, y):
    return launched(product, x, y)


@tw.op(backward=lambda y, wanted, gradient: {"x": launched(product, gradient, y)}, save=lambda result, x: result)
def exp(x):
    return launched(tw.exp, x)


def apply_fake(x, out_dtype, out, **_):
    return x.new_empty(x.shape, dtype=getattr(torch, as_dtype(out_dtype or x.dtype).name)) if out is None else out


@tw.op(mutates="out", fake=apply_fake, autocast={"x": "float32"})
def apply(x, function, *, inputs=(), out_dtype=None, out=None):
    """Shaped like the library's ops."""
    if out is None:
        out = arrays.empty(x, tuple(x.shape), as_dtype(out_dtype or x.dtype))
    elementwise(out, (x, *inputs), function=function, grid=tw.cdiv(x.shape[0], 32))
    return out


class Pair(NamedTuple):
    first: Any
    second: Any


def scale_both_backward(saved, wanted, gradient):
    return {"pair": [None if each is None else each * saved.by for each in gradient[:2]]}


@tw.op(backward=scale_both_backward)
def scale_both(pair, by):
    return launched(product, pair.first, by), launched(product, pair.second, by), None


@tw.op(mutates="x")
def double_in_place(x):
    before = x.clone()
    elementwise(x, (x, 2), function=product, grid=tw.cdiv(x.shape[0], 32))
    return x, before


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch._dynamo.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def random(request):
    with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
        yield lambda size=40, **options: torch.randn(size, device=request.param, **options)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same_with_gradients(function, reference, *inputs):
    result, expected = function(*inputs), reference(*inputs)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


def model(x, y):
    return exp(multiply(x.sin(), y)) + scale_both(Pair(x, y), 0.5)[1]


def reference_model(x, y):
    return (x.sin() * y).exp() + y * 0.5


def test_gradients(random):
    assert_same_with_gradients(model, reference_model, random(requires_grad=True), random(requires_grad=True))


def test_double_backward_works_through_ops_and_is_refused_through_a_bare_launch(random):
    x = random(requires_grad=True)
    (slope,) = torch.autograd.grad(multiply(x, x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], torch.full_like(x, 2))
    (slope,) = torch.autograd.grad(exp(x).sum(), x, create_graph=True)
    assert_close(slope, x.exp())
    with pytest.raises(tw.Error, match="exp_backward has no backward"):
        (slope + x).sum().backward()


def test_a_gradient_is_never_silently_dropped(random):
    x = random(requires_grad=True)
    with pytest.raises(tw.Error, match="apply has no backward"):
        apply(x.detach(), product, inputs=(x,)).sum().backward()
    with pytest.raises(tw.Error, match="writes to `out`"):
        apply(x, tw.exp, out=random())
    with pytest.raises(tw.Error, match="`y` requires a gradient"):
        tw.op(multiply._function, backward=lambda *_: {"x": None})(x, x).sum().backward()
    with pytest.raises(tw.Error, match="neither an argument nor a result"):
        tw.op(exp._function, backward=exp._backward, save=lambda result, x: x.exp())(x)
    with pytest.raises(tw.Error, match="vmap"):
        torch.vmap(exp)(x[None])
    with forward_ad.dual_level(), pytest.raises(tw.Error, match="forward-mode"):
        exp(forward_ad.make_dual(random(), random()))


def test_gradients_find_their_arguments_however_those_are_passed():
    def backward(saved, wanted, gradient):
        assert (wanted.x, wanted.pair, wanted.power) == (True, (False, (True, False)), False)
        return {"x": gradient * saved.pair[1][0] * saved.power, "pair": (None, (gradient * saved.x, None))}

    @tw.op(backward=backward)
    def weighted(x, pair, power=3, *, unused=None):
        return x * pair[1][0] + pair[0]

    x, y, offset = torch.tensor(2.0, requires_grad=True), torch.tensor(5.0, requires_grad=True), torch.tensor(1.0)
    pair = offset, (y, "constant")
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast):
            results = weighted(x, pair), weighted(pair=pair, x=x), weighted(x, power=3, pair=pair, unused=len)
        for result in results:
            assert torch.autograd.grad(result, (x, y)) == (15, 2)
    with pytest.raises(TypeError, match=r"weighted\(\) missing 1 required"):
        weighted(x)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(lambda y: y, lambda y: y), (lambda y: (None, y), lambda y: y[1]), (lambda y: {"y": y}, lambda y: y["y"])],
    ids=["tensor", "tuple", "dict"],
)
def test_saving_all(wrap, unwrap):
    def backward(saved, wanted, gradient):
        return {"x": unwrap(gradient) * unwrap(saved.result) * saved.rate}

    grown = tw.op(lambda x, rate: wrap((x * rate).exp()), backward=backward, save="all")
    x = torch.tensor([0.5, 1.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: unwrap(grown(x, 2.0)), x)
    assert_close(torch.autograd.grad(unwrap(grown(x, 2.0)).sum(), x)[0], 2 * (2 * x).exp())


def test_a_default_that_is_a_tensor_gets_its_gradient():
    weight = torch.tensor(3.0, requires_grad=True)

    @tw.op(backward=lambda saved, wanted, gradient: {"x": gradient * saved.by, "by": gradient * saved.x})
    def scaled(x, by=weight):
        return x * by

    assert torch.autograd.grad(scaled(torch.tensor(2.0, requires_grad=True)), weight) == (2,)


@pytest.mark.parametrize("packed", [lambda x: (x, 1), lambda x: [x, 1]], ids=["tuple", "list"])
def test_only_what_is_saved_stays_alive_and_nothing_needs_the_collector(packed):
    exponential = tw.op(
        lambda given: (given[0].exp(), None),
        backward=lambda saved, wanted, gradient: {"given": (gradient[0] * saved[0], None)},
        save=lambda result, given: result,
    )
    gc.disable()
    try:
        x = torch.ones(3, requires_grad=True) * 2
        y, _ = exponential(packed(x))
        argument, result = weakref.ref(x), weakref.ref(y)
        del x
        assert argument() is None
        del y
        assert result() is None
    finally:
        gc.enable()


def test_writing_to_a_saved_tensor_is_noticed(random):
    x, y = random(requires_grad=True), random()
    result = multiply(x, y)
    double_in_place(y)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_backward_runs_where_its_forward_ran(wrap):
    function, x = wrap(model), torch.ones(8, requires_grad=True)
    for target in ("sm_80", "sm_90"):
        with tw.simulate(target) as run:
            loss = function(x, x).sum()
        before = sum(line.global_bytes for line in run.profile.values())
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
        assert sum(line.global_bytes for line in run.profile.values()) > before


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast(random, wrap):
    def function(x, half, out):
        return multiply(x, x), apply(half, tw.exp), apply(half, tw.exp, out=out)

    x, half = random(requires_grad=True), random(dtype=torch.float16)
    with torch.autocast(x.device.type, torch.bfloat16):
        low, high, written = wrap(function)(x, half, torch.empty_like(half))
    assert (low.dtype, high.dtype, written.dtype) == (torch.bfloat16, torch.float32, torch.float16)
    low.sum().backward()
    assert_close(x.grad, 2 * x.detach().bfloat16().float())


def test_one_graph_serves_every_size(random):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(model, counter, dynamic=True)
    assert_same_with_gradients(function, reference_model, *(random(40, requires_grad=True) for _ in "xy"))
    graphs = counter.frame_count
    assert_same_with_gradients(function, reference_model, *(random(77, requires_grad=True) for _ in "xy"))
    assert counter.frame_count == graphs


def test_compiled_writes(random):
    def function(x, y, out):
        same, before = double_in_place(x)
        return apply(same, product, inputs=(x.shape[0],), out=out[1:]).add_(1) + before + double_in_place(y + 1)[0]

    x, y, out = random(), random(), random(41)
    copies = [tensor.clone() for tensor in (x, y, out)]
    assert_close(compiled(function, dynamic=True)(x, y, out), function(*copies))
    assert_close([x, y, out], copies)


def test_function_arguments_survive_compilation(random):
    def times(factor):
        return lambda x: x * factor

    x, function = random(), compiled(lambda x, epilogue: apply(x, epilogue))
    for factor in (2.0, 3.0):  # the same code, and another closure
        assert_close(function(x, times(factor)), x * factor)

    def with_lambdas(x, epilogue, offset):
        return apply(apply(x, lambda x, y: x - y, inputs=(x * x,)), lambda x: tw.maximum(epilogue(x), 0) + offset)

    function, double, triple = compiled(with_lambdas), times(2), times(3)
    for epilogue, offset in (double, 1.5), (triple, 1.5), (triple, 2.5):
        assert_close(function(x, epilogue, offset), epilogue(x - x * x).relu() + offset)


def test_element_types_survive_compilation(random):
    dtypes = torch.float16, tw.float16, np.float16, np.dtype("float16"), "f16", ml_dtypes.bfloat16
    results = compiled(lambda x: [apply(x, tw.exp, out_dtype=dtype) for dtype in dtypes])(random())
    assert [result.dtype for result in results] == [torch.float16] * 5 + [torch.bfloat16]


def test_a_redefined_op_replaces_the_old_one(random):
    x, function = random(), compiled(lambda x: redefined(x))
    for factor in (2.0, 3.0):

        @tw.op
        def redefined(x):
            return launched(product, x, factor)

        assert_close(function(x), x * factor)


def test_opcheck(random):
    x = random(requires_grad=True)
    torch.library.opcheck(*multiply.as_torch_op(x, random()))
    torch.library.opcheck(*exp.as_torch_op(x))
    torch.library.opcheck(*apply.as_torch_op(random(), product, inputs=(2.0,), out=random()))


def test_dispatch_modes_see_one_operator_and_meta_tensors_launch_nothing(random):
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            seen.append(operator.name())
            return operator(*args, **kwargs or {})

    x = random()
    with Recording():
        result = multiply(x, x)
    assert_close(result, x * x)
    assert [name.rpartition("_")[0] for name in seen] == ["tilewright::multiply"]
    assert exp(torch.empty(5, device="meta")).shape == (5,)


def test_a_result_that_is_a_view_of_an_argument_is_copied_for_the_compiler():
    view, x = tw.op(lambda x: x[1:]), torch.zeros(3)
    assert_close(compiled(lambda x: view(x) + 1)(x), torch.ones(2))
    torch.library.opcheck(*view.as_torch_op(x), test_utils="test_schema")


def test_numpy_arrays_pass_straight_through():
    with tw.simulate(), torch.autocast("cpu"):
        assert (apply(np.ones(4, np.float32), product, inputs=(3.0,)) == 3).all()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (elementwise, {}, "plain function"),
        (lambda *x: x, {}, r"parameter `\*x`"),
        (lambda x: x, {"mutates": "out"}, "no parameter `out`"),
        (lambda x: x, {"autocast": "half"}, "autocast is"),
        (lambda x: x, {"save": "result"}, "`save` of an op is a function"),
        (lambda result: result, {"save": "all"}, "no parameter has that name"),
        (lambda x: x, {"flops": 3}, "`flops` of an op is a function"),
        (lambda x: x, {"name": "a::b"}, "name is one that a function could have"),
        (lambda x: x, {"mutates_args": "x"}, "no option `mutates_args`"),
    ],
)
def test_bad_definitions(function, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.op(function, **options)


FIRST_CALL_IS_COMPILED = """
import sys
import tilewright as tw, tilewright.ops

@tw.kernel(warps=1)
def one(x, out, *, function):
    out[0] = function(x[0])

def backward(saved, wanted, gradient):
    return {"x": apply(gradient, saved.function)}

@tw.op(backward=backward)
def apply(x, function):
    out = x.new_empty(1)
    one(x, out, function=function)
    return out

assert "torch" not in sys.modules
import torch

FACTOR = float(sys.argv[1])
x = torch.ones(1, requires_grad=True)
with tw.simulate():
    y = torch.compile(lambda x: apply(x, lambda x: x * FACTOR), fullgraph=True)(x)
y.backward(torch.ones(1))
assert y.item() == x.grad.item() == FACTOR
"""


@pytest.mark.exhaustive
def test_first_call_is_compiled_and_a_shared_cache_keeps_functions_apart(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(FIRST_CALL_IS_COMPILED)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for factor in ("2", "3"):
        subprocess.run([sys.executable, script, factor], env=environment, check=True)


@gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    def function(x, y):
        return model(x, y) + double_in_place(apply(x.detach(), lambda x: x + 1))[0]

    fast = compiled(function, "inductor", mode=mode, dynamic=True)
    for size in (40, 40, 40, 77):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_with_gradients(fast, function, *(torch.randn(size, device="cuda").requires_grad_() for _ in "xy"))


@gpu
def test_forward_and_backward_in_a_cuda_graph_on_the_chosen_target():
    seen, graph, stream = [], torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def backward(*given):
        seen.append((chosen.get().name, torch.cuda.current_stream()))
        return multiply_backward(*given)

    x = torch.randn(40, device="cuda", requires_grad=True)
    with torch.cuda.graph(graph, stream=stream):
        with tw.target("sm_80"):
            loss = tw.op(multiply._function, backward=backward)(x, x).sum()
        (slope,) = torch.autograd.grad(loss, x)
    assert seen == [("sm_80", stream)]
    for _ in range(3):
        x.detach().normal_()
        graph.replay()
        assert_close(slope, 2 * x.detach())


def test_a_first_call_loads_none_of_torchs_compiler():
    """That would take seconds."""
    call = "with tw.simulate(): tw.ops.softmax(torch.ones(2, 2))"
    command = [sys.executable, "-c", f"import sys, torch, tilewright as tw\n{call}\nprint(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {"sympy", "torch._dynamo"} & set(loaded) == set()
