"""Notices a change to any Python object that some code can reach.

A list that is changed under a run-time branch is changed once, while tracing, whichever way the branch goes.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain
from operator import call, is_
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
    windows_on,
)

_Collection = tuple[str, Callable[[], list[object]], list[object]]  # its label, how to read it, and what it held


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


class Watch:
    def __init__(self, roots: Iterable[tuple[str, object]], ignoring: Iterable[CellType] = ()) -> None:
        self._seen: dict[object, object] = {id(cell): cell for cell in ignoring}
        self._bindings: list[tuple[str, Callable[[], object], object]] = []
        self._collections: list[_Collection] = []
        # It is asked after every statement, so most things are first looked at all at once, through these.
        self._calls: list[Callable[[], object]] = []
        self._views: list[Iterable[object]] = []
        self._out_of_sight: list[_Collection] = []
        # Each with the names that the code which reached it uses: those matter of a module.
        self._waiting: list[tuple[str, object, tuple[str, ...]]] = [(label, root, ()) for label, root in roots]
        for waiting in self._waiting:
            self._visit(*waiting)
        self._sight = self._glance()

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._seen

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        sight = self._glance()
        looks_same = len(sight) == len(self._sight) and all(map(is_, sight, self._sight))
        for label, read, old in () if looks_same else self._bindings:
            if not same(old, read()):
                return label
        for label, read_all, items in self._out_of_sight if looks_same else self._collections:
            if not all_same(items, read_all()):
                return label
        self._sight = sight
        return None

    def _glance(self) -> list[object]:
        return [*map(call, self._calls), *chain.from_iterable(self._views)]

    def _bind(self, label: str, read: Callable[[], object], names: tuple[str, ...]) -> None:
        self._bindings.append((label, read, read()))
        self._calls.append(read)
        self._waiting.append((label, read(), names))

    def _collect(self, label: str, thing: Any, read: Callable[[Any], list[object]], names: tuple[str, ...]) -> None:
        self._collections.append((label, partial(read, thing), items := read(thing)))
        if windows := windows_on(thing):
            self._calls += windows[0]
            self._views += [*windows[1], (MISSING,)]  # or an item could move to the next list unseen
        else:
            self._out_of_sight.append(self._collections[-1])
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
                self._collect(label, thing, class_attributes, names)
        elif is_cached_function(thing):
            self._waiting.append((label, thing.__wrapped__, names))
        elif kind is tuple:
            self._waiting += [(label, item, names) for item in thing]
        elif is_authors(kind.__module__) or issubclass(kind, tuple) or not is_in_package(kind.__module__):
            if readers_of(kind):
                self._collect(label, thing, parts_of, names)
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
