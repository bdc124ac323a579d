"""The public functions that take complex tiles as well as real ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from tilewright import dtypes
from tilewright.errors import InvalidTypeError
from tilewright.language import copies, elementwise, functions, tiles
from tilewright.language import mma as products
from tilewright.language.complex_mma import complex_dot, complex_mma
from tilewright.language.complex_tiles import Complex, ComplexNumeric, as_complex, is_complex
from tilewright.language.values import Numeric, Value

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)


class _AlsoComplex(Protocol[Parameters, Result]):
    @overload
    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, first: Complex[Any], /, *others: Any, **keywords: Any) -> Complex[Any]: ...
    @overload
    def __call__(self, first: Any, second: Complex[Any], /, *others: Any, **keywords: Any) -> Complex[Any]: ...


def _extended(
    real_form: Callable[Parameters, Result], complex_form: Callable[..., Any]
) -> _AlsoComplex[Parameters, Result]:
    @wraps(real_form)
    def function(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(like := keywords.get("like"), Complex):
            keywords["like"] = like.real
        form = complex_form if any(map(is_complex, (*arguments, *keywords.values()))) else real_form
        return form(*arguments, **keywords)

    return cast("_AlsoComplex[Parameters, Result]", function)


def _by_parts(function: Callable[Parameters, Result]) -> _AlsoComplex[Parameters, Result]:
    """For one that does to the real parts what it does to the imaginary ones, and shares its other arguments."""
    return _extended(function, lambda *arguments, **keywords: Complex(*_on_parts(function, *arguments, **keywords)))


def _on_parts(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Any]:
    def part(thing: Any, name: str) -> Any:
        return getattr(thing, name) if is_complex(thing) else thing

    return [
        function(*(part(each, name) for each in arguments), **{key: part(each, name) for key, each in keywords.items()})
        for name in ("real", "imag")
    ]


def _check_complex(doing: str, tile: object) -> None:
    if not isinstance(tile, Complex):
        raise InvalidTypeError(
            f"{doing} has a complex side, and {tile!r} is real.", "Pair it with tw.Complex, or take .real or .imag."
        )


def _with_parts(thing: Any) -> Any:
    """A Python number stays one, so that it takes the other side's type."""
    return thing if is_complex(thing) else complex(thing) if isinstance(thing, int | float) else as_complex(thing)


def _load(tile: Any, *, fill: Any = None, **keywords: Any) -> Complex[Value]:
    _check_complex("This load", tile)
    return Complex(*_on_parts(tiles.load, tile, fill=None if fill is None else _with_parts(fill), **keywords))


def _store(destination: Any, value: Any, **keywords: Any) -> None:
    _check_complex("This store", destination)
    if keywords.get("reduce") not in (None, "add"):
        raise InvalidTypeError(f'Complex numbers have no order, so reduce= is "add", not {keywords["reduce"]!r}.')
    _on_parts(tiles.store, destination, _with_parts(value), **keywords)


def _copy(destination: Any, source: Any, **keywords: Any) -> None:
    for tile in (destination, source):
        _check_complex("This copy", tile)
    _on_parts(copies.copy, destination, source, **keywords)


@overload
def where(condition: Numeric, if_true: Numeric, if_false: Numeric) -> Value: ...
@overload
def where(condition: Numeric, if_true: ComplexNumeric, if_false: ComplexNumeric) -> Any: ...
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Chooses element by element. Both sides are worked out; `a if c else b` works out only one."""
    if not (is_complex(if_true) or is_complex(if_false)):
        return elementwise.where(condition, if_true, if_false)
    return Complex(*_on_parts(partial(elementwise.where, condition), _with_parts(if_true), _with_parts(if_false)))


def _exp(x: Any) -> Complex[Value]:
    z = as_complex(x)
    wide = z.astype(dtypes.float32) if z.dtype.is_narrow_float else z
    result = Complex(functions.cos(wide.imag), functions.sin(wide.imag)) * functions.exp(wide.real)
    return result.astype(z.dtype) if z.dtype.is_narrow_float else result


load, convert = _extended(tiles.load, _load), _by_parts(tiles.convert)
store, copy = _extended(tiles.store, _store), _extended(copies.copy, _copy)
exp = _extended(functions.exp, _exp)
mma, dot = _extended(products.mma, complex_mma), _extended(products.dot, complex_dot)
