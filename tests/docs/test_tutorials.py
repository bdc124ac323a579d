"""Each tutorial's `python` blocks are one program, and its `text` blocks that program's output. `py` needs a GPU."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from machines import on, poisoned, random, relative_error
from places import ROOT

import tilewright as tw
from tilewright import ops
from tilewright.cuda.nvrtc import compile_program
from tilewright.kernels.gemm import ladder
from tilewright.kernels.gemm.ladder_benchmark import SHAPE
from tilewright.runtime.planning.plans import Plan

PAGES = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
each_rung = pytest.mark.parametrize("rung", ladder.RUNGS.values(), ids=[name.split(".")[0] for name in ladder.RUNGS])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page, folder, *more):
    script = folder / f"{page.stem.replace('-', '_')}.py"
    script.write_text("\n\n".join([*blocks(page, "python"), *more]))
    return runpy.run_path(str(script))


@each_page
def test_a_page_checks_itself_and_shows_its_real_output(page, tmp_path, capsys):
    assert "assert" in "".join(blocks(page, "python"))
    run(page, tmp_path)
    assert capsys.readouterr().out == "".join(blocks(page, "text"))


@pytest.mark.gpu
@each_page
def test_a_pages_call_on_the_gpu(page, tmp_path):
    run(page, tmp_path, *blocks(page, "py"))


@pytest.mark.exhaustive
@each_page
def test_a_pages_call_for_the_gpu_in_the_simulator(page, tmp_path):
    (call,) = blocks(page, "py")
    assert "assert" in call
    lines = call.replace('"cuda"', '"cpu"').splitlines(keepends=True)
    run(page, tmp_path, "with tw.simulate():\n    " + "    ".join(lines))


@pytest.mark.exhaustive
def test_the_attention_pages_kernels_build_cleanly(tmp_path):
    made = run(PAGES[0].with_name("attention.md"), tmp_path)
    for name, size in (("one_tile", 64), ("flash", 64), ("causal_flash", 64), ("causal_flash", 128)):
        binary = made[name].build("sm_90", *np.empty((4, 2, 250, size), np.float16), d=size)
        assert (binary.spill_bytes, binary.notes) == (0, [])


def test_the_ladders_page_has_the_code_that_is_timed():
    *shown, _ = blocks(PAGES[0].with_name("gemm-ladder.md"), "python")
    assert "\n\n".join(shown) == Path(ladder.__file__).read_text().split('"""\n\n', 1)[1]


def operands_of_the_benchmark():
    m, n, k = SHAPE
    return [np.empty(shape, ml_dtypes.bfloat16) for shape in ((m, k), (n, k), (m, n))]


def built(rung):
    return rung.kernel.build("sm_90", *operands_of_the_benchmark(), **rung.keywords(*SHAPE[:2]))


@pytest.mark.exhaustive
@each_rung
def test_a_rung_builds_cleanly(rung):
    binary = built(rung)
    is_before_wgmma = rung in list(ladder.RUNGS.values())[:3]
    assert binary.spill_bytes == 0
    assert ["not by the faster wgmma" in note for note in binary.notes] == [True] * is_before_wgmma


def test_the_top_rung_is_what_matmul_picks_on_an_h100(monkeypatch):
    launches, x, rung = [], np.empty((4096, 4096), ml_dtypes.bfloat16), ladder.RUNGS["7a. multicast"]
    monkeypatch.setattr(Plan, "launch", lambda *_, **keywords: launches.append(keywords))
    with tw.simulate("sm_90", sms=132, size_limit=2**30):
        ops.matmul(x, x.T)
    (picked,) = launches
    own = {"warps": 8, "stages": 4} | rung.keywords(*x.shape)
    assert own.pop("band") == 8 * own["cluster"][0]  # the library's bands are of eight clusters
    assert picked.items() >= own.items()


@pytest.mark.exhaustive
def test_the_top_rung_has_the_instructions_of_matmul(monkeypatch):
    def instructions(binary):
        """The library's loads come twice, as it spares a tile at the edge its empty rows."""
        counted = re.findall(r"\b(?:wgmma|mbarrier|stmatrix|setmaxnreg)\.[\w.:]+", binary.source)
        return counted, set(re.findall(r"\b(?:cp\.async|griddepcontrol)\.[\w.:]+", binary.source))

    def launch(plan, kernel, *arguments, **keywords):
        binaries.append(compile_program(kernel._program(arguments, plan.place.target, **keywords), 90))

    binaries, (a, b, _) = [built(ladder.RUNGS["7a. multicast"])], operands_of_the_benchmark()
    monkeypatch.setattr(Plan, "launch", launch)
    with tw.simulate("sm_90", sms=132, size_limit=2**30):
        ops.matmul(a, b.T)
    own, library = ((instructions(binary), binary.registers, binary.shared_bytes) for binary in binaries)
    assert own == library


@pytest.mark.exhaustive
@on("sm_80", "sm_90")
@each_rung
def test_a_rung_at_ragged_sizes(machine, rung):
    """Every ring goes round, and in the simulator a persistent block has several tasks."""
    m, n, k = (40, 72, 104) if rung.kernel is ladder.one_warp else (392, 520, 328)
    if machine.is_gpu:
        m, n, k = 2312, 2184, 840
    a, b, c = random((m, k), np.float16), random((n, k), np.float16, seed=1), poisoned((m, n), np.float16)
    keywords = rung.keywords(m, n)
    if machine.target == "sm_80" and (rung.kernel is ladder.producer_warp or "cluster" in keywords):
        with pytest.raises(tw.Error, match="sm_80 does not have"):
            machine(rung.kernel, a, b, c, **keywords)
    else:
        machine(rung.kernel, a, b, c, **keywords)
        assert relative_error(c, a.astype(np.float64) @ b.astype(np.float64).T) < 2**-11
