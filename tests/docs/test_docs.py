import re
import runpy
import shutil
import subprocess
import sys

import pytest
from places import ROOT

import tilewright as tw
from tilewright.language.passes import PASSES

CHECKED_ELSEWHERE = ("atoms", "layouts", "debugging")  # by what their snippets print
SOURCE = ROOT / "src/tilewright"
MANUAL = [page for page in sorted((ROOT / "docs").rglob("*.md")) if page.name != "api.md"]
PAGES = [ROOT / "README.md", *(p for p in MANUAL if p.stem not in CHECKED_ELSEWHERE and p.parent.name != "tutorials")]
SNIPPETS = [
    pytest.param(
        code,
        printed,
        id=f"{page.relative_to(ROOT)}-{number}",
        marks=[pytest.mark.gpu] if re.search('"cuda"|import cupy', code) else [],
    )
    for page in PAGES
    for number, (code, printed) in enumerate(
        re.findall(r"(?s)```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text())
    )
]


@pytest.mark.parametrize(("code", "printed"), SNIPPETS)
def test_snippet_runs_and_checks_itself(code, printed, tmp_path, monkeypatch, capsys):
    assert "assert" in code
    monkeypatch.chdir(tmp_path)
    (tmp_path / "snippet.py").write_text(code)
    runpy.run_path(str(tmp_path / "snippet.py"))
    assert capsys.readouterr().out == printed


def test_the_manual_names_nothing_that_is_not_there():
    files = [str(path) for folder in ("src", "tests", "tools", "examples") for path in (ROOT / folder).rglob("*.py")]
    for page in (ROOT / "README.md", *MANUAL):
        text = page.read_text()
        assert [name for name in re.findall(r"\btw\.(\w+)", text) if not hasattr(tw, name)] == []
        prose = "" if page.parent.name == "tutorials" else re.sub(r"(?s)```.*?```", "", text)
        assert [
            name for name in re.findall(r"`([\w/]+\.py)`", prose) if not any(f.endswith(f"/{name}") for f in files)
        ] == []


def test_the_readmes_links_lead_somewhere():
    """MkDocs checks the manual's."""
    for path, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", (ROOT / "README.md").read_text()):
        assert (ROOT / path).exists()
        assert not anchor or re.search(rf"(?mi)^#+ `?{anchor.replace('-', '.')}`?$", (ROOT / path).read_text())


def test_the_manual_names_every_function_and_pass():
    manual = "".join(page.read_text() for page in MANUAL)
    functions = [name for name in tw.__all__ if name.islower() and callable(getattr(tw, name))]
    assert [name for name in functions if not re.search(rf"(tw\.|`){name}\b", manual)] == []
    table = (ROOT / "docs/internals/compiler.md").read_text()
    assert re.findall(r"(?m)^\| `(\w+)` \|", table) == [each.__name__ for each in PASSES]


def test_the_kernels_use_only_public_names():
    files = [path for path in SOURCE.rglob("*.py") if "kernels" in path.parts]
    source = "".join(text for path in files if "@tw.kernel" in (text := path.read_text()) or "tw.Value" in text)
    assert source.count("@tw.kernel") > 30
    assert set(re.findall(r"\btw\.(\w+)", source)) <= set(tw.__all__)
    imported = set(re.findall(r"(?m)^from tilewright\.([\w.]+)", source))
    assert {name for name in imported if not re.match(r"(distributed\.)?kernels|layouts$|errors$", name)} == set()


@pytest.mark.exhaustive
def test_a_new_op_is_one_folder_and_one_name(tmp_path):
    package = shutil.copytree(SOURCE, tmp_path / "tilewright")
    (package / "kernels/cube").mkdir()
    (package / "kernels/cube/__init__.py").touch()
    for name, code in re.findall(r'(?s)```py title="(.*?)"\n(.*?)```', (ROOT / "docs/internals/new-op.md").read_text()):
        with (package / name).open("a") as file:
            file.write(code)

    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    assert "1 passed" in python("-m", "tilewright", "report", "--simulate", "sm_80", "--only", "cube")
    assert "spills: 0 bytes" in python("-m", "tilewright", "build", "cube", "--dtype", "float32")
    assert (
        python("-c", "from tilewright import cli, ops; print('cube' in ops.__all__, 'cube' in cli.bench.OPS)")
        == "True True\n"
    )
