"""quantized_matmul as one of torch's operators, and in a module."""

import copy
import weakref
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright import ops
from tilewright.kernels.quantized_gemm.conformance import exact_weights, random_weights
from tilewright.kernels.quantized_gemm.op import multiply

slow, gpu = pytest.mark.exhaustive, pytest.mark.gpu
N, K = 24, 256


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def device(request):
    torch.manual_seed(0)
    with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
        yield request.param


def weights(device, form="int4", n=N, k=K, act_order=False):
    """Packed, and exactly."""
    codes, *of_groups = random_weights(torch, form, n, k, torch.half, device, has_zeros=form == "int4")
    exact = exact_weights(torch, form, codes, *of_groups)
    if not act_order:
        return ops.pack_weights(codes, *of_groups, format=form), exact
    order = torch.randperm(k, device=device)
    return ops.pack_weights(codes[:, order], *of_groups, format=form, group_index=order // 128), exact[:, order]


def learnt(device, *shape):
    return torch.randn(shape, device=device).half().requires_grad_()


def assert_near(found, exact):
    for ours, right in zip(found, exact, strict=True):
        assert ours.shape == right.shape
        assert (ours - right).norm() < 1e-3 * right.norm()


@pytest.mark.parametrize(
    ("form", "act_order"),
    [("int4", False), *(pytest.param(form, True, marks=slow) for form in ("int4", "int8", "e4m3"))]
    + [pytest.param(form, False, marks=slow) for form in ("mxfp4", "nvfp4")],
)
def test_gradients(device, form, act_order):
    (packed, exact), x, bias = weights(device, form, act_order=act_order), learnt(device, 2, 3, K), learnt(device, N)
    d_out, again = learnt(device, 2, 3, N), torch.randn_like(x)

    def derivatives(out):
        d_x, d_bias = torch.autograd.grad(out, (x, bias), d_out, create_graph=True)
        return out, d_x, d_bias, torch.autograd.grad(d_x, d_out, again)[0]

    assert_near(derivatives(ops.quantized_matmul(x, packed, bias=bias)), derivatives(x.double() @ exact.T + bias))


@slow
def test_the_gradient_of_a_sum_and_of_empty_axes(device):
    for m, n in ((3, N), (0, N), (3, 0)):
        (packed, exact), x = weights(device, n=N), learnt(device, m, K)
        if n == 0:
            packed, exact = ops.pack_weights(exact[:0].byte(), exact[:0, :2].half()), exact[:0]
        ops.quantized_matmul(x, packed).sum().backward()
        assert_close(x.grad, exact.sum(0).half().expand(m, K), atol=2e-3, rtol=2e-3)


@slow
def test_the_gradient_of_large_weights_goes_by_parts(device, monkeypatch):
    monkeypatch.setattr("tilewright.kernels.quantized_gemm.plans._MOST_WIDENED_BYTES", 2 * 40 * 256)
    (packed, exact), x, d_out = weights(device, n=40, k=640), learnt(device, 5, 640), learnt(device, 5, 40)
    assert_near(torch.autograd.grad(ops.quantized_matmul(x, packed), x, d_out), [d_out.double() @ exact])


@slow
def test_an_invariant_rows_gradient_does_not_depend_on_the_batch(device):
    """The second half of the weights cancels the first, and leaves only the sums' rounding."""
    codes, scales = torch.randint(16, (2048, 64), dtype=torch.uint8, device=device), learnt(device, 2048, 1)
    packed = ops.pack_weights(codes.repeat(2, 1), torch.cat([scales, -scales]).detach())
    d_out, found = learnt(device, 300, 2048).detach().repeat(1, 2), []
    for m in (1, 300):
        x = learnt(device, m, 64)
        found += torch.autograd.grad(ops.quantized_matmul(x, packed, batch_invariant=True), x, d_out[:m])
    assert found[0].any() and torch.equal(found[0], found[1][:1])


def test_the_input_is_not_kept_and_the_weights_have_no_gradient(device):
    hidden = 2 * learnt(device, 3, K)
    out, storage = ops.quantized_matmul(hidden, weights(device)[0]), weakref.ref(hidden.untyped_storage())
    del hidden
    assert out.requires_grad and storage() is None
    with pytest.raises(tw.Error, match="`scales` requires a gradient"):
        ops.pack_weights(torch.zeros(N, K, dtype=torch.uint8, device=device), learnt(device, N, 2))


def test_autocast_flops_and_tensors_with_no_data(device):
    (packed, exact), x = weights(device), torch.randn(3, K, device=device)
    with torch.autocast(device, torch.half):
        assert_near([ops.quantized_matmul(x, packed)], [x.double() @ exact.T])
    with FlopCounterMode(display=False) as counter:
        ops.quantized_matmul(learnt("meta", 3, K), weights("meta")[0]).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 3 * N * K)


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_whole(device, dynamic):
    torch.compiler.reset()
    packed = weights(device)[0]
    layer = packed.as_linear(learnt(device, N))

    def model(x):
        return layer(x) + ops.quantized_matmul(x, packed, batch_invariant=True)

    compiled = torch.compile(
        model, fullgraph=True, dynamic=dynamic, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for rows in (3, 5):
        x = learnt(device, rows, K)
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and rows == 5 else "default"):
            results = compiled(x), model(x)
        assert torch.equal(*results)
        assert_close(*(torch.autograd.grad(each.sum(), (x, layer.bias)) for each in results))


@slow
def test_packing_compiles_too_and_rows_may_depend_on_data(device):
    def model(x, *plain):
        return ops.quantized_matmul(x[x[:, 0] > 0], ops.pack_weights(*plain))

    given = learnt(device, 9, K), *random_weights(torch, "int4", N, K, torch.half, device, has_zeros=True)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(*given), model(*given))


@slow
def test_opcheck(device):
    packed = weights(device)[0]
    call = multiply.as_torch_op(learnt(device, 3, K), packed._arrays, packed._described, learnt(device, N), False)
    assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_a_module_saves_plain_tensors_and_keeps_its_weights_through_casts(device):
    first, second = (torch.nn.Sequential(weights(device)[0].as_linear(learnt(device, N))) for _ in range(2))
    x, state, address = learnt(device, 3, K), first.state_dict(), next(second.buffers()).data_ptr()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == {
        "0.codes": (N, K), "0.scales": (N, 2), "0.zeros": (N, 2), "0.format": (4,), "0.group_size": (), "0.bias": (N,),
    }  # fmt: skip
    second.load_state_dict(load(save(state)))
    assert next(second.buffers()).data_ptr() == address
    for other in (second, copy.deepcopy(first).to("cpu").type(torch.double).to(device, torch.half)):
        assert torch.equal(other(x), first(x))
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"0.codes".*Unexpected key.*"0.weight"'):
        second.load_state_dict({"0.weight": x})
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.codes"):
        second.load_state_dict(state | {"0.codes": state["0.codes"][1:]})
    assert {state[f"0.{name}"].device.type for name in ("codes", "scales", "zeros")} == {"cpu"}


def test_a_load_changes_no_other_layer_and_takes_no_other_format(device):
    (packed, _), other = weights(device), weights(device)[0].as_linear().state_dict()
    (first, second), before = (packed.as_linear() for _ in range(2)), packed.unpack()["codes"]
    second.load_state_dict(other)
    assert torch.equal(second.state_dict()["codes"], other["codes"])
    assert torch.equal(first.packed.unpack()["codes"], before)
    assert torch.equal(packed.unpack()["codes"], before)
    with pytest.raises(RuntimeError, match="format is not that of the layer"):
        first.load_state_dict(other | {"format": torch.tensor(list(b"int8"), dtype=torch.uint8)})


@pytest.mark.parametrize(
    ("dtype", "target"), [(torch.half, "sm_80"), pytest.param(torch.bfloat16, "sm_75", marks=slow)], ids=str
)
@pytest.mark.filterwarnings("error::tilewright.PerformanceWarning")
def test_weights_need_not_fit_float16_for_the_gradient(dtype, target):
    codes, scales = torch.randint(16, (N, K), dtype=torch.uint8), torch.rand(N, 2) + 0.5
    for size, d_out in ((1e-8, 1e4 * torch.randn(3, N)), (1e4, 1e-3 * torch.randn(3, N))):
        x = torch.zeros(3, K, dtype=dtype, requires_grad=True)
        with tw.simulate(target):
            ops.quantized_matmul(x, ops.pack_weights(codes, size * scales)).backward(d_out.to(dtype))
        exact = d_out.to(dtype).double() @ ((codes - 8.0) * size * scales.repeat_interleave(128, 1)).double()
        assert (x.grad - exact).norm() < torch.finfo(dtype).eps * exact.norm()


@gpu
@pytest.mark.parametrize("m", [1, 300])
def test_a_graph_replays_from_its_first_call(m):
    plain, x = random_weights(torch, "int4", 1024, 8192, torch.half, "cuda", has_zeros=True), learnt("cuda", m, 8192)
    with torch.no_grad():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = ops.quantized_matmul(x, ops.pack_weights(*plain))
        for _ in range(3):
            x.normal_(), plain[0].random_(16), out.fill_(torch.nan), graph.replay()
            assert_near([out], [x.double() @ exact_weights(torch, "int4", *plain).T])
