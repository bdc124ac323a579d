"""Complex tiles: a pair of real ones, wherever those may lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeAlias, TypeVar

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.language.accumulators import Accumulator
from tilewright.language.functions import maximum, sqrt
from tilewright.language.shared import SharedTile, SharedTiles
from tilewright.language.tensors import GlobalTile, Tensor
from tilewright.language.values import Value, aligned, as_value, common_dtype, plain, where

Part = TypeVar("Part", covariant=True)
ComplexNumeric: TypeAlias = "Complex[Value] | Value | complex"
_IN_MEMORY = (SharedTile, SharedTiles, GlobalTile, Tensor)


def _operator(
    function: Callable[[Complex[Value], Any], Complex[Value]], swapped: bool = False
) -> Callable[[Complex[Any], ComplexNumeric], Complex[Value]]:
    """`function` gets a complex tile, and a complex or a real one. Narrow floats are rounded only at the end."""

    def method(self: Complex[Any], other: ComplexNumeric) -> Complex[Value]:
        sides = [_numbers(side) for side in ((other, self) if swapped else (self, other))]
        dtype = common_dtype([part for side in sides for part in side])
        working = dtypes.float32 if dtype.is_narrow_float else dtype
        left, right = ([as_value(part, working) for part in side] for side in sides)
        result = function(as_complex(left[0] if len(left) == 1 else Complex(*left)), _joined(right))
        return result.astype(dtype) if dtype.is_narrow_float else result

    return method


def _numbers(thing: Any) -> list[Any]:
    """One for a real operand, and two for a complex one."""
    return [plain(part) for part in ((thing.real, thing.imag) if is_complex(thing) else (thing,))]


def _joined(parts: list[Value]) -> Complex[Value] | Value:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def _add(a: Complex[Value], b: Complex[Value] | Value) -> Complex[Value]:
    return Complex(a.real + b.real, a.imag + b.imag) if isinstance(b, Complex) else Complex(a.real + b, a.imag)


def _multiply(a: Complex[Value], b: Complex[Value] | Value) -> Complex[Value]:
    if isinstance(b, Complex):
        return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    return a.each(lambda part: part * b)


def _divide(a: Complex[Value], b: Complex[Value] | Value) -> Complex[Value]:
    if isinstance(b, Complex):
        unit, size = _normalised(b)
        return _divide(_divide(_multiply(a, unit.conj()), unit.real**2 + unit.imag**2), size)
    return a.each(lambda part: part / b)


def _normalised(z: Complex[Value]) -> tuple[Complex[Value], Value]:
    """Divided by its larger part, so that squares neither overflow nor vanish; and that part."""
    size = maximum(abs(z.real), abs(z.imag))
    size = where((size > 0) & (size < float("inf")), size, 1)
    return _divide(z, size), size


def _in_place(name: str) -> Callable[[Complex[Any], ComplexNumeric], Complex[Any]]:
    def method(self: Complex[Any], other: ComplexNumeric) -> Complex[Any]:
        result: Complex[Value] = getattr(self, f"__{name}__")(other)
        if not self.is_accumulator:
            return result
        self.set(result)
        return self

    return method


@dataclass(frozen=True, eq=False)
class Complex(Generic[Part]):
    """Two values, accumulators, shared tiles, tiles of tensors or tensors, of one shape and type.

    Values and numbers are broadcast against each other, so `Complex(0, angles)` works.
    """

    real: Part
    imag: Part

    run_time_fields = ("real", "imag")
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to us

    def __post_init__(self) -> None:
        parts: tuple[Any, Any] = self.real, self.imag
        if self.is_accumulator or any(isinstance(part, _IN_MEMORY) for part in parts):
            return _check_alike(*parts)
        dtype = common_dtype([plain(part) for part in parts])
        operands, layout = aligned([as_value(part, dtype).frozen() for part in parts])
        for name, operand in zip(self.run_time_fields, operands, strict=True):
            object.__setattr__(self, name, Value(operand, layout))
        return None

    @property
    def is_accumulator(self) -> bool:
        return isinstance(self.real, Accumulator) and isinstance(self.imag, Accumulator)

    @property
    def shape(self: Complex[Any]) -> Any:
        return self.real.shape

    @property
    def dtype(self: Complex[Any]) -> DType:
        """That of each part."""
        dtype: DType = self.real.dtype
        return dtype

    def each(self, function: Callable[[Part], Any]) -> Complex[Any]:
        return Complex(function(self.real), function(self.imag))

    @property
    def T(self: Complex[Any]) -> Complex[Any]:
        """The plain transpose, with no conjugate."""
        return self.each(lambda part: part.T)

    def tile(self: Complex[Any], *place: Any, **keywords: Any) -> Complex[Any]:
        return self.each(lambda part: part.tile(*place, **keywords))

    def __getitem__(self: Complex[Any], key: Any) -> Complex[Any]:
        return self.each(lambda part: part[key])

    def __setitem__(self: Complex[Any], key: Any, value: ComplexNumeric) -> None:
        z = as_complex(value)
        self.real[key], self.imag[key] = z.real, z.imag

    def astype(self, dtype: object) -> Complex[Value]:
        """`dtype` is that of each part."""
        return as_complex(self).each(lambda part: part.astype(dtype))

    def conj(self) -> Complex[Value]:
        z = as_complex(self)
        return Complex(z.real, -z.imag)

    def sum(self, axis: int | None = None, *, keepdims: bool = False) -> Complex[Value]:
        return as_complex(self).each(lambda part: part.sum(axis, keepdims=keepdims))

    def set(self: Complex[Any], value: ComplexNumeric) -> None:
        """Changes a pair of accumulators."""
        if not self.is_accumulator:
            raise InvalidTypeError(f"set changes a pair of accumulators, not {self!r}.", "tw.store writes to memory.")
        z = as_complex(value)
        self.real.set(z.real)
        self.imag.set(z.imag)

    __add__ = __radd__ = _operator(_add)
    __mul__ = __rmul__ = _operator(_multiply)
    __sub__, __rsub__ = (_operator(lambda a, b: _add(a, -b), swapped) for swapped in (False, True))
    __truediv__, __rtruediv__ = _operator(_divide), _operator(_divide, True)
    __iadd__, __isub__ = _in_place("add"), _in_place("sub")
    __imul__, __itruediv__ = _in_place("mul"), _in_place("truediv")

    def __neg__(self) -> Complex[Value]:
        return as_complex(self).each(lambda part: -part)

    def __abs__(self) -> Value:
        unit, size = _normalised(self.astype(dtypes.float64 if self.dtype.size == 8 else dtypes.float32))
        length = sqrt(unit.real**2 + unit.imag**2) * size
        return length.astype(self.dtype) if self.dtype.is_float else length

    def __eq__(self, other: ComplexNumeric) -> Value:  # type: ignore[override]
        a, b = as_complex(self), as_complex(other)
        return (a.real == b.real) & (a.imag == b.imag)

    def __ne__(self, other: ComplexNumeric) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> NoReturn:
        raise InvalidTypeError("A complex value is neither true nor false.", "Compare it: z != 0.")

    def __iter__(self) -> NoReturn:
        raise InvalidTypeError("A complex tile cannot be iterated over or unpacked.", "Its parts are .real and .imag.")


def _check_alike(real: Any, imag: Any) -> None:
    if type(real) is not type(imag) or real.dtype is not imag.dtype:
        raise InvalidTypeError(f"A complex tile's parts are of one kind and type, not {real!r} and {imag!r}.")
    if isinstance(real, SharedTiles):
        shapes = [(len(part), *part.memory.shape) for part in (real, imag)]
    else:
        shapes = [("any",) * part.ndim if isinstance(part, Tensor) else part.shape for part in (real, imag)]
    if shapes[0] != shapes[1]:
        raise InvalidValueError(f"A complex tile's parts have one shape, not {shapes[0]} and {shapes[1]}.")
    if isinstance(real, Accumulator) and (real.layout != imag.layout or real.registers == imag.registers):
        raise InvalidValueError("A complex accumulator is two different ones, divided among the warps alike.")


def is_complex(thing: object) -> bool:
    """Python's and NumPy's complex numbers count."""
    return isinstance(thing, Complex | complex | np.complexfloating)


def as_complex(thing: Any) -> Complex[Value]:
    """In registers, and as it is now."""
    parts = _numbers(thing)
    real, imag = (part.frozen() if isinstance(part, Value) else part for part in (*parts, 0)[:2])
    return Complex(real, imag)
