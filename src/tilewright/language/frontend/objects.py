"""What a Python object holds, read without running any of its author's code."""

import ctypes
import gc
import io
import logging
import struct
import sys
import threading
import weakref
from collections import deque, namedtuple
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tilewright.language.core.authors import is_authors

MISSING: Any = object()
PLAIN = frozenset((int, float, complex, bool, str, bytes, NoneType, CodeType))
_INEXACT = float, complex, np.generic
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's flags


class ExtensionState(bytes):
    """The memory of an object that is written in C, such as an iterator's position or a random generator's state."""


_LOCKS, _TUPLE_FIELD = (type(threading.Lock()), type(threading.RLock())), type(vars(namedtuple("_", "x"))["x"])
_NOT_READ = ExtensionState, logging.Logger, logging.LoggerAdapter, _TUPLE_FIELD, *_LOCKS


def is_cached_function(thing: object) -> bool:
    return type(thing) is type(is_authors)


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def exactly(plain: Any) -> Hashable:
    """A key under which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind: Any = type(plain)
    if kind is float:
        return kind, struct.pack("d", plain)
    return kind, repr(plain) if isinstance(plain, _INEXACT) else plain


def same(old: object, new: object) -> bool:
    """Whether a second look found what the first did. Methods and tuples are often made anew for each look."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return isinstance(old, tuple) and all_same(old, new)
    if isinstance(old, MethodType | BuiltinMethodType | bytes):
        return old == new
    return type(old) in PLAIN and exactly(old) == exactly(new)


def all_same(old: tuple[Any, ...] | list[Any], new: tuple[Any, ...] | list[Any]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(same, old, new)))


def class_attributes(kind: type) -> list[object]:
    """Those that authors gave it and its bases, without what Python and decorators note there for themselves."""
    return [
        part
        for owner in kind.__mro__
        if is_authors(owner.__module__)
        for name, value in vars(owner).items()
        if callable(value) or isinstance(value, classmethod) or not (name[0] == name[-1] == "_" or name == "_abc_impl")
        for part in (name, value)
    ]


Reader = Callable[[Any], Iterable[object]]


def parts_of(thing: object) -> list[object]:
    """All that an instance holds. If it changes in any way, so does this list, or the parts of something in it."""
    return [part for read in readers_of(type(thing)) for part in read(thing)]  # type: ignore[arg-type]


def windows_on(thing: Any) -> tuple[list[Callable[[], object]], list[Iterable[object]]] | None:
    """For the commonest kinds: calls and live views, all written in C, that give other objects if its parts change."""
    kind: Any = type(thing)
    if issubclass(kind, type):
        tables = [vars(owner) for owner in thing.__mro__ if is_authors(owner.__module__)]
        return [partial(getattr, thing, "__mro__")], [*tables, *(table.values() for table in tables)]
    if kind in (list, set, dict):
        return [], [thing, thing.values()] if kind is dict else [thing]
    if readers_of(kind) == (_attributes,) or kind in (staticmethod, classmethod):
        attributes = object.__getattribute__(thing, "__dict__")
        return [partial(object.__getattribute__, thing, "__dict__")], [attributes, attributes.values()]
    return (
        ([], [])
        if kind in (property, MethodType, BuiltinMethodType, frozenset) or readers_of(kind) == (tuple.__iter__,)
        else None
    )


def is_told_by_parts(kind: type) -> bool:
    """Whether two instances with the same parts are as good as each other."""
    readers = readers_of(kind)
    return bool(readers) and _extension_state not in readers and _bound_to not in readers


@lru_cache(maxsize=1024)
def readers_of(kind: type) -> tuple[Reader, ...]:
    """There are none for a type whose instances cannot change, or that a kernel only writes to."""
    is_file = issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO)
    if kind in PLAIN or is_file or issubclass(kind, _NOT_READ):
        return ()
    torch = sys.modules.get("torch")
    if torch and issubclass(kind, torch.Tensor):
        return (_tensor,)
    slots = tuple(
        slot
        for owner in kind.__mro__
        if "__slots__" in vars(owner)
        for slot in vars(owner).values()
        if isinstance(slot, MemberDescriptorType)
    )
    readers: list[Reader] = [partial(_slots, slots)] if slots else []
    readers += [_attributes] if any("__dict__" in vars(owner) for owner in kind.__mro__) else []
    base = next(owner for owner in kind.__mro__ if _is_written_in_c(owner))
    if known := next((read for known, read in _BUILT_IN.items() if issubclass(base, known)), None):
        return *readers, known
    if base in (object, SimpleNamespace):
        return tuple(readers)
    is_value = base.__hash__ is not None and base.__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
    return () if is_value or "__call__" in vars(base) else (*readers, _extension_state)


def _is_written_in_c(kind: type) -> bool:
    is_heap_type = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return not is_heap_type or isinstance(vars(kind).get("__new__"), BuiltinMethodType)


def _attributes(thing: object) -> Iterable[object]:
    attributes = object.__getattribute__(thing, "__dict__")
    return *attributes, *attributes.values()


def _slots(slots: tuple[MemberDescriptorType, ...], thing: object) -> Iterable[object]:
    for slot in slots:
        try:
            yield slot.__get__(thing)
        except AttributeError:
            yield MISSING


def _array(array: np.ndarray[Any, Any]) -> Iterable[object]:
    return array.dtype, array.shape, *(array.flat if array.dtype.hasobject else [array.tobytes()])


def _tensor(tensor: Any) -> Iterable[object]:
    """The values are there only if they are on the CPU. No operator of torch's runs, so no tracer sees this."""
    values = b""
    with suppress(RuntimeError):  # it has no plain memory
        if tensor.is_cpu and tensor.numel() and tensor.data_ptr():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            values = ctypes.string_at(tensor.data_ptr(), (last + 1) * tensor.element_size())
        return tensor.dtype, str(tensor.device), tensor.requires_grad, tuple(tensor.shape), tensor.stride(), values
    return tensor.dtype, str(tensor.device), tensor.requires_grad


def _bound_to(method: BuiltinMethodType) -> Iterable[object]:
    return () if isinstance(method.__self__, ModuleType) else (method.__self__,)


def _extension_state(thing: object) -> Iterable[object]:
    """Many have no other way to tell: a generator and most of itertools cannot be copied or pickled."""
    header = object.__basicsize__
    base = next(owner for owner in type(thing).__mro__ if _is_written_in_c(owner))
    memory = bytearray(ctypes.string_at(id(thing), base.__basicsize__))
    if base.__weakrefoffset__ > 0:  # others' weak references come and go
        memory[base.__weakrefoffset__ : base.__weakrefoffset__ + ctypes.sizeof(ctypes.c_void_p)] = b""
    yield ExtensionState(memory[header:])
    yield from (part for part in gc.get_referents(thing) if not isinstance(part, type))
    with suppress(TypeError, ValueError):  # it has no buffer
        yield memoryview(thing).tobytes()  # type: ignore[arg-type]


_BUILT_IN: dict[Any, Reader] = {
    dict: lambda mapping: (*mapping, *dict.values(mapping)),
    MappingProxyType: gc.get_referents,
    **{kind: kind.__iter__ for kind in (tuple, list, set, frozenset, deque)},
    int | float | complex | str | bytes: lambda number: number.__getnewargs__(),
    bytearray | memoryview: lambda memory: [bytes(memory)],
    io.StringIO | io.BytesIO: lambda file: (file.getvalue(), file.tell()),
    slice | range: lambda run: (run.start, run.stop, run.step),
    np.ndarray: _array,
    partial: lambda call: (call.func, call.args, call.keywords),
    MethodType: lambda method: (method.__func__, method.__self__),
    BuiltinMethodType | MethodWrapperType: _bound_to,
    staticmethod | classmethod: lambda method: [method.__func__],
    property: lambda attribute: [attribute.fget],
    weakref.ref: lambda reference: [reference()],
    ContextVar: lambda variable: (id(variable), variable.get(MISSING)),
}
