"""Notices when Python state that a function can reach has changed.

A trace bakes in the globals, closures and objects that it read, so a change makes it stale. And a list
changed under a run-time branch is changed once, at trace time, whichever way the branch goes.
"""

from __future__ import annotations

import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewright.language.trace import is_ours

MISSING: Any = object()
_PLAIN = (int, float, bool, str, bytes, type(None))
_LIBRARIES = {"numpy", "torch", "ml_dtypes", "cuda", "builtins", "pytest", "_pytest"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_DEPTH = 12


@lru_cache(maxsize=4096)
def is_authors(module_name: str | None) -> bool:
    """Whether a module may hold a kernel's helpers and settings, as opposed to the tools that it uses."""
    top = (module_name or "").partition(".")[0]
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    standard = top in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))
    return not (standard or top in _LIBRARIES or is_ours(file))


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _PLAIN and repr(old) == repr(new))


class Watch:
    def __init__(self, roots: Iterable[tuple[str, object]], ignoring: Iterable[CellType] = ()) -> None:
        self._seen: set[object] = {id(cell) for cell in ignoring}
        self._bindings: list[tuple[str, Callable[[], object], object]] = []
        self._collections: list[tuple[str, Callable[[], Iterable[object]], list[object]]] = []
        for label, root in roots:
            self._visit(label, root, (), 0)

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._seen

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for label, read, old in self._bindings:
            new = read()
            if new is not old and not _same(old, new):
                return label
        for label, read_all, items in self._collections:
            now = list(read_all())
            if len(now) != len(items) or not (all(map(is_, items, now)) or all(map(_same, items, now))):
                return label
        return None

    def _bind(self, label: str, read: Callable[[], object], names: tuple[str, ...], depth: int) -> None:
        self._bindings.append((label, read, read()))
        self._visit(label, read(), names, depth + 1)

    def _collect(
        self, label: str, read_all: Callable[[], Iterable[object]], names: tuple[str, ...], depth: int
    ) -> None:
        self._collections.append((label, read_all, list(read_all())))
        for item in read_all():
            self._visit(label, item, names, depth + 1)

    def _visit(self, label: str, thing: Any, names: tuple[str, ...], depth: int) -> None:
        key = (id(thing), names) if isinstance(thing, ModuleType) else id(thing)
        if type(thing) in _PLAIN or key in self._seen or depth > _MOST_DEPTH:
            return
        self._seen.add(key)
        if isinstance(thing, FunctionType):
            self._visit_function(thing, depth)
        elif isinstance(thing, MethodType | staticmethod | classmethod | property | partial | tuple):
            for part in _parts(thing):
                self._visit(label, part, names, depth + 1)
        elif isinstance(thing, list | set | deque):
            self._collect(label, thing.__iter__, names, depth)
        elif isinstance(thing, dict):
            self._collect(label, lambda: (*thing, *thing.values()), names, depth)
        elif isinstance(thing, np.ndarray):
            self._bind(label, thing.tobytes, names, depth)
        elif isinstance(thing, ModuleType):
            for name in names if is_authors(thing.__name__) else ():
                self._bind(f"{label}.{name}", partial(vars(thing).get, name, MISSING), names, depth)
        elif isinstance(thing, type):
            for owner in (owner for owner in thing.__mro__ if is_authors(owner.__module__)):
                for name in (name for name in vars(owner) if not name.startswith("__") or name == "__call__"):
                    self._bind(f"{label}.{name}", partial(vars(owner).get, name, MISSING), names, depth)
        elif is_authors(type(thing).__module__) or type(thing).__name__ in ("SimpleNamespace", "Namespace"):
            self._collect(label, partial(_attributes, thing), names, depth)
            self._visit(label, type(thing), names, depth + 1)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        if not is_authors(function.__module__):
            return
        names = _names_in(function.__code__)
        # IPython's autoreload replaces it in place.
        self._bindings.append((function.__name__, partial(getattr, function, "__code__"), function.__code__))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._bind(name, partial(contents, cell), names, depth)
        for name in names:
            if name in function.__globals__:
                self._bind(name, partial(function.__globals__.get, name, MISSING), names, depth)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(function.__name__, default, names, depth + 1)


def _parts(thing: Any) -> Iterator[object]:
    if isinstance(thing, partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, tuple):
        yield from thing
    else:
        yield from (getattr(thing, name, None) for name in ("__func__", "__self__", "fget"))


def _attributes(thing: object) -> list[object]:
    slots = (name for owner in type(thing).__mro__ for name in vars(owner).get("__slots__", ()))
    return [*getattr(thing, "__dict__", {}).values(), *(getattr(thing, name, MISSING) for name in slots)]
