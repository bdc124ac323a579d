import ctypes
import threading

import numpy as np
import pytest
import torch
from foreign import CUDA, Foreign
from machines import random

import tilewright as tw
from tilewright.cuda import driver, nvrtc


@tw.kernel
def add_to(total, x, *, rows=16, padding=1):
    assert rows % 8 == 0, "rows come in eights"
    tw.shared((padding, 256), tw.float32)[0, 0] = 0.0
    for place in tw.tasks(x.grid(rows, 32)):
        tile = total.tile((rows, 32), place)
        tw.store(tile, tw.load(tile) + tw.load(x.tile((rows, 32), place)))


CONFIGS = [{"padding": 1000}, {"warps": 4}, {"rows": 12}, {"warps": 2, "rows": 32}, {"warps": 1}]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    add_to._replays.clear()
    add_to._launchers.clear()


@pytest.fixture
def gpus(install):
    """Two warps are the fastest. Each launch adds 1 to the first element of its first tensor, and notes what it was."""
    gpus = install()
    gpus.seen = []

    def on_launch(config):
        first = ctypes.c_float.from_address(gpus.address_in_parameter(0))
        gpus.seen.append((config.blockDimX // 32, first.value))
        gpus.clock += {1: 3.0, 2: 1.0, 4: 1.25}[config.blockDimX // 32]
        first.value += 1

    gpus.on_launch = on_launch
    return gpus


def on_gpu(rows=64):
    return Foreign(np.full((rows, 32), 7, np.float32), CUDA), Foreign(np.ones((rows, 32), np.float32), CUDA)


def test_it_times_on_copies_and_then_runs_the_fastest_once(gpus, capsys):
    total, x = on_gpu()
    tw.autotune(CONFIGS)(add_to)(total, x)
    assert total.array[0, 0] == 8
    assert {first for _, first in gpus.seen} == {7}
    assert gpus.seen[-1] == (2, 7)
    runs = [warps for warps, _ in gpus.seen]
    assert runs.count(1) < runs.count(4)  # a hopeless one is dropped
    summary = "add_to: {'warps': 2, 'rows': 32} takes 1,000.0 us, the fastest of 3 timed, and 2 skipped."
    assert summary in capsys.readouterr().err


def test_the_trials_say_why_each_was_skipped(gpus, capsys):
    total, x = on_gpu()
    trials = tw.autotune(CONFIGS, progress=False)(add_to).tune(total, x)
    assert [CONFIGS.index(trial.config) for trial in trials] == [3, 1, 4, 0, 2]
    assert [trial.seconds for trial in trials] == [1e-3, 1.25e-3, 3e-3, None, None]
    assert "bytes of shared memory" in trials[3].skipped
    assert trials[4].skipped == "rows come in eights"
    assert (total.array == 7).all()
    assert capsys.readouterr() == ("", "")


def test_a_choice_is_remembered_by_gpu_and_by_size(gpus):
    def launches(rows, **options):
        gpus.seen.clear()
        tw.autotune(CONFIGS[3:], progress=False, **options)(add_to)(*on_gpu(rows))
        return len(gpus.seen)

    assert launches(64) > 1
    assert [launches(64), launches(33)] == [1, 1]
    assert launches(65) > 1
    by_width = {"key": lambda total, x: x.shape[1]}
    assert launches(64, **by_width) > 1
    assert launches(1000, **by_width) == 1
    gpus.attributes["COUNT"] = 20
    driver.device.cache_clear()
    assert launches(64) > 1


def test_a_choice_that_no_longer_fits_is_made_anew(gpus):
    room = [1]

    @tw.autotune([{"warps": 4}, {"warps": 2}], progress=False)
    @tw.kernel
    def mark(out, count, *, depth=1):
        if tw.warp_count() == 2:
            tw.shared((depth * room[0], 256), tw.float32)[0, 0] = 0.0
        out[0, 0] = 1.0 * count

    out, _ = on_gpu()
    assert mark.config(out, 1) == {"warps": 2}
    assert mark.config(out, 1, depth=1000) == {"warps": 4}
    gpus.seen.clear()
    assert (mark.config(out, 1), gpus.seen) == ({"warps": 2}, [])
    mark.config(out, 10**6)
    assert gpus.seen
    room[0] = 1000
    assert mark.config(out, 1) == {"warps": 4}


def test_a_grid_rules_out_clusters_that_do_not_divide_it():
    tuned = tw.autotune([{"cluster": 2}, {"cluster": 1}])(add_to)
    with tw.simulate("sm_90"):
        assert tuned.config(X, X, grid=4) == {"cluster": 2}
        assert tuned.config(X, X, grid=lambda config: config["rows"] - config["warps"] - 9) == {"cluster": 1}


def test_tensors_that_overlap_still_do(gpus):
    x, distances = np.zeros((65, 32), np.float32), []
    count = len(add_to.build("sm_80", x, x).source.split("x_address")[0].split("total_")) - 1
    gpus.on_launch = lambda config: distances.append(gpus.address_in_parameter(count) - gpus.address_in_parameter(0))
    tw.autotune([{}], progress=False)(add_to).tune(Foreign(x[:-1], CUDA), Foreign(x[1:], CUDA))
    assert set(distances) == {128}
    assert x.ctypes.data not in {first for *_, first in gpus.launches}


def test_it_compiles_side_by_side(gpus, monkeypatch):
    both, compile_one = threading.Barrier(2, timeout=20), nvrtc._run_compiler
    monkeypatch.setattr(nvrtc, "_run_compiler", lambda *given: (both.wait(), compile_one(*given))[1])
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert tw.autotune(CONFIGS[3:], progress=False)(add_to).config(*on_gpu()) == CONFIGS[3]


def test_not_while_a_graph_is_captured(gpus):
    gpus.capturing = True
    with pytest.raises(tw.Error, match="Call it once before the capture"):
        tw.autotune(CONFIGS)(add_to)(*on_gpu())
    assert gpus.launches == []


def test_the_simulator_takes_the_first_that_fits_and_the_grid_may_follow():
    @tw.autotune([{"size": 2**16}, {"size": 32}, {"size": 64}])
    @tw.kernel
    def fill(out, *, size):
        staged = tw.shared(size, tw.int32)
        tw.store(staged, tw.full(size, size, tw.int32))
        tw.sync()
        tw.copy(out.tile(size, tw.block_index()), staged)

    out = np.zeros(100, np.int32)
    with tw.simulate("sm_80"):
        fill(out, grid=lambda config: tw.cdiv(100, config["size"]))
        with pytest.raises(tw.Error, match="tune needs a GPU"):
            fill.tune(out)
    assert (out == 32).all()


def test_inside_an_op_that_torch_traces():
    tuned = tw.autotune(CONFIGS)(add_to)

    @tw.op
    def plus(a, b):
        total = a.clone()
        tuned(total, b)
        return total

    a = torch.ones(20, 32)
    assert plus(a.to("meta"), a.to("meta")).shape == a.shape
    with tw.simulate("sm_80"):
        assert (plus(a, a) == 2).all()


X = random((16, 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.autotune([]), "at least one configuration"),
        (lambda: tw.autotune({"rows": [8, 16]}), "a list of dicts"),
        (lambda: tw.autotune(add_to), "a list of dicts"),
        (lambda: tw.autotune([{}], key=["rows"]), "key is a function"),
        (lambda: tw.autotune([{}])(lambda x: None), "It stands above @tw.kernel"),
        (lambda: tw.autotune([{"row": 8}])(add_to), "no keyword-only parameter `row`"),
        (lambda: tw.autotune([{"rows": {8}}])(add_to), "must be hashable"),
        (lambda: tw.autotune(CONFIGS)(add_to)(X, X, rows=8), "`rows` is tuned"),
        (lambda: tw.autotune(CONFIGS[:3:2])(add_to)(X, X), "(?s)No configuration .*shared memory.*in eights"),
        (lambda: tw.autotune([{"warps": 1}, {"warps": 2}])(add_to)(X[0], X[0]), r"^test_autotune.py:\d+: "),
    ],
)
def test_what_is_refused(call, message):
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_on_a_gpu(library):
    arrays = pytest.importorskip(library)
    total, x = (
        arrays.ones((8192, 2048), dtype=arrays.float32, **{"device": "cuda"} if arrays is torch else {})
        for _ in range(2)
    )
    tuned = tw.autotune([{"padding": 1000}, {"rows": 8, "warps": 1, "padding": 90}, {"rows": 64}])(add_to)
    tuned(total, x)
    tuned(total, total)
    assert bool((total == 4).all())
    assert bool((x == 1).all())
    trials = tuned.tune(total, x)
    assert [trial.seconds is None for trial in trials] == [False, False, True]
    assert tuned.config(total, x) == trials[0].config
    assert bool((total == 4).all())


@pytest.mark.gpu
def test_a_tuned_kernel_replays_in_a_graph():
    total, x, graph = torch.zeros(99, 64, device="cuda"), torch.ones(99, 64, device="cuda"), torch.cuda.CUDAGraph()
    tuned = tw.autotune(CONFIGS)(add_to)
    tuned(total, x)
    with torch.cuda.graph(graph):
        tuned(total, x)
    graph.replay()
    assert (total == 2).all()
