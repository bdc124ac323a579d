"""Arrays of other libraries: a made-up one everywhere, and CuPy and JAX where they are installed."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from foreign import CUDA, Foreign
from machines import random

import tilewright as tw
from tilewright import atoms, ops
from tilewright.dtypes import ALL, float4_e2m1fn_x2
from tilewright.runtime import dlpack
from tilewright.runtime.dlpack import borrow


@tw.kernel
def doubled(x, out):
    for place in tw.tasks(x.grid(16, 32)):
        tw.store(out.tile((16, 32), place), 2 * tw.load(x.tile((16, 32), place)))


def halves(*shapes):
    return [random(shape, np.float16, seed) for seed, shape in enumerate(shapes)]


def as_fp8(x, w):
    (a, scale_a), (b, scale_b) = ops.quantize(x, per="row"), ops.quantize(w, per="column")
    return ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype=tw.float32)


HEADS = 1, 2, 24, 32
CALLS = {
    "matmul": (lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="relu"), halves((2, 20, 24), (24, 9), 9)),
    "matmul of a long depth": (ops.matmul, halves((8, 4104), (4104, 8))),
    "syrk": (ops.syrk, halves((20, 24))),
    "attention": (lambda *qkv: ops.attention(*qkv, is_causal=True, return_lse=True), halves(HEADS, HEADS, HEADS)),
    "dropout": (lambda *qkv: ops.attention(*qkv, dropout_p=0.5), halves(HEADS, HEADS, HEADS)),
    "layer_norm": (lambda x, w, r: ops.layer_norm(x, (24,), w, residual=r), halves((5, 24), 24, (5, 24))),
    "rms_norm": (lambda x: ops.rms_norm(x, (24,)), halves((5, 24))),
    "paged_attention": (
        ops.paged_attention,
        [*halves((2, 2, 16), (3, 4, 1, 16), (3, 4, 1, 8)), np.int32([[2, 0], [1, 0]]), np.int32([7, 2])],
    ),
    "softmax": (lambda x: ops.softmax(x, 0), halves((5, 24))),
    "rotary": (ops.rotary, halves(HEADS, (24, 16), (24, 16))),
    "gated_delta_rule": (ops.gated_delta_rule, halves(*[(1, 2, 1, 16)] * 3, (1, 2, 1), (1, 2, 1))),
    "linear_attention": (lambda *qkv: ops.linear_attention(*qkv, return_state=True), halves(HEADS, HEADS, HEADS)),
    "fft_conv": (ops.fft_conv, halves((1, 2, 40), (2, 7))),
    "sample": (lambda x, t: ops.sample(x, temperature=t), halves((3, 200), (3,))),
    "atom": (atoms.get("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"), halves((3, 16, 8), (8, 8))),
    "fp8": (as_fp8, halves((20, 32), (32, 24))),
}


def results_of(name, wrap, unwrap):
    function, inputs = CALLS[name]
    given = [wrap(x) for x in inputs]
    np.random.seed(0)
    results = function(*given)
    results = results if isinstance(results, tuple) else (results,)
    assert {type(each) for each in results} == {type(given[0])}
    return [unwrap(each) for each in results]


def check_against_numpy(name, wrap, unwrap, place, own_dtype=np.dtype):
    with tw.simulate("sm_80"):
        expected = results_of(name, np.asarray, np.asarray)
    for _ in range(2):  # on a GPU, the second call reuses the plan
        with place():
            found = results_of(name, wrap, unwrap)
        for ours, right in zip(found, expected, strict=True):
            assert ours.dtype == own_dtype(right.dtype)
            np.testing.assert_allclose(ours, right, rtol=1e-2, atol=1e-2 * np.abs(right).max())


BY_DEFAULT = ("matmul", "dropout", "atom")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in BY_DEFAULT else pytest.mark.exhaustive) for n in CALLS if n != "fp8"],
)
def test_ops_give_back_the_librarys_own_arrays(name):
    check_against_numpy(name, Foreign, lambda x: x.array, lambda: tw.simulate("sm_80"))


@pytest.mark.parametrize("dtype", [dtype for dtype in ALL if dtype is not float4_e2m1fn_x2], ids=str)
def test_every_type_and_view_is_read_as_torch_exports_it(dtype):
    x = torch.empty(6, 10, dtype=getattr(torch, dtype.name))[1:, 2::2].T
    tensor = borrow(Foreign(x), "x").tensor
    assert (tensor.address, tensor.shape, tensor.strides, tensor.dtype) == (x.data_ptr(), x.shape, x.stride(), dtype)


def test_a_capsule_from_before_versions():
    class Old(Foreign):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    x, out = random((20, 40))[::-1], np.empty((20, 40), np.float32)
    with tw.simulate():
        doubled(Old(x), Old(out))
    assert (out == 2 * x).all()


def test_a_negative_stride_as_cupy_exports_it():
    old = SimpleNamespace(__dlpack_device__=lambda: (1, 0), __dlpack__=lambda stream: capsule)
    capsule = torch.empty(8).__dlpack__()
    dlpack._Tensor.from_address(dlpack._content_of(capsule, b"dltensor")).strides[0] = 2**62 - 1
    assert borrow(old, "x").tensor.strides == (-1,)


def test_a_result_that_lies_by_columns():
    x = random((8, 32), np.float16)
    like = borrow(Foreign(x), "x").empty((32, 8), tw.float16, (1, 0))
    with tw.simulate():
        doubled(Foreign(x), like)
    assert (like.returned().array == 2 * x).all()


def test_an_output_that_is_also_an_input():
    (a,) = halves((24, 24))
    x = Foreign(a.copy())
    with tw.simulate("sm_80"):
        assert ops.matmul(x, x, out=x) is x
        assert (x.array == ops.matmul(a, a)).all()


def test_the_host_waits_for_a_library_that_hides_its_stream(install):
    gpus, (a, b) = install(), (Foreign(x, CUDA) for x in halves((64, 64), (64, 64)))
    doubled(a, b)
    assert (a.streams, gpus.launches, gpus.waits) == ([1], [(100, 1, a.array.ctypes.data)], [1])
    results = [ops.matmul(a, b), ops.matmul(b, a)]
    assert [launch[2] for launch in gpus.launches[1:]] == [a.array.ctypes.data, b.array.ctypes.data]
    assert [(type(x), x.device, x.shape) for x in results] == [(Foreign, CUDA, (64, 64))] * 2
    assert gpus.waits == [1] * 3


X = random((16, 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: doubled(Foreign(X), X), "of one library, and these are of NumPy and foreign"),
        (lambda: ops.matmul(Foreign(X), X.T), "of one library, and these are of NumPy and foreign"),
        (lambda: doubled(Foreign(X), Foreign(np.broadcast_to(X, X.shape))), "`out` is written to, but it is read-only"),
        (lambda: doubled(Foreign(X, (10, 0)), X), "`x` cannot be read through DLPack: it is on a device of type 10"),
        (lambda: ops.syrk(Foreign(X.astype(np.complex64))), "`a` is complex64, which Tilewright does not have"),
        (lambda: ops.syrk(Foreign(X.astype(ml_dtypes.bfloat16))), "`a` cannot be read through DLPack"),
    ],
)
def test_what_is_refused(call, message):
    with tw.simulate(), pytest.raises(tw.Error, match=message):
        call()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "platform", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_ops_on_jax(platform, name):
    jax = pytest.importorskip("jax")
    place = nullcontext if platform == "gpu" else lambda: tw.simulate("sm_80")
    wrap = partial(jax.device_put, device=jax.devices(platform)[0])
    check_against_numpy(name, wrap, np.asarray, place, jax.dtypes.canonicalize_dtype)


@pytest.mark.gpu
def test_a_kernel_waits_for_jax_and_jax_for_it():
    jnp = pytest.importorskip("jax.numpy")
    for step in range(3):
        x = jnp.full((8192, 8192), float(step)) @ jnp.ones((8192, 8192))  # still running at the call
        out = jnp.empty_like(x)
        doubled(x, out)
        assert bool((out == 2 * 8192 * step).all())
    x = jnp.ones((256, 256), jnp.bfloat16)
    assert bool((ops.matmul(x, x) == 256).all())


@pytest.mark.exhaustive
def test_jaxs_tracers_are_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(tw.Error, match="`a`"):
        jax.jit(ops.syrk)(X)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if name != "fp8"])
def test_ops_on_cupy(name):
    cupy = pytest.importorskip("cupy")
    check_against_numpy(name, cupy.asarray, cupy.asnumpy, nullcontext)


@pytest.mark.gpu
def test_cupys_stream_and_views():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones((8192, 8192), np.float32)
        out = cupy.zeros((4096, 8191), np.float32)
        doubled(x[::2, 1:], out)
        for step in range(1, 4):
            doubled((x @ (x * step))[::2, 1:], out)
            assert not stream.done
            assert bool((out == 2 * 8192 * step).all())
        assert bool((ops.matmul(x[:100, ::-1].T, x[:100, :7]) == 100).all())
