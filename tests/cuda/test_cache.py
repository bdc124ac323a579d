import os
import shutil
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from machines import on

import tilewright as tw
from tilewright.cuda import cache, nvrtc

SCALE = 1
settings = types.SimpleNamespace(offset=0, table=[0])


def combine(a, b):
    return a * b


@on("sm_90")
def test_changed_globals_closures_and_helpers_take_effect(machine, monkeypatch):
    extra = 0

    @tw.kernel(warps=1)
    def write(out):
        out[0] = combine(SCALE, 10) + extra + settings.offset + settings.table[0]

    def result():
        out = np.zeros(1, np.int32)
        machine(write, out)
        return out[0]

    assert result() == 10
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert result() == 20
    monkeypatch.setitem(globals(), "combine", lambda a, b: a + b)
    assert result() == 12
    extra = 100
    assert result() == 112
    monkeypatch.setattr(settings, "table", [0])
    monkeypatch.setattr(settings, "offset", 1000)
    assert result() == 1112
    settings.table[0] = 1
    assert result() == 1113


def test_constants_that_compare_equal_are_told_apart():
    @dataclass(eq=False)
    class Box:
        value: object

    @tw.kernel(warps=1)
    def write(out, *, value):
        value = value.value if isinstance(value, Box) else value
        out[0], out[1] = value, isinstance(value, float)

    out, box = np.ones(2, np.float32), Box(3)
    with tw.simulate():
        for value in (0, 0.0, -0.0, box, box):
            box.value += 1
            write(out, value=value)
            expected = box.value if value is box else value
            assert out.tobytes() == np.float32([expected, isinstance(expected, float)]).tobytes()


def test_an_unchanged_kernel_is_traced_once():
    traces = []

    @tw.kernel(warps=1)
    def fill(out, value):
        traces.append(out.ndim)
        out[0] = value

    with tw.simulate():
        for size in range(4, 400, 4):
            fill(np.zeros(size, np.float32), size)
    assert traces == [1]


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    names, run = [], nvrtc._run_compiler
    monkeypatch.setattr(
        nvrtc, "_run_compiler", lambda program, *rest: names.append(program.name) or run(program, *rest)
    )
    return names


@tw.kernel
def store_one(out):
    out[0] = 1


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_entry_is_rebuilt_once(compiles, tmp_path, kept):
    good = store_one.build("sm_80", np.zeros(1))
    (entry,) = tmp_path.iterdir()
    os.truncate(entry, int(entry.stat().st_size * kept))
    assert [store_one.build("sm_80", np.zeros(1)).cubin for _ in range(2)] == [good.cubin] * 2
    assert len(compiles) == 2


def test_the_entries_used_longest_ago_go_when_the_cache_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    left, being_written = (cache.path_for(name).with_suffix(f".{'0' * 32}.partial") for name in "ab")
    for path in (left, being_written, tmp_path / "mine.kernel"):
        path.write_bytes(b"1")
    for path in (left, tmp_path / "mine.kernel"):
        os.utime(path, (0, 0))
    paths = [cache.path_for(str(number)) for number in range(30)]
    for number, path in enumerate(paths):
        cache.write(path, bytes(60_000))
        os.utime(path, (number, number))
        assert cache.read(paths[0])
        assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 10**6
    assert [path.exists() for path in (paths[1], paths[-1], left, being_written)] == [False, True, False, True]
    assert (tmp_path / "mine.kernel").exists()


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    (path := cache.path_for("a")).mkdir()
    with pytest.warns(tw.PerformanceWarning):
        cache.write(path, b"1")
    assert list(tmp_path.iterdir()) == [path]


def test_a_cache_that_cannot_be_written_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.warns(tw.PerformanceWarning, match="TILEWRIGHT_CACHE_DIR"):
        assert store_one.build("sm_80", np.zeros(1)).cubin


SCRIPT = """
import sys, numpy as np, tilewright as tw
from tilewright.cuda import nvrtc
VALUE = int(sys.argv[1])

@tw.kernel
def numbered(out, *, number):
    tw.store(out.tile(64, number), VALUE)

run = nvrtc._run_compiler
nvrtc._run_compiler = lambda *arguments: print("compiled") or run(*arguments)
for number in sys.argv[2:]:
    assert numbered.build("sm_80", np.zeros(64, np.int32), number=int(number)).cubin.startswith(b"\\x7fELF")
"""


def start(folder, cache, *arguments):
    folder.mkdir(exist_ok=True)
    script = folder / "script.py"
    if not script.exists():
        script.write_text(SCRIPT)
    environment = os.environ | {"TILEWRIGHT_CACHE_DIR": str(cache)}
    return subprocess.Popen([sys.executable, script, *map(str, arguments)], env=environment, stdout=subprocess.PIPE)


def compile_count(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.count(b"compiled")


@pytest.mark.parametrize("count", [3, pytest.param(16, marks=pytest.mark.exhaustive)])
def test_many_processes_share_a_cold_cache(tmp_path, count):
    processes = [start(tmp_path, tmp_path / "cache", 1, *range(8)) for _ in range(count)]
    assert sum(map(compile_count, processes)) >= 8
    assert [entry.suffix for entry in (tmp_path / "cache").iterdir()] == [".kernel"] * 8


def test_the_key_follows_the_source_and_not_order_or_install_path(tmp_path):
    cache = tmp_path / "cache"
    assert compile_count(start(tmp_path / "first", cache, 1, 0, 1)) == 2
    shutil.copytree(Path(tw.__file__).parent, tmp_path / "second" / "tilewright")
    assert compile_count(start(tmp_path / "second", cache, 1, 1, 0)) == 0
    assert compile_count(start(tmp_path / "second", cache, 2, 0)) == 1
