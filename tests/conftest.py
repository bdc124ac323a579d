import ctypes
import gc
import os
import random
import sys
from collections import defaultdict
from unittest import mock

import pytest
from hypothesis import settings
from machines import has_gpu
from stand_in_driver import install  # noqa: F401 (a fixture)

import tilewright as tw
from tilewright.isa.debug import CheckCondition
from tilewright.runtime import arrays
from tilewright.runtime.planning import allocation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
os.environ.setdefault("TILEWRIGHT_BUILD_JOBS", "0")  # or a test might try only a stand-in
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU from the other tests


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="build and run every configuration, not a sample")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, worker_id):
    """Not the user's, unless one is named. The workers share it."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault("TILEWRIGHT_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "cache"))


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """Never the user's, whose tuning would change which tiles the tests try."""
    os.environ["TILEWRIGHT_CONFIG_DIR"] = str(tmp_path_factory.mktemp("settings"))


@pytest.fixture(scope="session", autouse=True)
def garbage_in_new_memory():
    """An op that leaves part of a result unwritten would otherwise pass whenever that happens to be zero."""
    empty = allocation._empty

    def spoilt(*arguments):
        array = empty(*arguments)
        tensor, device = arrays.describe(array, "new memory")
        low, high = tensor.span
        if device is None and high - low < 2**22:  # larger ones are only built for
            ctypes.memset(low, 0xFF, high - low)
        return array

    with mock.patch.object(allocation, "_empty", spoilt):
        yield


@pytest.fixture(autouse=True)
def own_plans(request):
    """A GPU's recorded calls outlive a test, and would hide what the next one patches, or pass it on."""
    if request.node.get_closest_marker("gpu") and "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr("tilewright.runtime.planning.running._plans", {})


@pytest.fixture
def checks_off():
    """The simulator passes over `tw.check`, as a GPU does, and so shows whether a kernel is safe without it."""
    with mock.patch.object(CheckCondition, "execute", lambda *_: None):
        yield


@pytest.fixture
def one_rank():
    """A process group with no threads. DDP can hang as it frees gloo's: it joins them, and holds the GIL they need."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="module", autouse=True)
def forget_programs(request):
    """Every configuration's, kept to the end, would take over 10 GB in each worker. Those kept are not walked again."""
    yield
    if request.config.getoption("--everything"):
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(("tilewright", "test_"))]
        for kernel in (each for module in modules for each in vars(module).values() if type(each) is tw.Kernel):
            kernel._specialisations.clear()
            kernel._launchers.clear()
            kernel._replays.clear()
    gc.collect()
    gc.freeze()


def thinned_out(items):
    """Of each `thinned` test, all but a third of the cases, and always the same ones."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("thinned"):
            cases[item.function].append(item)
    return {item for every in cases.values() for item in random.Random(0).sample(every, 2 * len(every) // 3)}


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--everything"):
        left_out = {item for item in items if item.get_closest_marker("exhaustive")}
        left_out |= thinned_out([item for item in items if item not in left_out and not item.get_closest_marker("gpu")])
        if not has_gpu():  # to report thousands of skips takes time
            left_out |= {item for item in items if item.get_closest_marker("gpu")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection walks over torch and all the tests again
    gc.set_threshold(200_000, 100)  # a trace makes many objects, and nearly all last
