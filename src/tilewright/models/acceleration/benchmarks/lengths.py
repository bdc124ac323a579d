"""Fifty steps of random lengths in a new process with empty caches, so that every compiler's time counts."""

import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tilewright.errors import CudaError
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Ratios, Table, ratio_text
from tilewright.harness.timing import check_error
from tilewright.models.acceleration.benchmarks import contenders
from tilewright.models.acceleration.benchmarks.contenders import LIGER, LLAMA, OURS, STOCK
from tilewright.models.batches import LENGTH, ROWS, seconds_of

_STEPS, _SHORTEST = 50, 256
_ALLOWED = 0.01  # between two losses
_HEADINGS = "With", "In all", "The first step", "The longest of the others", "Ratio"


def train(torch: Any, name: str, stock: Any, lengths: list[int]) -> dict[str, list[float]]:
    """The first step's time includes changing the model."""
    tokens = torch.randint(stock.config.vocab_size, (ROWS, max(lengths)), device="cuda")
    torch.cuda.synchronize()
    start, seconds, losses = time.perf_counter(), [], []
    contender = contenders.contender(torch, name, stock)
    changing = time.perf_counter() - start
    for length in lengths:
        batch = dict.fromkeys(("input_ids", "labels"), tokens[:, :length].contiguous())
        seconds.append(seconds_of(torch, lambda: losses.append(contender.step(batch))))
    return {"seconds": [changing + seconds[0], *seconds[1:]], "losses": list(map(float, losses))}


def main(name: str, dtype: str) -> None:
    """In the new process. It gets ready beside the others, and then waits for its turn."""
    torch, draw = importlib.import_module("torch"), random.Random(0)
    patcher = "liger_kernel.transformers.monkey_patch" if name == LIGER else "tilewright.models.acceleration.choosing"
    importlib.import_module(patcher)  # neither side's imports are timed
    stock = contenders.stock_model(torch, LLAMA, getattr(torch, dtype))
    print("ready", flush=True)
    if sys.stdin.readline():
        print(json.dumps(train(torch, name, stock, [draw.randint(_SHORTEST, LENGTH) for _ in range(_STEPS)])))


def in_new_processes(names: list[str], dtype: str) -> list[dict[str, list[float]]]:
    environment = {name: value for name, value in os.environ.items() if name != "TILEWRIGHT_BUILD_JOBS"}
    with ExitStack() as stack:
        processes = []
        for name in names:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            caches = {"TILEWRIGHT_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
            command = [sys.executable, "-c", f"from {__name__} import main; main({name!r}, {dtype!r})"]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment | caches, **pipes)))
        if not all("ready\n" in (each.stdout or ()) for each in processes):
            raise CudaError("A process of the benchmark could not build its model; its error is above.")
        printed = [each.communicate("go\n")[0] for each in processes]
    if any(each.returncode for each in processes):
        raise CudaError("A process of the benchmark failed; its error is above.")
    return [json.loads(each.splitlines()[-1]) for each in printed]


def bench_lengths(torch: Any) -> Iterator[Table | Skipped]:
    names = [OURS, LIGER if contenders.has_liger() else STOCK]
    if LIGER not in names:
        yield Skipped((), "Liger on random lengths", "it is not installed. Run: pip install liger-kernel")
    torch.cuda.empty_cache()
    runs = in_new_processes(names, sixteen_bit_type(torch))
    for ours, theirs in zip(*(run["losses"] for run in runs), strict=True):
        check_error(abs(ours / theirs - 1), _ALLOWED, "A step's loss")
    times = [(sum(run["seconds"]), run["seconds"][0], max(run["seconds"][1:])) for run in runs]
    ratios = [times[1][0] / total for total, _, _ in times]
    rows = [
        [name, *(f"{each:.2f} s" for each in seconds), ratio_text(ratio)]
        for name, seconds, ratio in zip(names, times, ratios, strict=True)
    ]
    title = f"{_STEPS} steps of Llama-3.2-1B on {ROWS} rows of {_SHORTEST} to {LENGTH} tokens, from empty caches"
    summary = Ratios(f"{OURS}: random lengths, with compiling", names[1], ratios[:1])
    yield Table(title, _HEADINGS, rows, [f"The host has {len(os.sched_getaffinity(0))} cores."], [summary])
