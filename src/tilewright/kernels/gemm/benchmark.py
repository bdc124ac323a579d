"""matmul against cuBLAS: on the GPU, on the host, and at the first call."""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import tilewright as tw
from tilewright.errors import CudaError
from tilewright.harness.comparisons import Line, compare, table_of
from tilewright.harness.gpu import native_target, sixteen_bit_type, torch_with_gpu
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Table
from tilewright.harness.timing import host_seconds
from tilewright.harness.workers import workers_for
from tilewright.kernels.common.invariance_benchmark import Trial, cost_table
from tilewright.kernels.gemm.ladder_benchmark import bench_ladder
from tilewright.kernels.gemm.op import matmul
from tilewright.targets import Feature, as_target

Shape = tuple[int, int, int]

LARGE_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 14336, 4096), (8192, 4096, 14336)]
ODD_N, ODD_K = (4096, 50257, 768), (4096, 768, 50257)  # a vocabulary's layer, forward and backward
OTHER_SHAPES = [
    (4096, 4096, 512),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (16, 8192, 8192),
    (128, 8192, 8192),
    (4000, 3000, 5000),
    (512, 512, 65536),
    ODD_N,
]
_SPLIT_SHAPES = [LARGE_SHAPES[0], (1024, 1024, 1024), (4000, 3000, 5000), (512, 512, 65536)]
_LAYERS = [(1024, 4096), (4096, 4096), (4096, 14336), (28672, 4096)]  # Llama-3-8B's, as n and k
_OLDER_PROGRAMS = (("sm_80", "bfloat16"), ("sm_75", "float16"))


def bench_matmul(torch: Any) -> Iterator[Table]:
    native, dtype = native_target(torch), sixteen_bit_type(torch)
    usual = [measure_matmul(torch, shape, dtype) for shape in LARGE_SHAPES + OTHER_SHAPES if shape != ODD_N]
    yield table_of("`x @ w.T`, as m x n x k", "cuBLAS", usual, "`matmul`")
    odd = [measure_matmul(torch, ODD_N, dtype), measure_matmul(torch, ODD_K, dtype, transposed=False)]
    yield table_of("A vocabulary's layer: forward, and backward as `x @ w`", "cuBLAS", odd, "`matmul`, odd vocabulary")
    cube = LARGE_SHAPES[0]
    types = [measure_matmul(torch, cube, name) for name in ("float32", "float64")]
    if native.has(Feature.MMA_AMPERE):
        types += [measure_matmul(torch, cube, "float32", precision="tf32"), _measure_int8(torch, cube)]
    else:
        types += [Skipped(cube, name, "torch's product needs sm_80.") for name in ("bfloat16", "tf32", "int8")]
    types.append(_measure_layer(torch, cube, dtype))
    yield table_of("Other types, and a fused layer", "torch", types, "`matmul`, other types")
    if older := [
        measure_matmul(torch, shape, older_dtype, name)
        if native.shared_bytes >= as_target(name).shared_bytes
        else Skipped(shape, f"{older_dtype}, {name}", "this GPU has less shared memory than that target.")
        for name, older_dtype in _OLDER_PROGRAMS
        if native.capability > as_target(name).capability
        for shape in LARGE_SHAPES[:2]
    ]:
        yield table_of("Older targets' programs, on this GPU", "cuBLAS", older)
    torch.cuda.empty_cache()  # for the new processes
    times = [
        [name, f"{s:.2f} s" if s > 1e-3 else f"{s * 1e6:.1f} µs"] for name, s in measure_host(torch, dtype).items()
    ]
    yield Table("On the host", ("Call", "Time"), times)


def bench_split_precision(torch: Any) -> Iterator[Table | Skipped]:
    if not native_target(torch).has(Feature.BF16):
        yield Skipped((), "split_precision", "before sm_80 it is the default product.")
        return
    lines = [measure_matmul(torch, shape, "float32", precision="split") for shape in _SPLIT_SHAPES]
    yield table_of('float32 with `precision="split"`', "cuBLAS", lines, "`matmul`, float32 in pieces")


def bench_batch_invariant(torch: Any) -> Iterator[Table]:
    dtype = sixteen_bit_type(torch)

    def inputs(m: int, n: int, k: int) -> tuple[Any, Any]:
        return _normal(torch, dtype, m, k), _normal(torch, dtype, n, k).T

    shapes = [(m, *layer) for layer in _LAYERS for m in (1, 16, 128, 4096)]
    trials = [Trial(shape, dtype, partial(inputs, *shape), matmul, torch.mm) for shape in shapes]
    yield cost_table(torch, "`matmul`", trials)


def random_shapes(seed: int = 100, count: int = 100) -> list[Shape]:
    """Each side is even on a logarithmic scale, and every fourth shape is one of decoding, with 1 to 64 rows.

    The cost model is never fitted to the benchmark's seed.
    """
    draw, shapes = random.Random(seed), list[Shape]()
    while len(shapes) < count:
        unit = draw.choice((8, 64, 128, 256))
        m, n, k = (tw.cdiv(int(2 ** draw.uniform(least, 14)), unit) * unit for least in (4, 9, 9))
        shape = round(2 ** draw.uniform(0, 6)) if len(shapes) % 4 == 0 else m, n, k
        if _flops(shape) < 1e12:
            shapes.append(shape)
    return shapes


def _fill_the_cache(shape: Shape) -> None:
    torch, (m, n, k) = torch_with_gpu(), shape
    dtype = sixteen_bit_type(torch)
    matmul(_normal(torch, dtype, m, k), _normal(torch, dtype, n, k).T)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def bench_random_shapes(torch: Any) -> Iterator[Table]:
    shapes = random_shapes()
    with workers_for(torch, shapes) as workers:
        for built in [worker.submit(_fill_the_cache, shape) for shape, worker in workers.items()]:
            built.result()
    lines = [measure_matmul(torch, shape, sixteen_bit_type(torch)) for shape in shapes]
    lines.sort(key=lambda line: getattr(line, "ratio", 0))
    yield table_of("Shapes drawn at random, the slowest first", "cuBLAS", lines, "`matmul`, random shapes")


def _normal(torch: Any, dtype: str, *shape: int) -> Any:
    return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")


def _flops(shape: Shape) -> int:
    return 2 * shape[0] * shape[1] * shape[2]


@contextmanager
def _torch_precision(torch: Any, precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def measure_matmul(
    torch: Any, shape: Shape, dtype: str, target: str | None = None, *, transposed: bool = True, precision: str = "ieee"
) -> Line:
    """`x @ w.T`, or `x @ w`, on normal random inputs."""
    m, n, k = shape
    rounding = 2**-9 if precision == "tf32" else torch.finfo(getattr(torch, dtype)).eps
    in_the_sum = k**0.5 * 2.0 ** (-52 if dtype == "float64" else -23)
    with tw.target(target) if target else nullcontext(), _torch_precision(torch, precision):
        return compare(
            torch,
            shape,
            {"tf32": "tf32", "split": "float32, split"}.get(precision, dtype) + (f", {target}" if target else ""),
            inputs=lambda: (
                _normal(torch, dtype, m, k),
                _normal(torch, dtype, n, k).T if transposed else _normal(torch, dtype, k, n),
            ),
            ours=lambda a, b: matmul(a, b, precision=precision),
            rival=torch.mm,
            exact=lambda a, b: a.double() @ b.double(),
            allowed_error=rounding + in_the_sum,
            flops=_flops(shape),
        )


def _measure_int8(torch: Any, shape: Shape) -> Line:
    def integers(rows: int) -> Any:
        return torch.randint(-128, 128, (rows, shape[2]), dtype=torch.int8, device="cuda")

    return compare(
        torch,
        shape,
        "int8",
        inputs=lambda: (integers(shape[0]), integers(shape[1]).T),
        ours=matmul,
        rival=torch._int_mm,
        exact=lambda a, b: a.double() @ b.double(),
        allowed_error=0,
        flops=_flops(shape),
    )


def _measure_layer(torch: Any, shape: Shape, dtype: str) -> Line:
    """Against torch's two kernels. cuBLAS's own fused gelu is the tanh approximation."""
    (m, n, k), gelu = shape, torch.nn.functional.gelu
    return compare(
        torch,
        shape,
        f"{dtype}, bias + gelu",
        inputs=lambda: (_normal(torch, dtype, m, k), _normal(torch, dtype, n, k).T / k**0.5, _normal(torch, dtype, n)),
        ours=lambda a, b, bias: matmul(a, b, bias=bias, activation="gelu"),
        rival=lambda a, b, bias: gelu(torch.addmm(bias, a, b)),
        exact=lambda a, b, bias: gelu(a.double() @ b.double() + bias),
        allowed_error=torch.finfo(getattr(torch, dtype)).eps,
        flops=_flops(shape),
    )


_FIRST_CALL = """
import time, torch
x = torch.randn(4096, 4096, dtype=torch.{dtype}, device="cuda")
torch.cuda.synchronize()
from tilewright import ops
start = time.perf_counter()
ops.matmul(x, x.T)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def measure_host(torch: Any, dtype: str) -> dict[str, float]:
    """Seconds for a repeated eager call, and for a new process's first."""
    x = torch.randn(128, 128, dtype=getattr(torch, dtype), device="cuda")
    ours, theirs = host_seconds(torch, [lambda: matmul(x, x), lambda: torch.mm(x, x)])
    result = {"repeated call": ours, "repeated torch.mm": theirs}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TILEWRIGHT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for name in ("first call, empty cache", "first call, full cache"):
            command = [sys.executable, "-c", _FIRST_CALL.format(dtype=dtype)]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            if done.returncode:
                raise CudaError("Timing a first call failed.", done.stderr)
            result[name] = float(done.stdout)
    return result


BENCHMARKS = {
    "matmul": bench_matmul,
    "random_shapes": bench_random_shapes,
    "ladder": bench_ladder,
    "split_precision": bench_split_precision,
    "batch_invariant_matmul": bench_batch_invariant,
}
