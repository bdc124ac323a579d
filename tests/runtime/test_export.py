"""Exported headers, built with nvcc: against a runtime that only records, and on a GPU."""

import ctypes
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from machines import random, relative_error
from places import ROOT, SUPPORT
from rank_kernels import pull

import tilewright as tw
from tilewright import distributed, ops
from tilewright.cuda import driver
from tilewright.isa.resources import Peers, TensorArgument
from tilewright.runtime.export import header
from tilewright.runtime.nesting import flattened, identifiers
from tilewright.runtime.places import Place
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.variants import type_of
from tilewright.targets import architecture, as_target, nearest_target

FOR_ANOTHER_GPU = "The kernel was not compiled for this GPU: see its header's top."
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@tw.kernel(warps=4)
def gemm(a, b, c, scale, *, m=64, n=64, k=32):
    for i, j in tw.tasks(c.grid(m, n)):

        def operands(step):
            return a.tile((m, k), (i, step)), b.tile((k, n), (step, j))

        total = tw.accumulator((m, n))
        for x, y in tw.stream(operands, tw.cdiv(a.shape[1], k)):
            tw.mma(total, x, y)
        tw.store(c.tile((m, n), (i, j)), (total * scale).astype(c.dtype))


class Affine(NamedTuple):
    gain: object
    bias: object


@tw.kernel(warps=1)
def awkward(new, stream, größe, grid_, left_out):
    """Its names are C++'s, or the launch function's, or neither's."""
    at = tw.block_index() * 32 + tw.thread_index()
    if at < größe:
        new[at] = new[at] * stream.gain + stream.bias[()] + grid_


A, B, C = np.empty((8, 8), np.float16), np.empty((8, 8), np.float16).T, np.empty((8, 8), np.float16)
AWKWARD = np.empty(3, np.float32), Affine(np.float16(2), np.empty((), np.float32)), np.int64(3), True, None


def nvcc(folder, source, target, *flags):
    (folder / "main.cu").write_text(source)
    code = architecture(as_target(target).capability).removeprefix("sm_")
    command = ["nvcc", "-std=c++17", f"-gencode=arch=compute_{code},code=sm_{code}", f"-I{SUPPORT}"]
    done = subprocess.run([*command, *flags, "main.cu", "-o", "main"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def output_of(folder):
    done = subprocess.run([folder / "main"], cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def as_python_launches(install, kernel, arguments, **keywords):
    """The lines that recording_runtime.h prints, from the Python launch; and the parameters' sizes."""
    gpus, lines = install(capability=(9, 0)), []
    gpus.attributes["OPTIN"] = 227 * 1024
    gpus.cuOccupancyMaxActiveClusters = lambda *_: (0, 5)

    def recorded(element, address, sizes, strides, box, interleave, swizzle, promotion, fill):
        sides = [int(number) for side in zip(sizes, [0, *strides], box, strict=False) for number in side]
        lines.append(" ".join(map(str, ["map", int(element), int(swizzle), int(promotion), *sides])))

    def on_launch(c):
        bits = [
            ctypes.string_at(ctypes.c_void_p.from_address(gpus.parameters + 8 * i).value, n)
            for i, n in enumerate(sizes)
        ]
        numbers = c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.sharedMemBytes, c.numAttrs
        lines.append(" ".join(map(str, ["launch", *numbers, *(int.from_bytes(each, "little") for each in bits)])))

    gpus.on_map, gpus.on_launch = recorded, on_launch
    prepared = kernel._prepare(arguments, Place(as_target(90), driver.device(0)), **keywords)
    sizes = [
        8 if each.tensor_map else each.dtype.size
        for each in kernel._program(arguments, as_target(90), **keywords).parameters()
    ]
    leaves = []
    flattened(arguments, leaves)
    prepared.launch(tuple(each.address for each in leaves if isinstance(each, TensorArgument)), 0)
    return lines, f"parameter_bytes = {{{', '.join(map(str, sizes))}}};"


def tensor(address, shape, strides, dtype=tw.float16, **options):
    return TensorArgument(address, shape, strides, dtype, **options)


@needs_nvcc
def test_the_host_function_launches_as_python_does(tmp_path, install):
    gemm.export(tmp_path / "gemm.cuh", "sm_90", A, B, C, 1.0, cluster=2)
    awkward.export(tmp_path / "an awkward-one.cuh", "sm_90", *AWKWARD, starts_early=False)
    statements, expected = [], []

    def both(call, kernel, *arguments, **keywords):
        lines, sizes = as_python_launches(install, kernel, arguments, **keywords)
        statements.append(f"{sizes} show({call});")
        expected.extend(lines)

    def product(a="{h + 16, {700, 72}, {80, 1}}", b="{h + 32, {72, 200}, {1, 72}}", c="{far, {700, 200}}"):
        return f"tw_gemm::launch({a}, {b}, {c}, 0.5f)"

    statements.append(f"most_threads = 1; show({product()}); most_threads = 1024;")
    expected.append(FOR_ANOTHER_GPU)
    b = tensor(4160, (72, 200), (1, 72))
    both(product(), gemm, tensor(4128, (700, 72), (80, 1)), b, tensor(2**20, (700, 200), (200, 1)), 0.5, cluster=2)
    both(
        product(a="{h, {1, 72}, {3, 1}}", c="{far, {1, 200}}"),
        *(gemm, tensor(4096, (1, 72), (3, 1)), b, tensor(2**20, (1, 200), (200, 1)), 0.5),
        cluster=2,
    )
    # Only a graph needs a newer driver for a dependent launch.
    *maps, launch = expected[-4:]
    assert launch.split()[6] == "1"
    for version, capture, attributes in [(12030, "Active", "1"), (12020, "Active", "0"), (12020, "None", "1")]:
        statements.append(f"driver_version = {version}, capture_status = cudaStreamCaptureStatus{capture};")
        statements.append(f"show({product(a='{h, {1, 72}, {3, 1}}', c='{far, {1, 200}}')});")
        expected += [*maps, " ".join([*launch.split()[:6], attributes, *launch.split()[7:]])]
    floats = tensor(4096, (99,), (1,), tw.float32), tensor(4112, (), (), tw.float32)
    both(
        "tw_an_awkward_one::launch({f, {99}}, __float2half(3), {f + 4}, 1ll << 40, true, dim3(4))",
        *(awkward, floats[0], Affine(np.float16(3), floats[1]), 2**40, True, None),
        grid=4,
        starts_early=False,
    )
    for call, reason in [
        (product(a="{h + 1, {8, 72}}"), "a must have its address and its other strides in multiples of 16 bytes."),
        (
            product(a="{h, {8, 72}, {-72, 1}}"),
            "a must have its address and its other strides in multiples of 16 bytes.",
        ),
        (product(b="{h, {72, 200}}"), "b must have a stride of 1 along axis 0."),
        (product(c="{h, {8, 7}, {8, 1}}"), "c must have a multiple of 16 bytes along axis 1."),
        (product(c="{h, {0, 8}}"), "c must not be empty."),
        (product(c="{h, {1ll << 31, 8}}"), "c must have sizes from 0 to 2147418112."),
        (product(c="{h + 50000, {8, 200}}"), "a and c must not overlap."),
        (product(c="{far, {1 << 24, 1 << 24}}"), "With these sizes, the kernel's arithmetic overflows int32."),
    ]:
        statements.append(f"show({call});")
        expected.append(reason)
    source = """
        #include "recording_runtime.h"
        #include "gemm.cuh"
        #include "an awkward-one.cuh"
        void show(tilewright::Status status) { if (!status) puts(status.reason); }
        int main() { auto h = (__half*)4096, far = (__half*)(1 << 20); auto f = (float*)4096; %s }
    """
    nvcc(tmp_path, source % "\n".join(statements), "sm_90")
    assert output_of(tmp_path) == expected


@needs_nvcc
@pytest.mark.exhaustive
def test_a_kernel_that_spans_gpus(tmp_path, install):
    with tw.simulate("sm_90", devices=2, multicast=False) as run:

        def export(rank):
            x = distributed.zeros((8, 8), tw.float16)
            pull.export(tmp_path / f"pull{rank}.cuh", "sm_90", distributed.signals(0), x, C, how="tma")

        run.on_each_device(export)
    peers = Peers(1, (-1024, 0), None)
    signals, x = tensor(16384, (3, 8), (8, 1), tw.int64, peers=peers), tensor(4096, (64, 64), (64, 1), peers=peers)
    lines, sizes = as_python_launches(install, pull, (signals, x, tensor(36864, (64, 64), (64, 1))), how="tma")
    arguments = "{{s, {3, 8}}, 1, {s - 128, s}}, {{h, {64, 64}}, 1, {h - 512, h}}, {h + 16384, {64, 64}}"
    source = f"""
        #include "recording_runtime.h"
        #include "pull1.cuh"
        int main() {{
          auto h = (__half*)4096; auto s = (std::int64_t*)16384; {sizes}
          return !tw_pull1::launch({arguments});
        }}
    """
    nvcc(tmp_path, source, "sm_90")
    assert output_of(tmp_path) == lines and len(lines) == 3  # a map for each rank, and the launch


def test_examples_that_overlap_allow_an_overlap(tmp_path):
    gemm.export(tmp_path / "gemm.cuh", "sm_90", A, B, A, 1.0)
    awkward.export(tmp_path / "awkward.cuh", "sm_90", *AWKWARD)
    texts = (tmp_path / "gemm.cuh").read_text() + (tmp_path / "awkward.cuh").read_text()
    assert re.findall(r"(\w+) and (\w+) must not overlap", texts) == [("b", "c")]


def library_calls():
    x = np.zeros((2, 2, 256, 64), np.float16)
    ops.matmul(x, x.mT, bias=x[0, 0, :, 0], activation="gelu")
    ops.syrk(x.astype(np.float64))
    (a, scale_a), (b, scale_b) = ops.quantize(x[0, 0], per="row"), ops.quantize(x[0, 0].T, per="column")
    ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype=tw.float32)
    ops.attention(x, x, x, dropout_p=0.1, is_causal=True)
    ops.layer_norm(x, (64,))
    ops.linear_attention(x, x, x)
    ops.fft_conv(x[0].mT, x[0, 0].T)


@needs_nvcc
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_110", "sm_120", "sm_121"])
def test_the_librarys_kernels_build_together_for_several_gpus(tmp_path, monkeypatch, target):
    headers = []

    def export(plan, kernel, /, *arguments, grid=None, starts_early=True, **keywords):
        known, leaves = kernel._specialised(arguments, plan.place.target, keywords)
        types = dict(zip(identifiers(known.names), map(type_of, leaves), strict=True))
        headers.append(header(f"kernel{len(headers)}", known.program, types, starts_early))

    monkeypatch.setattr(Plan, "launch", export)
    with tw.simulate(target):
        library_calls()
    for number, text in enumerate(headers):
        (tmp_path / f"{number}.cuh").write_text(text)
    source = "".join(f'#include "{number}.cuh"\n' for number in range(len(headers)))
    nvcc(tmp_path, source, target, "-c", "-gencode=arch=compute_75,code=compute_75", "-Xcompiler=-Wall")
    assert len(headers) > 8


@needs_nvcc
@pytest.mark.parametrize(
    ("target", "chip", "is_built"),
    [
        (121, 121, True),
        *(pytest.param(t, t, True, marks=pytest.mark.exhaustive) for t in (87, 88, 100, 103, 110, 120)),
        pytest.param(110, 121, False, marks=pytest.mark.exhaustive),
    ],
)
def test_only_its_own_chip_gets_a_kernel_that_is_not_empty(tmp_path, target, chip, is_built):
    awkward.export(tmp_path / "awkward.cuh", target, *AWKWARD)
    nvcc(tmp_path, '#include "awkward.cuh"', chip, "-ptx")
    assert ("st.global" in (tmp_path / "main").read_text()) == is_built


@pytest.mark.parametrize(("target", "releases"), [(70, "12.6 to 12.9"), (90, "12.6 or later"), (107, "13.4 or later")])
def test_a_header_names_the_releases_that_build_it(tmp_path, target, releases):
    awkward.export(tmp_path / "awkward.cuh", target, *AWKWARD)
    assert f"It needs CUDA {releases}," in (tmp_path / "awkward.cuh").read_text()


ON_A_GPU = """
#include <fstream>
#include "gemm.cuh"
__half* read(const char* path, size_t count) {
  __half* data;
  cudaMallocManaged(&data, 2 * count);
  std::ifstream(path, std::ios::binary).read((char*)data, 2 * count);
  return data;
}
int main() {
  const int m = 3000, n = 1000, k = 520;
  __half *a = read("a", m * k), *b = read("b", k * n), *c = read("c", m * n);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  for (float scale : {1.f, 0.5f})
    if (auto status = tw_gemm::launch({a, {m, k}}, {b, {k, n}, {1, k}}, {c, {m, n}}, scale, stream); !status)
      return puts(status.reason) < 0;
  if (cudaStreamSynchronize(stream)) return 1;
  std::ofstream("c", std::ios::binary).write((char*)c, 2 * m * n);
}
"""


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("how", ["native", "clusters", "sm_75", "built for another GPU"])
def test_a_cpp_program_gets_the_right_product(tmp_path, how):
    native = nearest_target(driver.device(0).capability)
    if how != "native" and native.capability != 90:
        pytest.skip("needs sm_90")
    gemm.export(tmp_path / "gemm.cuh", how if how == "sm_75" else native, A, B, C, 1.0, cluster=1 + (how == "clusters"))
    a, b = random((3000, 520), np.float16), random((1000, 520), np.float16, 1)
    a.tofile(tmp_path / "a")
    b.tofile(tmp_path / "b")
    if how == "built for another GPU":
        nvcc(tmp_path, ON_A_GPU, "sm_80", "-gencode=arch=compute_80,code=compute_80")
        assert output_of(tmp_path) == [FOR_ANOTHER_GPU]
    else:
        nvcc(tmp_path, ON_A_GPU, native)
        assert output_of(tmp_path) == []
        c = np.fromfile(tmp_path / "c", np.float16).reshape(3000, 1000)
        assert relative_error(c, a.astype(np.float64) @ b.astype(np.float64).T / 2) < 1e-3


@tw.kernel
def reverse(x, other, never):
    stored = tw.counter(count=x.shape[0] // 128)
    for i in tw.tasks(x.shape[0] // 128):
        tw.copy(other.tile(128, i), x.tile(128, i))
        stored[i].signal()
    tw.grid_sync()
    for i in tw.tasks(x.shape[0] // 128):
        stored[x.shape[0] // 128 - 1 - i].wait(1 + never)
        tw.copy(x.tile(128, i), other.tile(128, x.shape[0] // 128 - 1 - i))


WITH_COUNTERS = """
#include "reverse.cuh"
int main() {
  const int n = 128 * 5000;
  int *x, *other;
  cudaMallocManaged(&x, 4 * n), cudaMalloc(&other, 4 * n);
  for (int i = 0; i < n; ++i) x[i] = i / 128;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  if (auto status = tw_reverse::launch({x, {n}}, {other, {n}}, 0, stream); !status) return puts(status.reason) < 0;
  if (cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&ready, graph)) return 1;
  for (int i = 0; i < 4; ++i) cudaGraphLaunch(ready, stream);
  if (!tw_reverse::launch({x, {n}}, {other, {n}}, 0, stream) || cudaStreamSynchronize(stream)) return 2;
  printf("%d %d %d\\n", x[0], x[n - 1], tilewright::failed_wait() != nullptr);
  tilewright::wait_seconds = 0.2;
  if (!tw_reverse::launch({x, {n}}, {other, {n}}, 1, stream) || !cudaStreamSynchronize(stream)) return 3;
  puts(tilewright::failed_wait());
}
"""


@needs_nvcc
@pytest.mark.gpu
def test_a_cpp_program_has_counters_in_a_graph_and_names_a_failed_wait(tmp_path):
    native, x = nearest_target(driver.device(0).capability), np.zeros((2, 128), np.int32)
    reverse.export(tmp_path / "reverse.cuh", native, *x, 0)
    nvcc(tmp_path, WITH_COUNTERS, native)
    result, failure = output_of(tmp_path)
    assert result == "4999 0 0"
    assert re.fullmatch(r"A block of reverse waited past the time limit at test_export.py:\d+\.", failure)


@needs_nvcc
def test_a_kernel_with_counters_builds(tmp_path):
    reverse.export(tmp_path / "reverse.cuh", "sm_80", *np.zeros((2, 128), np.int32), 0)
    nvcc(tmp_path, WITH_COUNTERS, "sm_80")
    assert (tmp_path / "main").stat().st_size > 0


@needs_nvcc
def test_the_manuals_caller_builds(tmp_path, monkeypatch):
    page = (ROOT / "docs/guides/export.md").read_text()
    python, cpp, shell = re.findall(r"(?s)```\w+\n(.*?)```", page)
    monkeypatch.chdir(tmp_path)
    Path("export.py").write_text(python)
    Path("linear.cu").write_text(cpp)
    runpy.run_path("export.py")
    subprocess.run(shell.split(), check=True)
    assert Path("linear.o").stat().st_size > 0


def test_a_header_warns_of_relocatable_code_only_if_it_divides_its_registers(tmp_path):
    def warns(target):
        gemm.export(tmp_path / "gemm.cuh", target, A, B, C, 1.0, m=128, n=256, warps=8)
        return "__CUDACC_RDC__" in (tmp_path / "gemm.cuh").read_text()

    assert (warns("sm_90"), warns("sm_80")) == (True, False)


def test_what_is_refused(tmp_path):
    with pytest.raises(tw.Error, match="export takes no grid="):
        awkward.export(tmp_path / "a.cuh", "sm_80", *AWKWARD, grid=4)
    with pytest.raises(OSError, match=r"a\.cuh cannot be written: No such file"):
        awkward.export(tmp_path / "missing" / "a.cuh", "sm_80", *AWKWARD)
    assert list(tmp_path.iterdir()) == []
