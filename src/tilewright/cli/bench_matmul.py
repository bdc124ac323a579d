"""matmul against cuBLAS: on the GPU, on the host, and at the first call."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright import ops
from tilewright.cli.timing import check_error, device_seconds, host_seconds
from tilewright.errors import CudaError

Shape = tuple[int, int, int]

LARGE_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 14336, 4096), (8192, 4096, 14336)]
OTHER_SHAPES = [
    (4096, 4096, 512),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (16, 8192, 8192),
    (128, 8192, 8192),
    (4000, 3000, 5000),
    (512, 512, 65536),
    (4096, 50257, 768),
]
_MOST_CALLS = 16


@dataclass(frozen=True)
class MatmulResult:
    shape: Shape
    dtype: str
    program: str
    tflops: float
    cublas_tflops: float
    ratio: float
    error: float
    cublas_error: float

    headings = ("m x n x k", "type", "program", "TFLOP/s", "cuBLAS", "ratio", "error", "cuBLAS's error")

    def cells(self) -> list[str]:
        speeds = f"{self.tflops:.0f}", f"{self.cublas_tflops:.0f}", f"{self.ratio:.3f}"
        errors = f"{self.error:.3e}", f"{self.cublas_error:.3e}"
        return [" x ".join(map(str, self.shape)), self.dtype, self.program, *speeds, *errors]


def measure_matmul(torch: Any, shape: Shape, dtype: str, target: str | None = None) -> MatmulResult:
    """`x @ w.T` on normal random inputs: checked, then timed over enough sets of inputs to miss the L2."""
    m, n, k = shape
    element = getattr(torch, dtype)
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    sets = min(max(tw.cdiv(3 * cache_bytes, (m + n) * k * element.itemsize), 2), _MOST_CALLS)
    inputs = [
        (torch.randn(m, k, dtype=element, device="cuda"), torch.randn(n, k, dtype=element, device="cuda").T)
        for _ in range(sets)
    ]

    def ours(call: int) -> Any:
        with tw.target(target) if target else nullcontext():
            return ops.matmul(*inputs[call % sets])

    def cublas(call: int) -> Any:
        return torch.mm(*inputs[call % sets])

    exact = inputs[0][0].double() @ inputs[0][1].double()
    error, cublas_error = (float((rival(0) - exact).norm() / exact.norm()) for rival in (ours, cublas))
    check_error(error, torch.finfo(element).eps, f"matmul at {shape}")
    del exact
    work = 2 * m * n * k
    seconds, cublas_seconds = device_seconds(torch, [ours, cublas], 4 if work > 5e11 else _MOST_CALLS)
    speeds = work / seconds / 1e12, work / cublas_seconds / 1e12, cublas_seconds / seconds
    return MatmulResult(shape, dtype, target or "native", *speeds, error, cublas_error)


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
    ours, theirs = host_seconds(torch, [lambda: ops.matmul(x, x), lambda: torch.mm(x, x)])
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
