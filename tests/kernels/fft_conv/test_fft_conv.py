"""`ops.fft_conv` and its gradients, against direct sums in float64."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from machines import on, random, relative_error
from products import BF16, EVERY_TARGET, slow
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright import ops
from tilewright.kernels.fft_conv.benchmark import by_torch_fft, with_gradients
from tilewright.kernels.fft_conv.configs import configs_for
from tilewright.kernels.fft_conv.op import LONGEST, _of_input, _of_kernel
from tilewright.targets import as_target

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*has no bfloat16")
TOLERANCES = {np.float16: 9e-4, BF16: 7e-3, np.float32: 1e-6}
both_ways = pytest.mark.parametrize("causal", [True, False], ids=["causal", "circular"])


def direct(u, kernel, gradient, causal):
    """The result and both gradients, a tap at a time."""
    u, kernel, gradient = (x.astype(np.float64) for x in (u, kernel, gradient))
    out, of_u, of_kernel, times = np.zeros(u.shape), np.zeros(u.shape), np.zeros(kernel.shape), np.arange(u.shape[2])
    for tap in range(kernel.shape[1]):
        seen = (times >= tap) | (not causal)
        delayed = np.roll(u, tap, 2) * seen
        out += kernel[:, tap, None] * delayed
        of_u += kernel[:, tap, None] * np.roll(gradient * seen, -tap, 2)
        of_kernel[:, tap] = (gradient * delayed).sum((0, 2))
    return out, of_u, of_kernel


def all_three(u, kernel, gradient, causal):
    out = ops.fft_conv(u, kernel, causal=causal)
    return out, _of_input(gradient, kernel, causal), _of_kernel(gradient, u, kernel.shape[1], causal)


def inputs_of(shape, taps, dtype=np.float16):
    return random(shape, dtype), random((shape[1], taps), dtype, 1), random(shape, dtype, 2)


def check(machine, u, kernel, gradient, causal, *, forward_only=False):
    before = [x.copy() for x in (u, kernel, gradient)]
    if forward_only:
        results = [machine(ops.fft_conv, u, kernel, causal=causal)]
    else:
        results = machine(all_three, u, kernel, gradient, causal)
    for found, expected in zip(results, direct(u, kernel, gradient, causal), strict=False):
        assert (found.shape, found.dtype) == (expected.shape, u.dtype)
        assert relative_error(found, expected) < TOLERANCES[u.dtype.type]
    assert all(map(np.array_equal, before, (u, kernel, gradient)))
    return results


@on("sm_90")
@pytest.mark.parametrize("length", [pytest.param(1024, marks=slow), 4096])
def test_the_benchmarks_circles(machine, length):
    check(machine, *inputs_of((1, 1, length), length, BF16), False, forward_only=True)


@slow
@on(*EVERY_TARGET)
def test_a_short_odd_circle(machine):
    check(machine, *inputs_of((2, 1, 33), 20), False)


@on("sm_75", "sm_80", "sm_100")
@pytest.mark.parametrize(
    ("shape", "taps"),
    [
        ((3, 2, 1), 1),
        ((2, 70, 13), 20),
        pytest.param((70, 2, 32), 5, marks=slow),
        pytest.param((9, 3, 64), 64, marks=slow),
        pytest.param((1, 2, 33), 33, marks=slow),
    ],
)
def test_rows_that_are_summed_plainly(machine, shape, taps):
    check(machine, *inputs_of(shape, taps), True)


@slow
@on("sm_60", "sm_70", "sm_75", "sm_86", "sm_100", "sm_120")
def test_the_longest_block_and_one_element_more(machine):
    dtype = {"sm_60": np.float32, "sm_70": np.float16, "sm_75": np.float16}.get(machine.target, BF16)
    length = configs_for(as_target(machine.target), tw.dtypes.as_dtype(dtype), keeps_filter=True)[-1].size
    check(machine, *inputs_of((2, 1, length), length, dtype), False)
    check(machine, *inputs_of((1, 1, length + 1), 300, dtype), True, forward_only=True)


@slow
@on("sm_75", "sm_90", "sm_100")
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_other_types(machine, dtype):
    check(machine, *inputs_of((2, 1, 300), 300, dtype), True)


@slow
@on("sm_90")
@both_ways
@pytest.mark.parametrize(
    ("length", "taps"),
    [(1, 9), (3, 300), (256, 257), (257, 1), (1000, 1000), (2048, 77), (4096, 4096), (4100, 4500)],
)
def test_lengths_and_taps(machine, causal, length, taps):
    u, kernel, gradient = inputs_of((1, 1, length) if length > 8 else (3, 3, length), taps)
    *_, of_kernel = check(machine, u, kernel, gradient, causal)
    assert not (causal and of_kernel[:, length:].any())


@on("sm_80")
def test_a_circle_of_several_blocks(machine, monkeypatch):
    monkeypatch.setattr("tilewright.kernels.fft_conv.configs.configs_for", lambda *a, **k: configs_for(*a, **k)[:1])
    check(machine, *inputs_of((1, 1, 300), 280), False, forward_only=True)


@slow
@pytest.mark.parametrize(("batch", "channels"), [(5, 4), (15, 1)])
def test_blocks_take_several_tasks_and_rows(batch, channels):
    def one_sm(function, *arguments):
        with tw.simulate("sm_90", sms=1) as run:
            results = function(*arguments)
        assert run.bank_conflicts == 0
        return results

    check(one_sm, *inputs_of((batch, channels, 1024), 50), False)


@slow
@on("sm_80")
@pytest.mark.parametrize("length", [33, 14113])
def test_a_unit_impulse_gives_the_input_back(machine, length):
    u, impulse = random((2, 3, length), BF16), np.ones((3, 1), BF16)
    assert relative_error(machine(ops.fft_conv, u, impulse), u.astype(np.float64)) < TOLERANCES[BF16]


@on("sm_80")
@pytest.mark.parametrize(
    ("of_u", "of_kernel", "mean"), [(5000, 1 / 200, 1), (1e-5, 1000, 0), pytest.param(8000, 1e-6, 0, marks=slow)]
)
@pytest.mark.parametrize("length", [32, 72])
def test_float16_has_the_range_of_its_result(machine, of_u, of_kernel, mean, length):
    u, kernel, gradient = inputs_of((1, 1, length), 32, np.float32)
    u, kernel = ((u + 3 * mean) * of_u).astype(np.float16), ((kernel + 3 * mean) * of_kernel).astype(np.float16)
    check(machine, u, kernel, gradient, True, forward_only=True)


@on("sm_80")
@pytest.mark.parametrize(("length", "first_spoilt"), [(13, 5), (73, 0)])
def test_nothing_leaks_between_rows_or_from_outside_them(machine, length, first_spoilt):
    u, kernel, gradient = inputs_of((3, 2, length), 80)
    expected = direct(u, kernel, gradient, True)[0]
    padded = np.full((3, 2, 88), np.nan, np.float16)
    padded[..., :length] = u
    padded[0, 0, 5], padded[1, 1], kernel[:, length:] = np.nan, 60000, np.nan
    out = machine(ops.fft_conv, padded[..., :length], kernel)
    assert np.isnan(out[0, 0, first_spoilt:]).all()
    for row in ((0, 1), (1, 0), (2, 0), (2, 1)):
        assert relative_error(out[row], expected[row]) < TOLERANCES[np.float16]


@slow
@on("sm_90")
@pytest.mark.parametrize(
    "view",
    [
        lambda x: np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2),
        lambda x: np.repeat(x, 2, -1)[..., 1::2],
        lambda x: np.concatenate([x[..., :1], x], -1)[..., 1:],
        lambda x: np.lib.stride_tricks.as_strided(x, strides=(0, *x.strides[1:])),
        lambda x: np.lib.stride_tricks.as_strided(x, strides=(0,) * x.ndim),
    ],
    ids=["transposed", "stepped", "offset", "repeated", "constant"],
)
@pytest.mark.parametrize(("length", "taps", "causal"), [(200, 72, False), (16, 9, True)])
def test_any_strides(machine, view, length, taps, causal):
    check(machine, *map(view, inputs_of((2, 2, length), taps)), causal)


@on("sm_80")
@both_ways
@pytest.mark.parametrize(("shape", "taps"), [((0, 2, 8), 3), ((2, 0, 8), 3), ((2, 2, 0), 3), ((2, 2, 8), 0)])
def test_empty_sums_are_zero(machine, causal, shape, taps):
    inputs = inputs_of(shape, taps)
    for found, like in zip(machine(all_three, *inputs, causal), (inputs[0], inputs[0], inputs[1]), strict=True):
        assert found.shape == like.shape
        assert not found.any()


@pytest.mark.parametrize(
    ("u", "kernel", "causal", "message"),
    [
        ((2, 8), (2, 8), True, r"\[batch, channels, length\].*got \(2, 8\) and \(2, 8\)"),
        ((1, 2, 8), (3, 8), True, r"got \(1, 2, 8\) and \(3, 8\)"),
        ((1, 1, LONGEST + 1), (1, 8), True, "up to 65,536; these are 65537 and 8"),
        ((1, 1, 8), (1, LONGEST + 1), False, "up to 65,536"),
        ((1, 1, 8), (1, 8), "no", "causal is True or False, not 'no'"),
        (np.zeros((1, 1, 8)), np.zeros((1, 8)), True, "float16, bfloat16 or float32, not float64"),
        ((1, 1, 8), np.zeros((1, 8), np.float32), True, "`u` is float16 and `kernel` is float32"),
        ((1, 1, 8), 1.0, True, "`kernel` must be a torch tensor or a NumPy array"),
    ],
)
def test_bad_arguments(u, kernel, causal, message):
    u, kernel = (np.zeros(x, np.float16) if isinstance(x, tuple) else x for x in (u, kernel))
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.fft_conv(u, kernel, causal=causal)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tensors(request):
    def make(shape, taps, dtype=torch.half):
        return [torch.from_numpy(x).to(request.param, dtype).requires_grad_() for x in inputs_of(shape, taps)]

    with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
        yield make


def assert_near(found, expected, tolerance=2e-3):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.double().norm()


def test_gradients_through_autograd(tensors):
    inputs, exact = tensors((2, 1, 72), 16), partial(by_torch_fft, torch, torch.float64, causal=True)
    assert_near(with_gradients(torch, ops.fft_conv, *inputs), with_gradients(torch, exact, *inputs))


@slow
@both_ways
def test_first_and_second_derivatives(tensors, causal):
    def derivatives(convolve, u, kernel, gradient):
        first = torch.autograd.grad(convolve(u, kernel, causal=causal), (u, kernel), gradient, create_graph=True)
        weights = [x.detach().flip(-1) for x in (u, kernel)]
        return *first, *torch.autograd.grad(first, (u, kernel, gradient), weights)

    inputs = tensors((3, 2, 33), 20)
    expected = derivatives(partial(by_torch_fft, torch, torch.float64), *(x.double() for x in inputs))
    assert_near(derivatives(ops.fft_conv, *inputs), expected)


@slow
def test_autocast_and_no_arithmetic_by_torch(tensors):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "aten" and not function.is_view:
                seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    (u, kernel, gradient), seen = tensors((2, 2, 40), 9, torch.float32), set()
    with torch.autocast(u.device.type, torch.float16), Recorder():
        out, *gradients = with_gradients(torch, ops.fft_conv, u, kernel, gradient)
    assert seen <= {"_to_copy"}
    assert [x.dtype for x in (out, *gradients)] == [torch.float16, torch.float32, torch.float32]
    exact = partial(by_torch_fft, torch, torch.float64, causal=True)
    assert_near([out, *gradients], with_gradients(torch, exact, u, kernel, gradient))


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(tensors, dynamic):
    def model(u, kernel):
        return ops.fft_conv(ops.fft_conv(u, kernel) / 8, kernel, causal=False)

    torch.compiler.reset()
    for number, (length, taps) in enumerate(((40, 9), (56, 12))[: 1 + dynamic]):
        inputs = tensors((2, 3, length), taps)
        backend = "inductor" if inputs[0].is_cuda else "aot_eager"
        compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = with_gradients(torch, compiled, *inputs)
        assert_near(found, with_gradients(torch, model, *inputs), 0)


@slow
def test_opcheck(tensors):
    torch.library.opcheck(*ops.fft_conv.as_torch_op(*tensors((2, 3, 40), 9)[:2], causal=False))


def test_meta_tensors_get_shapes_and_errors():
    u = torch.empty(3, 200, 300, dtype=torch.half, device="meta")
    assert ops.fft_conv(u, u[0]).shape == u.shape
    with pytest.raises(tw.Error, match=r"\[channels, taps\]"):
        ops.fft_conv(u, u[0].T)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [50, 4096, 20000])
def test_repeats_bit_for_bit_on_a_side_stream_and_in_a_graph(n):
    inputs = [torch.randn(shape, device="cuda").half() for shape in ((9, 300, n), (300, n), (9, 300, n))]
    first, graph, side = all_three(*inputs, True), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        aside = all_three(*inputs, True)
    with torch.cuda.graph(graph):
        replayed = all_three(*inputs, True)
    graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(first, aside, replayed, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "causal"), [((520, 1024, 4096), False), ((2, 8, LONGEST), True), ((33, 1024, LONGEST), True)]
)
def test_offsets_past_32_bits_and_the_longest_length(shape, causal):
    u, kernel = (torch.randn(each, device="cuda", dtype=torch.half) for each in (shape, shape[1:]))
    found = [x[..., -4:, :] for x in all_three(u, kernel / 64, u.flip(0).div_(64), causal)]
    u, kernel = u[:, -4:].double(), kernel[-4:].double() / 64
    exact = partial(by_torch_fft, torch, torch.float64, causal=causal)
    assert_near(found, with_gradients(torch, exact, u, kernel, u.flip(0) / 64))
