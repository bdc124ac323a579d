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
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import performance_page as tool
import pytest
import torch
from places import ROOT
from torch.overrides import TorchFunctionMode
from transformers import LlamaForCausalLM  # noqa: F401 (it cannot be imported while the GPU is pretended)
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app, bench
from tilewright.cuda import driver
from tilewright.harness import comparisons, setting as bench_setting, timing, training
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Table
from tilewright.kernels.attention import benchmark as bench_attention, models_benchmark
from tilewright.kernels.gemm import benchmark as bench_matmul, ladder, ladder_benchmark
from tilewright.kernels.grouped_gemm import benchmark as bench_grouped
from tilewright.kernels.linear_attention import against_fla
from tilewright.kernels.moe import benchmark as bench_moe
from tilewright.kernels.syrk import benchmark as bench_syrk
from tilewright.models import batches, benchmark as bench_models
from tilewright.models.acceleration.benchmarks import contenders, curves, lengths, steps
from tilewright.models.decoder import benchmark as bench_decoder
from tilewright.runtime.kernel import Kernel
from tilewright.workloads import host_time, profiles, requests

TINY_LLAMA = bench_models.LLAMA | {
    "hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1,
    "num_hidden_layers": 1,
}  # fmt: skip


class OnDevice(TorchFunctionMode):
    """Stands that device in for the GPU. A meta tensor has no value, so every error is a small number."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.__float__ and args[0].is_meta:
            return 1e-16
        if function is torch.Tensor.__int__ and args[0].is_meta:
            return 1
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
    for name in ("_LEAD_SECONDS", "_TURN_SECONDS"):
        patch.setattr(training, name, 1e-9)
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
    served = json.dumps({"host": [0.1] * 100, "whole": [0.2] * 100, "bits": [], "error": 0})
    patch.setattr(requests, "_in_a_new_process", lambda _, code: served if "serve" in code else "7")
    for name in ("_CALLS", "_EARLIER_SIZES"):
        patch.setattr(host_time, name, 1)
    patch.setattr(bench_matmul, "torch_with_gpu", lambda: torch)
    patch.setattr(bench_matmul, "workers_for", in_this_process)
    patch.setattr(bench_matmul, "random_shapes", partial(bench_matmul.random_shapes, count=8))
    patch.setattr(bench_syrk, "lower_syrk", lambda _, a, c: c)
    patch.setattr(bench_attention, "torch_with_gpu", lambda: torch)
    patch.setattr(bench_attention, "workers_for", in_this_process)
    patch.setattr(bench_attention, "exact", lambda _, q, k, v, d_out, is_causal: [d_out, q, k, v])
    patch.setattr(models_benchmark, "exact", lambda _, q, k, v, d_out, *__: [d_out, q, k, v])
    patch.setattr(models_benchmark, "_flex", lambda *_: torch.nn.functional.scaled_dot_product_attention)
    patch.setattr(bench_attention, "decoders", lambda _, q, k, v: {"cuDNN": list} if len(q) > 1 else {})
    patch.setattr(against_fla, "_exact", lambda _: lambda q, k, v, g: q * k * v * g[..., None])
    patch.setattr(bench_grouped, "exact_grouped_matmul", lambda a, b, _: a @ b[0])
    patch.setattr(bench_moe, "exact_moe", lambda x, up, down, _, weights: x * (up.sum() + down.sum() + weights.sum()))
    patch.setattr(profiles, "profiled_seconds", lambda *_: 1e-3)
    patch.setattr(profiles, "early_matmul", torch.matmul)
    patch.setattr(profiles, "_PRODUCTS", 1)
    patch.setattr(profiles, "_ROUNDS", 1)
    patch.setattr(bench_models, "LLAMA", TINY_LLAMA)
    patch.setattr(bench_decoder, "MODELS", {})  # test_decoder_in_use.py runs it
    patch.setattr(bench_models, "_step", lambda *_: torch.empty(1, device="meta"))
    patch.setattr(bench_models, "seconds_of", lambda *_: 0.1)
    patch.setattr(contenders, "stock_model", lambda *_: SimpleNamespace(config=SimpleNamespace(vocab_size=8)))
    patch.setattr(contenders, "contender", lambda *_: contenders.Contender(None))
    patch.setattr(contenders, "build_kernels", lambda *_: None)
    patch.setattr(steps, "measured", lambda _, field, *__: dict.fromkeys(field, steps.Figures(0.1, 2**30, 0.01)))
    patch.setattr(lengths, "in_new_processes", lambda *_: [{"seconds": [2, 1], "losses": [1]}] * 2)
    patch.setattr(curves, "losses_of", lambda *_: [2.0, 1.0])
    rival = SimpleNamespace(chunk_simple_gla=lambda q, k, v, g, scale: [q * k * v * g[..., None]])
    patch.setitem(sys.modules, "fla.ops.simple_gla", rival)
    for name in "gated_delta_rule", "kda", "gla":
        patch.setitem(sys.modules, f"fla.ops.{name}", None)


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
    for name in (*tool.PAGES, tool.STORE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def pages_from(figures):
        (tmp_path / "run.json").write_text(json.dumps(figures))
        tool.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])
        return {Path(name).name: (tmp_path / name).read_text() for name in (*tool.PAGES, tool.PLOT)}

    return pages_from


def sections(page):
    return {match[2]: match[3].strip() for match in tool.MARKED.finditer(page)}


def test_the_pages_show_the_stored_figures():
    for name, text in tool.rewritten(tool.read_run(ROOT / tool.STORE), ROOT).items():
        assert (ROOT / name).read_text() == text, "run tools/performance_page.py"


def test_every_row_of_the_benchmark_stands_once(figures, pages_from):
    pages = pages_from(figures)
    rows = [row for op in figures.values() for table in op["tables"] for row in table["rows"] if row[0] != "mean"]
    lines = "".join(pages.values()).splitlines()
    assert len(rows) > 160
    assert [row for row in rows if lines.count(f"| {' | '.join(row)} |") != rows.count(row)] == []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", pages["performance.md"]):
        assert len({row.count("|") for row in table.splitlines()}) == 1
    assert pages_from(figures) == pages


def test_one_op_is_rewritten_alone_and_says_where_it_was_measured(figures, pages_from):
    before = (ROOT / "docs/performance.md").read_text()
    after = pages_from({"syrk": figures["syrk"]})["performance.md"]
    assert tool.MARKED.sub(r"\1\4", before) == tool.MARKED.sub(r"\1\4", after)
    assert [op for op, text in sections(after).items() if text != sections(before)[op]] == ["syrk"]
    assert "Pretended GPU (sm_90, 132 SMs, limited to 700 W), driver 580.1 for CUDA 13.1" in sections(after)["syrk"]


def test_a_new_op_gets_a_section_a_headline_and_a_row_of_the_plot(figures, pages_from):
    figures["syrk"]["tables"][0]["summary"] = [{"name": "`new`", "rival": "a & b", "ratios": [1, 4]}]
    pages = pages_from({"new": figures["syrk"]})
    assert "Both triangles" in sections(pages["performance.md"])["new"]
    assert "| `new` | a & b | 2 | 2.0 | 1.00 to 4.0 |" in pages["README.md"]
    marks = list(ElementTree.fromstring(pages["performance.svg"]))
    ticks = {mark.text: mark.get("x") for mark in marks if mark.get("text-anchor") == "middle"}
    _, _, _, dots, bar = marks[[mark.text for mark in marks].index("new") :][:5]
    assert [dot.get("cx") for dot in dots] == [ticks["1"], ticks["4"]]
    assert bar.get("d").startswith(f"M{ticks['2']} ")


def test_an_op_that_failed_or_was_skipped_keeps_its_figures(figures, pages_from, capsys):
    figures["syrk"]["tables"] = [asdict(Table("Skipped syrk: no memory."))]
    pages = pages_from({"syrk": figures["syrk"], "matmul": {"failed": "OSError"}})
    assert pages["performance.md"] == (ROOT / "docs/performance.md").read_text()
    assert capsys.readouterr().out.count("was not measured in this run") == 2


def test_bad_input_is_named(pages_from, tmp_path):
    with pytest.raises(SystemExit, match="not written by"):
        pages_from({"cases": []})
    with pytest.raises(SystemExit, match="cannot be read as JSON"):
        tool.main([str(ROOT / "README.md"), "--root", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"has no docs/performance\.md"):
        tool.main(["run.json", "--root", str(tmp_path / "docs")])


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [75, 86])
def test_a_run_on_an_older_gpu(capability, pages_from, tmp_path):
    figures = whole_run(tmp_path, capability)
    assert "torch has no fp8 product before sm_89." in figures["scaled_matmul"]["tables"][0]["title"]
    found = sections(pages_from(figures)["performance.md"])
    assert ("memory-efficient" in found["attention"]) == (capability == 75)
    assert ("torch's product needs sm_80" in found["matmul"]) == (capability == 75)


def test_a_run_keeps_what_it_measured_past_a_failure_and_up_to_an_interruption(monkeypatch, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(bench_setting, "_QUERY", ["no-such-program"])
    ops = {"first": lambda _: [Table("one")], "broken": lambda _: 1 / 0, "third": lambda _: [Skipped((), "it", "no.")]}
    monkeypatch.setattr(bench, "OPS", ops)
    with pytest.raises(tw.Error, match="failed for broken"):
        run_bench(tmp_path / "whole.json")
    ops["last"] = interrupt
    figures = run_bench(tmp_path / "cut.json")
    assert figures == json.loads((tmp_path / "whole.json").read_text())
    assert figures["broken"] == {"failed": "ZeroDivisionError: division by zero"}
    assert [figures[op]["tables"][0]["title"] for op in ("first", "third")] == ["one", "Skipped it: no."]
    assert "driver" not in figures["first"]["setting"]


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


@pytest.mark.exhaustive
def test_the_models_benchmark_compares_every_batch_with_stock(monkeypatch, tmp_path):
    pretend_gpu(monkeypatch, 80)
    monkeypatch.setattr(bench_models, "LLAMA", TINY_LLAMA)
    monkeypatch.setattr(batches, "LENGTH", 40)
    monkeypatch.setattr(bench_models, "in_turns", lambda turns, _: [1e-3] * len(turns))
    with OnDevice("cpu"), tw.simulate("sm_80"):
        (table,) = run_bench(tmp_path / "figures.json", "transformers")["transformers"]["tables"]
    assert [0 < float(row[-1]) < 0.02 for row in table["rows"]] == [True] * 5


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
    monkeypatch.setattr(ladder_benchmark, "RUNGS", chosen)
    monkeypatch.setattr(ladder_benchmark, "SHAPE", (40, 24, 72))
    monkeypatch.setattr(comparisons, "device_seconds", lambda *_: [2e-12, 1e-12])
    with OnDevice("cpu"), tw.simulate(target):
        (table,) = run_bench(tmp_path / "figures.json", "ladder")["ladder"]["tables"]
    assert [row[1] for row in table["rows"]] == [name for name in chosen if name.split(".")[0] not in lacking]
    for _, _, tflops, _, ratio, error, rival_error in table["rows"]:
        assert (tflops, ratio) == (str(40 * 24 * 72), "0.50")
        assert float(error) == pytest.approx(float(rival_error), rel=0.1)
    for note, reason in zip(table["notes"], lacking.values(), strict=True):
        assert reason in note
