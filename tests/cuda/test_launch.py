"""Streams, graphs, devices and threads: on the GPU, and for several devices against a stand-in driver."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from machines import has_gpu

import tilewright as tw
from tilewright import ops
from tilewright.cuda import driver, nvrtc
from tilewright.dtypes import float32
from tilewright.isa.resources import TensorArgument
from tilewright.kernels.gemm.kernel import gemm
from tilewright.runtime.places import place_for

gpu = pytest.mark.gpu


def halves(*shape):
    return torch.randn(*shape, device="cuda").half()


def assert_product(result, a, b):
    torch.testing.assert_close(result, (a.double() @ b.double()).half(), atol=2e-3, rtol=2e-3)


@tw.kernel
def through_shared(x, out, *, rows):
    tile = tw.shared((rows, 64), x.dtype)
    tw.copy(tile, x.tile((rows, 64), (0, 0)))
    tw.sync()
    tw.copy(out.tile((rows, 64), (0, 0)), tile)


@gpu
def test_runs_on_the_current_stream():
    x, ones = halves(256, 256), torch.ones(256, 256, device="cuda").half()
    copied = torch.zeros_like(x)
    for _ in range(2):  # the first call compiles, and the second repeats it
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            x.fill_(2)
            result = ops.matmul(x, ones)
            through_shared(x, copied, rows=16)
        torch.cuda.synchronize()
        assert (result == 512).all()
        assert (copied[:16, :64] == 2).all()


@gpu
def test_graph_captured_at_the_first_call_replays_with_new_values():
    a, b, graph = halves(2000, 520), halves(520, 2104), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.matmul(a, b, out_dtype=torch.bfloat16)
    for _ in range(12):
        a.normal_()
        result.fill_(float("nan"))
        graph.replay()
        assert torch.equal(result, ops.matmul(a, b, out_dtype=torch.bfloat16))
        torch.testing.assert_close(result, (a.double() @ b.double()).bfloat16(), atol=1e-2, rtol=1e-2)


@gpu
def test_repeated_calls_follow_their_tensors():
    pairs = [(halves(64, 64), halves(64, 64)) for _ in range(300)]
    for (a, b), result in zip(pairs * 2, [ops.matmul(a, b) for a, b in pairs * 2], strict=True):
        assert_product(result, a, b)


@gpu
def test_first_cuda_action_of_a_new_thread():
    a, b = halves(128, 64).requires_grad_(), halves(64, 64)
    out = ops.matmul(a.detach(), b).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.matmul, a.detach(), b, out=out).result()
    assert_product(out, a.detach(), b)
    ops.matmul(a, b).backward(out)
    torch.testing.assert_close(a.grad, (out.double() @ b.T.double()).half(), atol=2e-2, rtol=2e-3)


@gpu
def test_two_threads_with_little_and_much_shared_memory():
    def launch(rows):
        x = torch.randn(rows, 64, device="cuda")
        out = torch.zeros_like(x)
        for _ in range(200):
            through_shared(x, out, rows=rows)
        return torch.equal(x, out)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(launch, [16, 256]))


@gpu
def test_more_batches_than_a_grid_axis_has():
    a, b = halves(65536 + 3, 2, 16), halves(65536 + 3, 16, 8)
    assert_product(ops.matmul(a, b), a, b)


@gpu
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("offset", [0, 1])
def test_offsets_past_two_to_the_31(target, offset):
    if not driver.device(0).capability >= int(target[3:]) or torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs a newer or larger GPU")
    storage = torch.empty(2**31 + 1024, dtype=torch.half, device="cuda")
    a, out = (storage.as_strided((3, 256), (2**30, 1), start + offset) for start in (0, 512))
    a.normal_()
    b = halves(256, 256)
    with tw.target(target):
        out.copy_(ops.matmul(a, b))
        assert_product(out, a, b)
        dense = a.clone()
        assert_product(ops.matmul(dense, b, out=out.zero_()), a, b)


@gpu
def test_wrong_places_are_named():
    a = halves(8, 8)
    with pytest.raises(tw.Error, match="`a` is on GPU 0, `b` is on the CPU"):
        ops.matmul(a, a.cpu())
    ops.matmul(a, a)
    with tw.simulate(), pytest.raises(tw.Error, match="these are on GPU 0"):
        ops.matmul(a, a)


def prepare(device, rows=256):
    tensor = TensorArgument(4096, (rows, 64), (64, 1), float32)
    return through_shared._prepare([tensor, tensor], place_for({"x": device}), rows=rows).launch


def test_second_gpu_gets_its_own_kernel_and_the_current_one_stays(install):
    gpus = install()
    prepare(0)((4096, 8192), 7)
    prepare(1)((12288, 8192), 9)
    assert gpus.launches == [(100, 7, 4096), (101, 9, 12288)]
    assert gpus.stack == [100]
    with pytest.raises(tw.Error, match="`a` is on GPU 0, `b` is on GPU 1"):
        place_for({"a": 0, "b": 1})


def test_a_launch_stays_in_the_callers_context_and_counts_its_sms(install):
    gpus = install()
    primary = driver.context_key(0)
    gpus.stack[:] = [200]
    prepare(0)((4096, 8192), 0)
    prepare(1)((4096, 8192), 0)
    assert [context for context, *_ in gpus.launches] == [200, 101]
    assert (place_for({"a": 0}).sms, place_for({"a": 1}).sms) == (4, 10)
    assert driver.context_key(0) != primary


def test_a_stream_brings_its_own_context(install):
    install().stream_contexts |= {7: 200, 8: 100}
    assert [place_for({"a": 0}, stream).sms for stream in (7, 8, 0)] == [4, 10, 10]
    assert driver.context_key(7) != driver.context_key(8)


@tw.kernel(warps=1)
def count_blocks(x, out):
    for _ in tw.tasks(10_000):
        out[0] = x[0, 0] * 0 + tw.block_count().astype(out.dtype)


@pytest.mark.gpu
def test_ops_and_kernels_are_ordered_with_the_work_of_a_green_context():
    import torch

    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    big, w = (torch.ones(n, n, dtype=torch.float16, device="cuda") for n in (8192, 256))
    x, blocks = torch.zeros_like(w), torch.zeros(1, device="cuda")
    counts = []
    for sms in (None, 16, 32, 16, None):
        context = sms and green_contexts.GreenContext.create(num_sms=sms, device_id=0)
        if context:
            context.set_context()
        try:
            for step in range(1, 11):
                big @ big
                x.fill_(step)
                assert (ops.matmul(x, w) == 256 * step).all()
            count_blocks(x, blocks)
            counts.append(blocks.item())
        finally:
            if context:
                context.pop_context()
        del context
    assert counts[1] == counts[3] < counts[2] < counts[0] == counts[4]


def test_a_failed_launch_raises(install):
    install().refuse = True
    with pytest.raises(tw.Error, match="Launching through_shared failed with CUDA_ERROR_INVALID_VALUE"):
        prepare(0)((4096, 8192), 0)


def test_a_target_that_asks_too_much_of_the_gpu(install):
    install(capability=(8, 6))
    with tw.target("sm_80"), pytest.raises(tw.Error, match=r"131,072 bytes of shared memory; this GPU .* has 101,376"):
        prepare(0, rows=512)
    tensor = TensorArgument(4096, (64, 64), (64, 1), tw.float16)
    with tw.target("sm_90"), pytest.raises(tw.Error, match=r"sm_90 program uses .* \(Stand-in, sm_86\) lacks"):
        gemm._prepare([tensor] * 3, place_for({"a": 0}))


@tw.kernel
def streamed(x, out):
    for tile in tw.stream(lambda step: x.tile((16, 64), (step, 0)), 1):
        tw.store(out.tile((16, 64), (0, 0)), tw.load(tile))


@pytest.mark.parametrize(
    ("capability", "shape", "strides", "is_cleared"),
    [
        ((10, 0), (4096, 64), (0, 1), True),  # a megabyte of elements, in 256 bytes
        ((12, 0), (256, 64), (128, 1), True),  # padded, and 256 bytes short of 128 KB
        ((10, 3), (257, 64), (128, 1), False),
        ((10, 0), (512, 64), (64, 1), False),
        ((9, 0), (4096, 64), (0, 1), False),
    ],
)
def test_bit_85_of_a_small_tensors_map_is_cleared_on_blackwell(install, capability, shape, strides, is_cleared):
    gpus = install(capability=capability)
    tensors = [TensorArgument(4096, shape, strides, float32), TensorArgument(8192, (16, 64), (65, 1), float32)]
    launch = streamed._prepare(tensors, place_for({"x": 0})).launch
    parameters = streamed._program(tensors, place_for({"x": 0}).target).parameters()
    (index,) = (i for i, parameter in enumerate(parameters) if parameter.kind == "map")
    for address in (4096, 2**40, 4096):
        launch((address, 8192), 0)
        assert gpus.bits_of_parameter(index) == 2**1024 - 2**64 - is_cleared * 2**85 + address


@pytest.mark.parametrize(("capability", "wanted", "count"), [((9, 0), True, 1), ((9, 0), False, 0), ((8, 6), True, 0)])
def test_a_launch_starts_early_if_it_may_and_can(install, capability, wanted, count):
    gpus, tensor = install(capability=capability), TensorArgument(4096, (16, 64), (64, 1), float32)
    through_shared._prepare([tensor] * 2, place_for({"x": 0}), rows=16, starts_early=wanted).launch((4096, 4096), 0)
    assert gpus.launch_attributes == count


def test_an_old_driver_captures_an_ordinary_launch(install):
    gpus, tensor = install(capability=(9, 0), cuda=13000), TensorArgument(4096, (16, 64), (64, 1), float32)
    place = place_for({"x": 0})
    through_shared._prepare([tensor] * 2, place, rows=16)
    gpus.cuDriverGetVersion = lambda: (0, 12020)  # only now, since the NVRTC at hand may be too new for it
    launch = through_shared._prepare([tensor] * 2, place, rows=16).launch
    for gpus.capturing in (False, True, False):
        launch((4096, 4096), 7)
        assert gpus.launch_attributes == (not gpus.capturing)


def test_a_compiler_newer_than_the_driver_names_both(install):
    install(cuda=11080)
    with pytest.raises(tw.Error, match="NVRTC {}.{} makes code .* for CUDA 11.8".format(*nvrtc.version())):
        prepare(0)


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_touches_neither_the_driver_nor_torch():
    loaded = python("import sys, tilewright as tw; tw.ops.matmul; print(*sys.modules, open('/proc/self/maps').read())")
    assert not {"torch", "cuda.bindings", "typer", "matplotlib"} & set(loaded.split())
    assert "libcuda" not in loaded


FORKED = """
import os, torch
from tilewright import ops
if os.fork() == 0:
    ones = torch.ones(8, 8, device="cuda").half()
    print(ops.matmul(ones, ones)[0, 0].item(), flush=True)
    os._exit(0)
os.wait()
"""


@gpu
def test_a_forked_worker_can_use_the_gpu():
    assert python(FORKED) == "8.0\n"


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_no_driver():
    with pytest.raises(tw.Error, match=r"(?s)NVIDIA driver.*tw\.simulate"):
        tw.kernel(lambda: None)()


def test_no_nvrtc(monkeypatch):
    def missing():
        raise RuntimeError("Failed to dlopen libnvrtc.so")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", missing)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(tw.Error, match=r"(?s)NVRTC.*was not found.*pip install .*nvidia-cuda-nvrtc"):
        through_shared.build("sm_80", np.zeros((16, 64)), np.zeros((16, 64)), rows=16)
