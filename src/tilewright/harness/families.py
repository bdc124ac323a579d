"""Finds what each family of ops offers the command, so that no list has to name it.

A family's `conformance.py` has `cases(subject)`, its `benchmark.py` has `BENCHMARKS`, and its `builds.py` has `BUILDS`.
"""

import importlib.util
import pkgutil
from collections.abc import Iterator
from typing import Any


def offered(module: str, name: str) -> Iterator[Any]:
    folders = pkgutil.iter_modules(importlib.import_module("tilewright.kernels").__path__)
    kernels = (f"kernels.{folder.name}" for folder in folders)
    for family in ["atoms", *kernels, "models", "models.decoder", "workloads", "distributed"]:
        if importlib.util.find_spec(whole_name := f"tilewright.{family}.{module}"):
            yield getattr(importlib.import_module(whole_name), name)


def by_op(module: str, name: str) -> dict[str, Any]:
    return {op: each for table in offered(module, name) for op, each in table.items()}
