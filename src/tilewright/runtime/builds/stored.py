"""The library's kernels on disk, ready to load. They are found by what they are traced from, so a hit needs no trace.

That is safe only where all the Python that a trace reads is the package's own. A user's kernel or function is traced in
each process, and its cubin found by its CUDA source.
"""

import dataclasses
import hashlib
import io
import os
import pickle
import sys
from functools import reduce
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.cuda import cache as disk, nvrtc
from tilewright.cuda.modules import Built
from tilewright.dtypes import DType
from tilewright.ir.launch_facts import LaunchFacts
from tilewright.ir.sizes import Check, SizeArithmetic, Step
from tilewright.isa.resources import Parameter, TensorMap
from tilewright.language.core.authors import is_in_package
from tilewright.targets import Target

# Read now: the files may be edited or upgraded under a process, whose kernels are then not theirs.
_PACKAGE_DIGEST = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py"))))
).hexdigest()
_PLAIN = (NoneType, bool, int, float, str, DType, Target)
_STORED_CLASSES = (Built, LaunchFacts, SizeArithmetic, Step, Check, Parameter, TensorMap)


class _NotOurs(Exception):
    pass


def path_for(*ingredients: object) -> Path | None:
    """None if one of them is a user's, or the passes are to be shown."""
    if os.environ.get("TILEWRIGHT_DUMP"):
        return None
    try:
        text = _described(ingredients)
    except _NotOurs:
        return None
    return disk.path_for(_PACKAGE_DIGEST, str(nvrtc.version()), text).with_suffix(".launch")


def _described(thing: Any) -> str:
    kind = type(thing)
    if kind in _PLAIN or isinstance(thing, np.generic):
        return f"{kind.__name__}:{thing!r}"
    if kind is dict:
        return _described(tuple(sorted(thing.items())))
    if isinstance(thing, tuple):
        return f"{_name_of(kind)}({', '.join(map(_described, thing))})"
    if dataclasses.is_dataclass(kind):
        return _name_of(kind) + _described(tuple(getattr(thing, field.name) for field in dataclasses.fields(kind)))
    return _name_of(thing)


def _name_of(thing: Any) -> str:
    """Of a class, function or kernel that a module of ours defines, or of a built-in one."""
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if found is not thing or not (is_in_package(module) or module == "_operator" or thing is tuple):
        raise _NotOurs
    return f"{module}.{name}"


class _Unpickler(pickle.Unpickler):
    """A cache's folder may be shared, and nothing in it is to run on the host."""

    def find_class(self, module: str, name: str) -> object:
        for kind in _STORED_CLASSES:
            if (kind.__module__, kind.__name__) == (module, name):
                return kind
        if module == dtypes.__name__ and isinstance(dtype := getattr(dtypes, name, None), DType):
            return dtype
        raise pickle.UnpicklingError(f"A stored kernel names {module}.{name}.")


def read(path: Path) -> Built | None:
    content = disk.read(path)
    return _Unpickler(io.BytesIO(content)).load() if content else None


def write(path: Path, built: Built) -> None:
    disk.write(path, pickle.dumps(built._replace(facts=built.facts.without_lines())))
