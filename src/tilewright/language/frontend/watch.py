"""Notices a change to any Python object that some code can reach.

A list that is changed under a run-time branch is changed once, while tracing, whichever way the branch goes.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tilewright.language.core.authors import is_authors, is_in_package
from tilewright.language.frontend.objects import (
    MISSING,
    PLAIN,
    all_same,
    class_attributes,
    contents,
    is_cached_function,
    parts_of,
    readers_of,
    same,
)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


class Watch:
    def __init__(self, roots: Iterable[tuple[str, object]], ignoring: Iterable[CellType] = ()) -> None:
        self._seen: dict[object, object] = {id(cell): cell for cell in ignoring}
        self._bindings: list[tuple[str, Callable[[], object], object]] = []
        self._collections: list[tuple[str, Callable[[], list[object]], list[object]]] = []
        # Each with the names that the code which reached it uses: those matter of a module.
        self._waiting: list[tuple[str, object, tuple[str, ...]]] = [(label, root, ()) for label, root in roots]
        for waiting in self._waiting:
            self._visit(*waiting)

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._seen

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for label, read, old in self._bindings:
            new = read()
            if new is not old and not same(old, new):
                return label
        for label, read_all, items in self._collections:
            if not all_same(items, read_all()):
                return label
        return None

    def _bind(self, label: str, read: Callable[[], object], names: tuple[str, ...]) -> None:
        self._bindings.append((label, read, read()))
        self._waiting.append((label, read(), names))

    def _collect(self, label: str, read_all: Callable[[], list[object]], names: tuple[str, ...]) -> None:
        self._collections.append((label, read_all, items := read_all()))
        self._waiting += [(label, item, names) for item in items]

    def _visit(self, label: str, thing: Any, names: tuple[str, ...]) -> None:
        kind: Any = type(thing)
        key = (id(thing), names) if kind is ModuleType else id(thing)
        if kind in PLAIN or key in self._seen:
            return
        self._seen[key] = thing
        if kind is FunctionType:
            self._visit_function(thing)
        elif issubclass(kind, ModuleType):
            for name in names if is_authors(thing.__name__) else ():
                self._bind(f"{label}.{name}", partial(vars(thing).get, name, MISSING), names)
        elif issubclass(kind, type):
            if is_authors(thing.__module__) and not is_in_package(thing.__module__):  # the library changes none
                self._collect(label, partial(class_attributes, thing), names)
        elif is_cached_function(thing):
            self._waiting.append((label, thing.__wrapped__, names))
        elif kind is tuple:
            self._waiting += [(label, item, names) for item in thing]
        elif is_authors(kind.__module__) or issubclass(kind, tuple) or not is_in_package(kind.__module__):
            if readers_of(kind):
                self._collect(label, partial(parts_of, thing), names)
            self._waiting.append((label, kind, names))

    def _visit_function(self, function: FunctionType) -> None:
        if not is_authors(function.__module__):
            return
        if not is_in_package(function.__module__):
            self._waiting.append((function.__name__, vars(function), ()))
        names = names_in(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._bind(name, partial(contents, cell), names)
        for name in names:
            if name in function.__globals__:
                self._bind(name, partial(function.__globals__.get, name, MISSING), names)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._waiting.append((function.__name__, default, names))
