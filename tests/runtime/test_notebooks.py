import importlib
import os
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw

CELLS = [
    "import asyncio, numpy as np, tilewright as tw",
    "def changed(x):\n    return 2 * x if x > 2 else x",
    """%env UNUSED=1
await asyncio.sleep(0)

@tw.kernel(warps=1)
def positives(x, out):
    for i in range(x.shape[0]):
        if x[i] > 0:
            out[i] = changed(x[i])

def show():
    out = np.zeros(3, np.int32)
    try:
        with tw.simulate():
            positives(np.array([1, -1, 3], np.int32), out)
    except tw.Error as error:
        out = error
    print("shown:", out)

show()
""",
    "def changed(x):\n    return 5 * x if x > 2 else x\nshow()",
    "def changed(x):\n    return [1, 2][x]\nshow()",
    "%%time\ndef changed(x):\n    return x if x > 2 else 0",
    "show()",
]
SESSION = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell()
for cell in {CELLS!r}:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_kernels_and_their_helpers_in_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    printed = subprocess.run([sys.executable, "-c", SESSION], capture_output=True, text=True, check=True).stdout
    first, redefined, wrong, timed = printed.split("shown: ")[1:]
    assert (first, redefined) == ("[1 0 6]\n", "[ 1  0 15]\n")
    assert "    return [1, 2][x]\n" in wrong
    assert "`changed` has no source to read" in timed


def test_a_helper_runs_as_python_has_it_whatever_its_file_says(tmp_path, monkeypatch):
    def write(factor):
        path = tmp_path / "edited.py"
        path.write_text(f"\n\ndef times(x):\n    return x * {factor} if x > 0 else 0\n")
        os.utime(path, (factor, factor))

    def result():
        out = np.ones(1, np.int32)
        with tw.simulate():
            apply(out, warps=1)
        return out[0]

    @tw.kernel
    def apply(x):
        if tw.thread_index() == 0:
            x[0] = edited.times(x[0])

    monkeypatch.syspath_prepend(tmp_path)
    write(2)
    edited = importlib.import_module("edited")
    assert result() == 2
    write(30)
    apply = tw.kernel(apply.__wrapped__)
    assert result() == 2
    importlib.reload(edited)
    assert result() == 30
    write(400)
    alone = compile("def times(x):\n    return x * 400 if x > 0 else 0", edited.__file__, "exec")
    edited.times.__code__ = alone.co_consts[0]  # as autoreload does
    assert result() == 400


RELOADING = """
import os, pathlib
from IPython.core.interactiveshell import InteractiveShell
shell, file = InteractiveShell(), pathlib.Path("mine.py")
def run(cell):
    shell.run_cell(cell).raise_error()
def write(number):
    file.write_text(f"import tilewright as tw\\n@tw.kernel(warps={number})\\ndef store(x):\\n    x[0] = {number}\\n")
    os.utime(file, (10**10 + number,) * 2)
write(1)
run("%load_ext autoreload\\n%autoreload 2\\nimport numpy as np, tilewright as tw\\nfrom mine import store")
for number in (2, 3):
    run("out = np.zeros(1, int)\\nwith tw.simulate(): store(out)\\nprint(out)")
    write(number)
run("with tw.simulate(): store(out)\\nprint(out)")
"""


def test_autoreload_renews_a_kernel_that_was_imported_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", RELOADING], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["[1]", "[2]", "[3]"]


def test_a_helper_that_is_edited_before_its_first_trace_runs_as_imported(tmp_path, monkeypatch):
    text = "\ndef times(x):\n    return x * {}\n\ndef branching(x):\n    return x * {} if x > 0 else 0\n"
    (path := tmp_path / "unread.py").write_text(text.format(2, 2))
    monkeypatch.syspath_prepend(tmp_path)
    unread, x = importlib.import_module("unread"), np.ones(1, np.float32)
    path.write_text(text.format(30, 30))

    @tw.kernel(warps=1)
    def apply(x, *, helper):
        if tw.thread_index() == 0:
            x[0] = helper(x[0])

    with tw.simulate():
        apply(x, helper=unread.times)
        assert x[0] == 2
        with pytest.raises(tw.Error, match="If its file was edited, reload it"):
            apply(x, helper=unread.branching)
        apply(x, helper=importlib.reload(unread).branching)
    assert x[0] == 60
