"""Kernels that are built ahead of time or in the background, against a stand-in driver and on the GPU."""

import pickle
import sys
import time

import numpy as np
import pytest
import torch
from foreign import CUDA, Foreign
from typer.testing import CliRunner

import tilewright as tw
from tilewright import ops
from tilewright.cli import app
from tilewright.cuda import cache
from tilewright.cuda.driver import Device
from tilewright.harness.families import by_op
from tilewright.harness.precompiling import _rehearse
from tilewright.harness.rehearsing import Usage
from tilewright.kernels.common.repack import convert_rows
from tilewright.kernels.gemm.activations import ACTIVATIONS, activate
from tilewright.runtime import kernel
from tilewright.runtime.builds import background, stored
from tilewright.runtime.places import Rehearsal, choosing
from tilewright.runtime.planning.running import run_planned


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """With an empty cache. It lists the kernels that this process traces."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    for each in (activate, convert_rows):
        monkeypatch.setattr(each, "_specialisations", {})
    names, trace = [], kernel.trace_kernel
    monkeypatch.setattr(kernel, "trace_kernel", lambda *given: names.append(given[2]().name) or trace(*given))
    return names


def on_gpu(*shape):
    return Foreign(np.zeros(shape, np.float16), CUDA)


def test_a_precompiled_op_is_neither_traced_nor_compiled(install, traced):
    arguments = ["precompile", "softmax", "--target", "sm_80", "--dtype", "f16", "--width", "320"]
    assert "Built 1 new kernel in" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert ops.precompile("softmax", "f16", target=80, widths=[320], progress=False) == 0
    gpus = install()
    for rows in (1, 7, 5000):
        ops.softmax(on_gpu(rows, 320), -1)
    assert (len(gpus.launches), traced) == (3, [])


@pytest.mark.parametrize("name", by_op("rehearsal", "REHEARSALS"))
@pytest.mark.thinned
def test_a_rehearsal_finds_the_kernels_for_other_sizes_too(name, monkeypatch):
    def builds():
        with choosing(rehearsal := Rehearsal(Device(0, "", 90, 132, 2**18, None))), torch.inference_mode():
            _rehearse(calls, Usage(tw.bfloat16, [64], [256], trains=True))
        return pickle.loads(pickle.dumps(rehearsal.builds)).keys()

    calls = by_op("rehearsal", "REHEARSALS")[name]
    usual = builds()
    monkeypatch.setattr(sys.modules[getattr(calls, "func", calls).__module__], "TOKENS", (7, 100, 1001, 3000), False)
    assert set() < builds() <= usual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ops": "gemm"}, "There is no op 'gemm'"),
        ({"dtypes": "int8"}, "softmax takes .* is int8"),
        ({"widths": 4096}, "widths is a list of whole numbers"),
        ({"head_sizes": [0]}, "head_sizes is a list of whole numbers above 0"),
        ({"target": "sm_1"}, "not a target"),
    ],
)
def test_precompile_names_a_bad_argument(arguments, message):
    with pytest.raises(tw.Error, match=message):
        ops.precompile(**{"ops": "softmax", "target": "sm_80", "progress": False} | arguments)


def test_precompile_refuses_a_cache_that_it_cannot_write(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(tw.Error, match="cannot be written"):
        ops.precompile("softmax", target="sm_80")


def test_a_users_function_is_never_found_by_its_name():
    assert stored.path_for(activate, {"function": ACTIVATIONS["relu"].function})
    assert not stored.path_for(activate, {"function": on_gpu})
    assert stored.path_for(activate, {"a": 1}) != stored.path_for(activate, {"a": 1.0})


def test_a_stored_kernel_cannot_run_code(tmp_path):
    cache.write(tmp_path / "entry", pickle.dumps(print))
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        stored.read(tmp_path / "entry")


def plan_copy(plan, given):
    """Its best kernel has 2 warps for 2 rows, and else 8. Its stand-in has 4."""
    x = given["x"]
    out = plan.result(x.shape, x.dtype)
    warps = 2 if x.shape[0] == 2 else 8
    plan.prefer(
        lambda: plan.launch(convert_rows, x, out, warps=warps), lambda: plan.launch(convert_rows, x, out, warps=4)
    )


@pytest.fixture
def warps_for(install, traced, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BUILD_JOBS", "1")
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    gpus, warps = install(), []
    gpus.on_launch = lambda config: warps.append(config.blockDimX // 32)

    def call(x):
        run_planned("copy", plan_copy, {"x": x})
        return warps[-1]

    call.gpus = gpus
    return call


def test_a_stand_in_serves_until_the_best_kernel_is_built(warps_for, traced):
    before = set(background._running)
    assert (warps_for(on_gpu(2, 64)), set(background._running) - before) == (2, set())
    assert warps_for(on_gpu(3, 64)) == 4
    rows, deadline = 4, time.time() + 60
    while warps_for(on_gpu(rows := rows + 1, 64)) == 4 and time.time() < deadline:
        time.sleep(0.05)
    assert (warps_for(on_gpu(3, 64)), len(traced)) == (8, 2)


def test_a_graph_gets_the_best_kernel(warps_for):
    assert [warps_for(on_gpu(rows, 64)) for rows in (2, 3)] == [2, 4]
    warps_for.gpus.capturing = True
    assert warps_for(on_gpu(4, 64)) == 8


def test_a_loop_that_repeats_one_call_gets_the_best_kernel(warps_for):
    warps_for(on_gpu(2, 64))
    x = on_gpu(3, 64)
    assert [warps_for(x) for _ in range(3)][::2] == [4, 8]


def test_a_build_that_fails_in_the_background_is_done_in_the_caller(warps_for, traced, monkeypatch):
    monkeypatch.setattr(background, "_WORKER", "raise SystemExit(1)")
    warps_for(on_gpu(2, 64))
    warps_for(on_gpu(3, 64))
    for process in list(background._running.values()):
        process.wait()
    assert (warps_for(on_gpu(4, 64)), len(traced)) == (8, 3)


@pytest.mark.parametrize("program", [None, "/bin/sh", "/missing/python"])
def test_where_no_process_can_start_the_caller_builds(warps_for, monkeypatch, program):
    monkeypatch.setattr("sys.executable", program)
    assert [warps_for(on_gpu(rows, 64)) for rows in (2, 3)] == [2, 8]


def test_builds_that_nobody_asks_after_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BUILD_JOBS", "1")
    files, deadline = [tmp_path / name for name in "abc"], time.time() + 60
    background.submit({file: file.touch for file in files})
    while not all(file.exists() for file in files) and time.time() < deadline:
        time.sleep(0.02)
    assert sorted(tmp_path.iterdir()) == files


def test_no_stand_in_runs_with_no_jobs(warps_for, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BUILD_JOBS", "0")
    assert [warps_for(on_gpu(rows, 64)) for rows in (2, 3)] == [2, 8]
    monkeypatch.setenv("TILEWRIGHT_BUILD_JOBS", "many")
    with pytest.raises(tw.Error, match="TILEWRIGHT_BUILD_JOBS is a whole number"):
        background.most_jobs()


@pytest.mark.gpu
def test_a_products_bits_do_not_depend_on_what_is_built(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_BUILD_JOBS", "8")
    x, w, bias = (torch.randn(shape, device="cuda").half() for shape in ((5000, 4096), (3072, 4096), (3072,)))
    sizes = 1, 7, 60, 200, 333, 700, 1100, 2900, 5000

    def product(m):
        return ops.matmul(x[:m], w.T, bias=bias, activation="silu", out_dtype=torch.float32)

    for m, early in zip(sizes, [product(m) for m in sizes], strict=True):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            best = product(m)
        graph.replay()
        assert torch.equal(early, best)
