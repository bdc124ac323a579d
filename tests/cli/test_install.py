"""The package as strangers get it: in a new environment, with no torch, toolkit or compiler in reach."""

import subprocess
import sys

import pytest
from places import ROOT

EXPORT = """
import importlib.util, numpy as np, tilewright as tw
assert importlib.util.find_spec("torch") is None
tw.kernel(lambda x: tw.store(x.tile(32, 0), tw.zeros(32, x.dtype))).export("clear.cuh", "sm_80", np.empty(32))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_the_demo_runs_outside_the_checkout(tmp_path, way):
    pip, programs = [sys.executable, "-m", "pip", "-q"], tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    package = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run("git", "clone", "-q", ROOT, tmp_path / "clone")
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, tmp_path / "clone")
        (package,) = tmp_path.glob("tilewright-*-py3-none-any.whl")
    run(*pip, "--python", programs / "python", "install", "--ignore-installed", "--no-compile", package)
    alone = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path), "COLUMNS": "200"}}
    printed = run(programs / "tilewright", "demo", **alone)
    assert "Running in the simulator" in printed
    assert "wgmma.mma_async" in printed
    run(programs / "python", "-c", EXPORT, **alone)
    assert "struct Tensor" in (tmp_path / "clear.cuh").read_text()
