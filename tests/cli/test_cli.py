import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
from machines import has_gpu
from places import ROOT

from tilewright.cli import main
from tilewright.cli.targets import HEADINGS, row
from tilewright.targets import TARGETS


def in_a_new_process(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "tilewright", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def tilewright(*arguments, status=0):
    """In this process, since a new one spends seconds on its imports."""
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["tilewright", *map(str, arguments)]),
        redirect_stdout(printed),
        redirect_stderr(printed),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert ended.value.code == status, printed.getvalue()
    return printed.getvalue()


@pytest.mark.exhaustive
def test_demo_says_where_it_ran():
    printed = in_a_new_process("demo")
    for part in ("on the GPU", "cuBLAS") if has_gpu() else ("in the simulator", "wgmma.mma_async", "m16n8k16"):
        assert part in printed


def test_doctor(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    printed = tilewright("doctor")
    assert f"{tmp_path}: 0 kernels" in printed
    assert "NVRTC   ok" in printed
    assert all(f" {target}" in printed for target in TARGETS.values())  # as built, or with what to install
    assert ("driver  missing" in printed) != has_gpu()


def test_build_writes_source_and_cubin(tmp_path):
    printed = tilewright("build", "matmul", "--target", "9.0", "--dtype", "bfloat16", "--out", tmp_path / "new")
    assert "spills: 0 bytes" in printed
    assert "registers: " in printed
    assert "wgmma.mma_async" in (tmp_path / "new" / "matmul_sm_90_bf16.cu").read_text()
    assert (tmp_path / "new" / "matmul_sm_90_bf16.cubin").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("op", "target", "dtype", "instruction"),
    [
        ("quantize", "sm_89", "e5m2", "e5m2x2"),
        ("scaled_matmul", "sm_89", "e4m3", "f32.e4m3.e4m3.f32"),
        ("scaled_matmul", "sm_120", "nvfp4", "kind::mxf4nvf4.block_scale"),
        pytest.param("scaled_matmul", "sm_100", "mxfp8", "kind::mxf8f6f4", marks=pytest.mark.exhaustive),
        pytest.param("quantize", "sm_100", "nvfp4", "e2m1x2", marks=pytest.mark.exhaustive),
        pytest.param("syrk", "sm_80", "f64", "f64.f64.f64.f64", marks=pytest.mark.exhaustive),
        pytest.param("matmul", "sm_90", "tf32", "f32.tf32.tf32", marks=pytest.mark.exhaustive),
        pytest.param("matmul", "sm_75", "s8", "s32.s8.s8.s32", marks=pytest.mark.exhaustive),
        pytest.param("attention", "sm_90", "bf16", "wgmma.mma_async", marks=pytest.mark.exhaustive),
        pytest.param("attention_backward", "sm_90", "f16", "wgmma.mma_async", marks=pytest.mark.exhaustive),
    ],
)
def test_build_knows_every_op(tmp_path, op, target, dtype, instruction):
    assert "spills: 0 bytes" in tilewright("build", op, "--target", target, "--dtype", dtype, "--out", tmp_path)
    assert instruction in (tmp_path / f"{op}_{target}_{dtype}.cu").read_text()


def test_build_takes_a_type_whose_name_is_also_another_ops_format(tmp_path):
    tilewright("build", "matmul", "--target", "sm_80", "--dtype", "int8", "--out", tmp_path)
    assert "s32.s8.s8.s32" in (tmp_path / "matmul_sm_80_s8.cu").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "conv"], "There is no op 'conv'"),
        (["build", "matmul", "--target", "sm_55"], "not a target"),
        (["build", "matmul", "--dtype", "bool"], "matmul takes two operands of one type"),
        (["build", "syrk", "--dtype", "tf32"], "Only matmul has tf32"),
        (["build", "matmul", "--dtype", "nvfp4"], "Only quantize, quantized_matmul and scaled_matmul have nvfp4"),
        (["build", "scaled_matmul", "--dtype", "e2m1"], "mxfp4 or nvfp4"),
        (["bench", "conv"], "There is no op 'conv'"),
        (["bench", "--json", "no/such/folder/figures.json"], "cannot be written"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in tilewright(*arguments, status=1)


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_bench_needs_a_gpu():
    assert "NVIDIA driver" in in_a_new_process("bench", status=1)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_bench_writes_its_figures(tmp_path):
    in_a_new_process("bench", "syrk", "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())["syrk"]
    assert figures["setting"].keys() >= {"gpu", "sms", "driver_cuda", "nvrtc"}
    *rows, _ = figures["tables"][0]["rows"]
    assert len(rows) == 2
    assert all(float(ours) <= 1.1 * float(theirs) for *_, ours, theirs in rows)


def test_targets_and_the_docs_have_one_table():
    printed, docs = tilewright("targets"), (ROOT / "docs/reference/targets.md").read_text()
    for cells in (HEADINGS, *map(row, TARGETS.values())):
        assert f"| {' | '.join(cells)} |" in docs
        assert " ".join(cells).split() in [line.split() for line in printed.splitlines()]
