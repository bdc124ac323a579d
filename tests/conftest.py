import gc
import os

import pytest
from hypothesis import settings
from machines import has_gpu
from stand_in_driver import install  # noqa: F401 (a fixture)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="build and run every configuration, not a sample")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory, worker_id):
    """Not the user's, unless one is named. The workers share it."""
    base = tmp_path_factory.getbasetemp()
    os.environ.setdefault("TILEWRIGHT_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "cache"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--everything"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection walks over torch and all the tests again
