"""A hundred requests of random lengths in a new process: the host's time, with an empty cache and a full one."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from tilewright import ops
from tilewright.errors import CudaError
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.tables import Table
from tilewright.harness.timing import check_error

_REQUESTS, _FIRST, _MOST_TOKENS = 100, 10, 8192
_WEIGHTS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # of a layer of Llama-3.1-8B
_HEADS, _KEY_HEADS, _HEAD_SIZE = 32, 8, 128
_HEADINGS = "Lengths", "Cache", "Host, in all", "After the tenth", "Longest after the tenth", "With the GPU's time"


def lengths(scale: str) -> list[int]:
    draw = random.Random(0)
    if scale == "even":
        return [draw.randint(1, _MOST_TOKENS) for _ in range(_REQUESTS)]
    return [round(_MOST_TOKENS ** draw.random()) for _ in range(_REQUESTS)]


def serve(dtype_name: str, scale: str) -> None:
    """In the new process. Prints each request's seconds, a sum of its results' bits, and the worst error."""
    import torch

    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, dtype_name), device="cuda")

    torch.manual_seed(0)
    weights = [normal(n, k).T / k**0.5 for n, k in _WEIGHTS]
    inputs = [normal(_MOST_TOKENS, k) for _, k in _WEIGHTS]
    heads = [normal(1, _MOST_TOKENS, count, _HEAD_SIZE).transpose(1, 2) for count in (_HEADS, _KEY_HEADS, _KEY_HEADS)]
    torch.empty(2**31, dtype=torch.uint8, device="cuda")  # so that torch's allocator need not ask the driver later
    host, whole, bits, last_rows = [], [], [], []
    for tokens in lengths(scale):
        rows, (q, k, v) = [x[:tokens] for x in inputs], (x[:, :, :tokens] for x in heads)
        torch.cuda.synchronize()
        start = time.perf_counter()
        results = [ops.matmul(x, w) for x, w in zip(rows, weights, strict=True)]
        results.append(ops.attention(q, k, v, is_causal=True, enable_gqa=True))
        host.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        whole.append(time.perf_counter() - start)
        bits.append([int(x.view(torch.int32).sum(dtype=torch.int32)) for x in results])
        last_rows.append([x[..., -1:, :].clone() for x in results])
    # Only now, since the time that it takes would be a gift to the builds in the background.
    errors, wide = [], [w.float() for w in weights]
    for tokens, found in zip(lengths(scale), last_rows, strict=True):
        exact = [x[tokens - 1 : tokens].float() @ w for x, w in zip(inputs, wide, strict=True)]
        q, k, v = (x[:, :, :tokens].float() for x in heads)
        exact.append(torch.nn.functional.scaled_dot_product_attention(q[:, :, -1:], k, v, enable_gqa=True))
        errors += [(ours - right).norm() / right.norm() for ours, right in zip(found, exact, strict=True)]
    print(json.dumps({"host": host, "whole": whole, "bits": bits, "error": float(torch.stack(errors).max())}))


def _in_a_new_process(cache: str, code: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "TILEWRIGHT_BUILD_JOBS"}
    environment |= {"TILEWRIGHT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CudaError("A process of the benchmark failed.", done.stderr)
    return done.stdout


def bench_requests(torch: Any) -> Iterator[Table]:
    dtype, rows = sixteen_bit_type(torch), []

    def served(scale: str, name: str, cache: str) -> Any:
        run = json.loads(_in_a_new_process(cache, f"from {__name__} import serve; serve({dtype!r}, {scale!r})"))
        check_error(run["error"], torch.finfo(getattr(torch, dtype)).eps, "A request's result")
        seconds = sum(run["host"]), sum(later := run["host"][_FIRST:]), max(later), sum(run["whole"])
        rows.append([scale, name, *(f"{each:.2f} s" for each in seconds)])
        return run["bits"]

    with tempfile.TemporaryDirectory() as full:
        start, call = time.perf_counter(), f"precompile(['matmul', 'attention'], {dtype!r}, head_sizes=[{_HEAD_SIZE}])"
        count = _in_a_new_process(full, f"from tilewright.ops import precompile; print({call})").strip()
        filling = f"`precompile` filled the cache with {count} kernels in {time.perf_counter() - start:.0f} s."
        for scale in ("even", "logarithmic"):
            with tempfile.TemporaryDirectory() as empty:
                if served(scale, "empty", empty) != served(scale, "full", full):
                    raise CudaError("Some results differ between an empty cache and a full one.")
    notes = (
        f"{filling} The host has {len(os.sched_getaffinity(0))} cores. Each result had the same bits with both caches."
    )
    yield Table(f"{_REQUESTS} requests of 1 to {_MOST_TOKENS:,} tokens", _HEADINGS, rows, [notes])
