"""`tilewright bench` runs on a pretended GPU, and tools/performance_page.py turns its file into pages.

The tensors are torch's meta ones, so the shapes are the real ones and nothing is computed. The times are random.
"""

import json
import random
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import (
    app,
    attention_rivals,
    bench,
    bench_attention,
    bench_ladder,
    bench_linear_attention,
    bench_matmul,
    bench_setting,
    bench_syrk,
    comparisons,
    timing,
)
from tilewright.cli.skipping import Skipped
from tilewright.cuda import driver
from tilewright.kernels import ladder
from tilewright.runtime.kernel import Kernel

ROOT = Path(__file__).parents[1]
tool = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "performance_page.py")))


class OnDevice(TorchFunctionMode):
    """Stands that device in for the GPU. A meta tensor has no value, so every error is a small number."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.__float__ and args[0].is_meta:
            return 1e-16
        return function(*args, **kwargs | ({"device": self.device} if kwargs.get("device") == "cuda" else {}))


def pretend_gpu(patch, capability=90):
    draw = random.Random(0)
    event = SimpleNamespace(record=list, synchronize=list, elapsed_time=lambda _: draw.uniform(2, 4))
    for name, value in {
        "Event": lambda **_: event,
        "CUDAGraph": lambda: SimpleNamespace(replay=list),
        "graph": nullcontext,
        "_sleep": abs,
        "get_device_properties": lambda: SimpleNamespace(L2_cache_size=1, uuid="b"),
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats"), list),
        **dict.fromkeys(("current_device", "memory_allocated"), int),
        "max_memory_allocated": lambda: 2**30,
    }.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(driver, "device", lambda _: driver.Device(0, "Pretended GPU", capability, 132, 2**18, None))
    patch.setattr(driver, "version", lambda: (13, 1))
    patch.setattr(timing, "time", SimpleNamespace(sleep=abs, perf_counter=timing.time.perf_counter))
    patch.setattr(bench, "torch_with_gpu", lambda: torch)
    patch.setattr(bench_setting, "_QUERY", ("printf", "GPU-a, 580.1, 350.00 W\\nGPU-b, 580.1, 700.00 W\\n"))


@contextmanager
def in_this_process(_, jobs):
    def submit(function, *arguments):
        return SimpleNamespace(result=partial(function, *arguments))

    yield dict.fromkeys(jobs, SimpleNamespace(submit=submit))


def pretend_the_rest(patch):
    """What meta tensors cannot do, or do slowly."""
    patch.setattr(Kernel, "__call__", lambda *_, **__: None)
    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr(torch.compiler, "reset", list)
    patch.setattr(timing, "_HOST_CALLS", 1)
    patch.setattr(comparisons, "check_error", lambda *_: None)  # int8 allows none
    patch.setattr(
        bench_matmul, "subprocess", SimpleNamespace(run=lambda *_, **__: subprocess.CompletedProcess((), 0, "1"))
    )
    patch.setattr(bench_syrk, "lower_syrk", lambda _, a, c: c)
    patch.setattr(bench_attention, "torch_with_gpu", lambda: torch)
    patch.setattr(bench_attention, "workers_for", in_this_process)
    patch.setattr(attention_rivals, "exact", lambda _, q, k, v, d_out, is_causal: [d_out, q, k, v])
    patch.setattr(attention_rivals, "decoders", lambda _, q, k, v: {"cuDNN": list} if len(q) > 1 else {})
    patch.setattr(bench_linear_attention, "recurrence", lambda q, *_: [q])
    rival = SimpleNamespace(chunk_simple_gla=lambda q, k, v, g, scale: [q * k * v * g[..., None]])
    patch.setitem(sys.modules, "fla.ops.simple_gla", rival)


def run_bench(file, *arguments):
    CliRunner().invoke(app, ["bench", *arguments, "--json", str(file)], catch_exceptions=False)
    return json.loads(file.read_text())


def whole_run(folder, capability=90):
    with pytest.MonkeyPatch.context() as patch, OnDevice("meta"):
        pretend_gpu(patch, capability)
        pretend_the_rest(patch)
        return run_bench(folder / "figures.json")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return json.dumps(whole_run(tmp_path_factory.mktemp("bench")))


@pytest.fixture
def figures(recorded):
    return json.loads(recorded)


@pytest.fixture
def pages_from(tmp_path):
    for name in tool.PAGES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def pages_from(figures, *options):
        (tmp_path / "figures.json").write_text(json.dumps(figures))
        tool.main([str(tmp_path / "figures.json"), "--root", str(tmp_path), *options])
        return {Path(name).name: (tmp_path / name).read_text() for name in (*tool.PAGES, tool.PLOT)}

    return pages_from


def sections(page):
    return {match[2]: match[3].strip() for match in tool.MARKED.finditer(page)}


def test_only_the_marked_places_change_and_a_second_run_changes_nothing(figures, pages_from):
    pages = pages_from(figures)
    for name in tool.PAGES:
        before, after = (ROOT / name).read_text(), pages[Path(name).name]
        assert tool.MARKED.sub(r"\1\4", before) == tool.MARKED.sub(r"\1\4", after)
        assert all(text and "Not measured" not in text for text in sections(after).values())
        for table in re.findall(r"(?m)(?:^\|.*\n)+", after[after.index("<!-- figures") : after.rindex("<!-- end")]):
            assert len({row.count("|") for row in table.splitlines()}) == 1
    assert pages_from(figures) == pages
    assert "Pretended GPU (sm_90), 132 SMs, limited to 700 W" in pages["performance.md"]
    assert "580.1, for CUDA 13.1" in pages["performance.md"]
    assert sections(pages["gemm-ladder.md"])["ladder"] == sections(pages["performance.md"])["ladder"]


def with_ratios(figures):
    if isinstance(figures, dict) and figures.keys() & {"ratio", "of_compiled"}:
        yield figures
    elif isinstance(figures, dict | list):
        for each in figures.values() if isinstance(figures, dict) else figures:
            yield from with_ratios(each)


def test_every_line_of_the_benchmark_reaches_the_page(figures, pages_from):
    assert set(tool.OPS) == bench.OPS.keys() - {"distributed"}
    drawn = figures["matmul"]["random_shapes"]["lines"]
    lines = [line for line in with_ratios(figures) if line not in drawn and line.get("ratio", 1)]
    for number, line in enumerate(lines):
        line["ratio" if "ratio" in line else "of_compiled"] = 1000 + number
    for number, line in enumerate(drawn):
        line["ratio"] = 0.5 if number % 4 == 0 else 1.0
    page = pages_from(figures)["performance.md"]
    assert len(lines) > 120
    assert [line for number, line in enumerate(lines) if f"| {1000 + number}.0 |" not in page] == []
    assert "Over 40 shapes the mean ratio is 0.84, and the median 1.00; 10 are under 0.95, and 0 over 1.05." in page


def test_the_readme_and_the_plot_have_the_means(figures, pages_from):
    for line, ratio in zip(figures["syrk"]["full"]["lines"], (1, 4), strict=True):
        line["ratio"] = ratio
    pages = pages_from(figures)
    assert "| `syrk` | `a @ a.T` | 2 | 2.0 | 1.00 to 4.0 |" in pages["README.md"]
    assert sections(pages["README.md"])["headlines"].count("\n| `") == len(tool._HEADLINES)
    marks = list(ElementTree.fromstring(pages["performance.svg"]))
    ticks = {mark.text: mark.get("x") for mark in marks if mark.get("text-anchor") == "middle"}
    _, _, _, dots, bar = marks[[mark.text for mark in marks].index("syrk") :][:5]
    assert [dot.get("cx") for dot in dots] == [ticks["1"], ticks["4"]]
    assert bar.get("d").startswith(f"M{ticks['2']} ")


def test_what_was_skipped_is_on_the_page_with_its_reason(figures, pages_from):
    def skip(lines):
        lines[:] = [vars(Skipped(line["shape"], line["case"], "no memory. Free some.")) for line in lines]

    for path in ("ladder", "softmax", "attention/backward", "matmul/random_shapes", "syrk/full"):
        skip(tool.part(figures, f"{path}/lines"))
        tool.part(figures, path).pop("geometric_mean", None)
    figures["scaled_matmul"] = figures["attention"]["decoding"] = {"skipped": "no rival."}
    pages = pages_from(figures)
    found = sections(pages["performance.md"])
    assert all("no memory." in found[name] for name in ("ladder", "rows", "attention", "random shapes", "syrk"))
    assert "Free some" not in pages["performance.md"]
    assert found["decoding"] == "Not measured: no rival."
    assert found["fp8"].count("Not measured: no rival.") == 3
    assert "syrk" not in sections(pages["README.md"])["headlines"]


def test_a_partial_run_must_be_asked_for_and_leaves_no_old_figure(figures, pages_from):
    del figures["attention"]
    figures["matmul"] = {"failed": "OSError: /home/someone"}
    with pytest.raises(SystemExit, match=r"no figures for matmul, attention\. --partial"):
        pages_from(figures)
    found = sections(pages_from(figures, "--partial")["performance.md"])
    assert found["attention"] == "Not measured: it was not part of this run."
    assert found["host"] == "Not measured: its benchmark failed."


def test_bad_input_is_named(pages_from, tmp_path):
    with pytest.raises(SystemExit, match="not written by"):
        pages_from({"cases": []})
    with pytest.raises(SystemExit, match="cannot be read as JSON"):
        tool.main([str(ROOT / "README.md")])
    with pytest.raises(SystemExit, match=r"has no docs/performance\.md"):
        tool.main(["figures.json", "--root", str(tmp_path / "docs")])
    (tmp_path / "README.md").write_text("")
    with pytest.raises(SystemExit, match="differ in: headlines"):
        tool.rewritten({}, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [75, 86])
def test_a_run_on_an_older_gpu(capability, pages_from, tmp_path):
    found = sections(pages_from(whole_run(tmp_path, capability))["performance.md"])
    assert "torch has no fp8 product before sm_89." in found["fp8"]
    assert ("memory-efficient" in found["attention"]) == (capability == 75)


def test_a_run_keeps_what_it_measured_past_a_failure_and_up_to_an_interruption(monkeypatch, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(bench_setting, "_QUERY", ["no-such-program"])
    ops = {"first": lambda _: {"ratio": 1}, "broken": lambda _: 1 / 0, "third": lambda _: {"ratio": 3}}
    monkeypatch.setattr(bench, "OPS", ops)
    with pytest.raises(tw.Error, match="failed for broken"):
        run_bench(tmp_path / "whole.json")
    ops["last"] = interrupt
    figures = run_bench(tmp_path / "cut.json")
    assert figures == json.loads((tmp_path / "whole.json").read_text())
    assert [figures[op] for op in ("broken", "third")] == [
        {"failed": "ZeroDivisionError: division by zero"},
        {"ratio": 3},
    ]
    assert "driver" not in figures


def test_all_rivals_warm_up_alike_and_untimed(monkeypatch):
    pretend_gpu(monkeypatch)
    times = iter([9000.0] * 2 * 15 + [2000.0, 1000.0])
    event = SimpleNamespace(record=list, synchronize=list, elapsed_time=lambda _: next(times))
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    fresh = runpy.run_path(timing.__file__)["device_seconds"]
    assert fresh(torch, [abs, abs], 1, rounds=1, rest_seconds=0) == [2, 1]


def test_the_gpu_is_held_until_a_turn_is_queued(monkeypatch):
    pretend_gpu(monkeypatch)
    queued = []
    event = SimpleNamespace(record=lambda: queued.append("event"), synchronize=list, elapsed_time=lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: queued.append("hold"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: queued.append("graph")))
    timing.device_seconds(torch, [abs], 1, line_up=lambda: queued.append("line up"))
    assert queued[-5:] == ["hold", "line up", "event", "graph", "event"]


@pytest.mark.parametrize(
    ("target", "rungs", "lacking"),
    [
        ("sm_80", {"4", "5", "7a"}, {"4": "sm_80 does not have", "7a": "sm_80 does not have clusters"}),
        pytest.param("sm_90", None, {}, marks=pytest.mark.exhaustive),
        pytest.param("sm_120", None, {}, marks=pytest.mark.exhaustive),
        pytest.param("sm_100", None, {}, marks=pytest.mark.exhaustive),
        pytest.param(
            "sm_75", None, {"3": "shared memory", "4": "mbarriers", "7a": "clusters"}, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_ladders_benchmark_checks_each_rung_or_says_what_is_lacking(monkeypatch, tmp_path, target, rungs, lacking):
    pretend_gpu(monkeypatch, int(target[3:]))
    chosen = {name: rung for name, rung in ladder.RUNGS.items() if not rungs or name.split(".")[0] in rungs}
    monkeypatch.setattr(bench_ladder, "RUNGS", chosen)
    monkeypatch.setattr(bench_ladder, "SHAPE", (40, 24, 72))
    monkeypatch.setattr(comparisons, "device_seconds", lambda *_: [2e-12, 1e-12])
    with OnDevice("cpu"), tw.simulate(target):
        lines = run_bench(tmp_path / "figures.json", "ladder")["ladder"]["lines"]
    assert [line["case"] for line in lines] == list(chosen)
    for line in lines:
        if reason := lacking.get(line["case"].split(".")[0]):
            assert reason in line["skipped"]
        else:
            assert (line["tflops"], line["ratio"]) == pytest.approx((40 * 24 * 72, 0.5))
            assert line["error"] == pytest.approx(line["rival_error"], rel=0.05)
