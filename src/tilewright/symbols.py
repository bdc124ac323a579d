"""Numbers that record what is done with them, so that the host's work for one call can be repeated for other sizes.

Arithmetic on a symbol gives a symbol, and adds a line of Python to its recording. Whatever lets its value decide
something, such as a comparison, a hash or `int`, gives a plain result, and adds a guard: the recording holds only for
inputs that pass all of them. `Symbol` is no subclass of `int`, so not even C code can read one unseen.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
_NUMBERS = (int, float, np.generic)


class Names:
    """Recordings that share these give one name to one expression, and so can tell which guards they share."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {"exactly": _exactly}  # the globals of their code
        self._names: dict[Hashable, str] = {}
        self._numbers = itertools.count()

    def of_expression(self, text: str) -> str:
        return self._names.setdefault(text, f"v{next(self._numbers)}")

    def of_constant(self, constant: object) -> str:
        if constant is None or type(constant) in (int, bool):
            return f"({constant})" if type(constant) is int and constant < 0 else repr(constant)
        name = self._names.setdefault(id(constant), f"c{next(self._numbers)}")
        self.objects[name] = constant
        return name


class Line(NamedTuple):
    text: str
    reads: tuple[str, ...]
    name: str | None = None  # that it is assigned to; a guard has none
    outcome: Any = None  # of a guard


class Recording:
    def __init__(self, names: Names) -> None:
        self.names, self.lines, self.is_open = names, list[Line](), True
        self._symbols: dict[str, Symbol] = {}
        self._guarded: set[str] = set()

    def spelt(self, template: str, operands: Iterable[object]) -> tuple[str, tuple[str, ...]]:
        """The template with the operands' names in it; and those of them that are symbols."""
        texts, reads = [], []
        for operand in operands:
            if type(operand) is Symbol and operand._recording is self:
                reads.append(operand._name)
                texts.append(operand._name)
            else:
                texts.append(self.names.of_constant(value_of(operand)))
        return template.format(*texts), tuple(reads)

    def define(self, value: object, template: str, *operands: object) -> Any:
        text, reads = self.spelt(template, operands)
        if text not in self._symbols:
            self._symbols[text] = Symbol(value, self.names.of_expression(text), self)
            self.lines.append(Line(text, reads, self._symbols[text]._name))
        return self._symbols[text]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside it, symbols are plain numbers. Nothing that follows may depend on what is worked out there."""
        was_open, self.is_open = self.is_open, False
        try:
            yield
        finally:
            self.is_open = was_open

    def guard(self, outcome: T, template: str, *operands: object) -> T:
        text, reads = self.spelt(template, operands)
        if text not in self._guarded:
            self._guarded.add(text)
            self.lines.append(Line(text, reads, None, outcome))
        return outcome


def _exactly(number: object) -> object:
    """0.0 equals -0.0, and NaN equals nothing."""
    return number if isinstance(number, int) else repr(number)


def value_of(thing: Any) -> Any:
    return thing._value if type(thing) is Symbol else thing


def largest(number: Any) -> float:
    """The magnitude that an integer cannot pass, by the guards so far."""
    return max(number._most, -number._least) if _recording_of([number]) else abs(value_of(number))  # type: ignore[no-any-return]


def as_size(number: Any) -> Any:
    """Notes that it is never negative, which then needs no guard."""
    if type(number) is Symbol:
        number._least = max(number._least, 0)
    return number


def _recording_of(operands: Iterable[object]) -> Recording | None:
    """A symbol that a cache has kept from an earlier recording is a constant: its key's hash has fixed it."""
    for operand in operands:
        if type(operand) is Symbol and operand._recording and operand._recording.is_open:
            return operand._recording
    return None


@lru_cache(maxsize=1024)
def _function(template: str, count: int) -> Callable[..., Any]:
    names = [f"x{number}" for number in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}")  # type: ignore[no-any-return]


def formula(template: str, *operands: object) -> Any:
    """A Python expression of the operands, such as "{0} if {0} < {1} else {1}". Its own branches need no guard."""
    value = _function(template, len(operands))(*map(value_of, operands))
    recording = _recording_of(operands)
    return recording.define(value, template, *operands) if recording else value


def holds(template: str, *operands: object) -> bool:
    """As `formula`, for a condition, with one guard on the whole of it."""
    outcome = bool(_function(template, len(operands))(*map(value_of, operands)))
    recording = _recording_of(operands)
    return recording.guard(outcome, template, *operands) if recording else outcome


def smaller(a: T, b: T) -> T:
    """`min`, with no guard."""
    return formula("{0} if {0} < {1} else {1}", a, b)  # type: ignore[no-any-return]


def larger(a: T, b: T) -> T:
    """`max`, with no guard."""
    return formula("{0} if {0} > {1} else {1}", a, b)  # type: ignore[no-any-return]


def calculated(function: Callable[..., T], *arguments: object) -> T:
    """Calls a pure function on plain values, now and whenever the recording is repeated.

    A number that it gives is a symbol, and so is one in a tuple. Anything else is guarded, and should have few values.
    """
    result: Any = function(*map(value_of, arguments))
    if not (recording := _recording_of(arguments)):
        return result  # type: ignore[no-any-return]
    whole = recording.define(result, f"{{}}({'{}, ' * len(arguments)})", function, *arguments)
    if not isinstance(result, tuple):
        return whole if _is_number(result) else recording.guard(result, "{}", whole)  # type: ignore[no-any-return]
    others = {index: part for index, part in enumerate(result) if not _is_number(part)}
    if others:
        recording.guard(tuple(others.values()), f"({''.join(f'{{0}}[{index}], ' for index in others)})", whole)
    parts = [part if i in others else recording.define(part, f"{{}}[{i}]", whole) for i, part in enumerate(result)]
    return tuple.__new__(type(result), parts)  # type: ignore[return-value]


def _is_number(thing: object) -> bool:
    return isinstance(thing, _NUMBERS) and not isinstance(thing, bool)


def fixed(thing: Any) -> Any:
    """With plain numbers in place of the symbols in it, and a guard on each."""
    if type(thing) is Symbol:
        return thing._fix()
    if isinstance(thing, tuple):
        parts = [fixed(part) for part in thing]
        is_same = all(new is old for new, old in zip(parts, thing, strict=True))
        return thing if is_same else tuple.__new__(type(thing), parts)
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        old = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing) if field.init}
        changed = {name: new for name, part in old.items() if (new := fixed(part)) is not part}
        return dataclasses.replace(thing, **changed) if changed else thing
    return thing


def _operator(sign: str, neutral: int | None = None, *, is_reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    template = f"{{1}} {sign} {{0}}" if is_reflected else f"{{0}} {sign} {{1}}"

    def apply(self: Symbol, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        if type(other) is int and type(self._value) is int:
            if other == neutral:
                return self
            if other == 0 and sign == "*":
                return 0
        return formula(template, self, other)

    return apply


def _comparison(sign: str, *, is_negated: bool = False) -> Callable[[Symbol, Any], Any]:
    """Integers have one guard for `a < b` and `a >= b`. With a NaN, both are false."""
    opposite = {"<": ">=", ">": "<=", "==": "!="}[sign]

    def compare(self: Symbol, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        if not (isinstance(self, int) and isinstance(other, int)):
            return holds(f"{{}} {opposite if is_negated else sign} {{}}", self, other)
        if other is self:
            return (sign == "==") != is_negated
        if type(other) is Symbol:
            return holds(f"{{}} {sign} {{}}", self, other) != is_negated
        return self._compared(sign, other) != is_negated

    return compare


class Symbol:
    """It passes for its value's type with `isinstance`."""

    __slots__ = ("_least", "_most", "_name", "_recording", "_value")
    __array_ufunc__ = None  # a NumPy number then leaves the arithmetic to this class

    def __init__(self, value: Any, name: str, recording: Recording) -> None:
        self._value, self._name = value, name
        self._recording: Recording | None = recording
        self._least, self._most = -math.inf, math.inf  # of an integer, by the guards so far

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    @property
    def dtype(self) -> Any:
        return self._value.dtype

    def _fix(self) -> Any:
        if recording := _recording_of([self]):
            recording.guard(_exactly(self._value), "{}" if type(self._value) is int else "exactly({})", self)
            self._recording = None
        return self._value

    def _compared(self, sign: str, bound: int) -> bool:
        """With no guard where the earlier ones tell."""
        if not _recording_of([self]):
            return holds(f"{{}} {sign} {{}}", self, bound)
        if sign == "==":
            if not self._least <= bound <= self._most:
                return False
            if is_equal := holds("{} == {}", self, bound):
                self._recording = None
            elif bound == self._least:
                self._least += 1
            return is_equal
        top = bound - 1 if sign == "<" else bound
        if self._least <= top < self._most:
            holds("{} > {}", self, top)
            if self._value > top:
                self._least = top + 1
            else:
                self._most = top
        return bool(self._value > top) == (sign == ">")

    __add__, __radd__ = _operator("+", 0), _operator("+", 0, is_reflected=True)
    __sub__, __rsub__ = _operator("-", 0), _operator("-", is_reflected=True)
    __mul__, __rmul__ = _operator("*", 1), _operator("*", 1)
    __floordiv__, __rfloordiv__ = _operator("//", 1), _operator("//", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", is_reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", is_reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", is_reflected=True)
    __lshift__, __rlshift__ = _operator("<<", 0), _operator("<<", is_reflected=True)
    __rshift__, __rrshift__ = _operator(">>", 0), _operator(">>", is_reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&")
    __or__, __ror__ = _operator("|"), _operator("|")
    __lt__, __ge__ = _comparison("<"), _comparison("<", is_negated=True)
    __gt__, __le__ = _comparison(">"), _comparison(">", is_negated=True)
    __eq__, __ne__ = _comparison("=="), _comparison("==", is_negated=True)

    def __neg__(self) -> Any:
        return formula("-{}", self)

    def __abs__(self) -> Any:
        return self if self._least >= 0 else formula("abs({})", self)

    def __round__(self) -> Any:
        return formula("round({})", self)

    def __ceil__(self) -> Any:
        return calculated(math.ceil, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> int:
        """A plain number, since it has few values, and is mostly wanted for a kernel's constants."""
        return int(formula("{}.bit_length()", self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return self._fix().__index__()  # type: ignore[no-any-return]

    def __int__(self) -> int:
        return int(self._fix())

    def __float__(self) -> float:
        return float(self._fix())

    def __hash__(self) -> int:
        return hash(self._fix())

    def __format__(self, specification: str) -> str:
        return format(self._fix(), specification)

    def __repr__(self) -> str:
        return repr(self._fix())
