"""Functions of values, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import overload

from tilewright.language.values import Index, Numeric, Value, apply, at_least_32_bits


def _unary(name: str, summary: str) -> Callable[[Numeric], Value]:
    def function(x: Numeric) -> Value:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


exp = _unary("exp", "e to the power of `x`.")
exp2 = _unary("exp2", "2 to the power of `x`.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "One over the square root.")
sin = _unary("sin", "The sine of an angle in radians.")
cos = _unary("cos", "The cosine of an angle in radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
floor = _unary("floor", "Rounds down, to a float.")
ceil = _unary("ceil", "Rounds up, to a float.")


def minimum(a: Numeric, b: Numeric) -> Value:
    """The smaller of each pair. A NaN loses to a number."""
    return apply("min", a, b)


def maximum(a: Numeric, b: Numeric) -> Value:
    """The larger of each pair. A NaN loses to a number."""
    return apply("max", a, b)


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Index, b: Index) -> Index: ...
def cdiv(a: Index, b: Index) -> Index:
    """`a / b`, rounded up. Works outside kernels too."""
    if isinstance(a, Value):
        a = at_least_32_bits(a)
    if isinstance(b, int) and b > 0 and not (isinstance(a, Value) and a.dtype.kind != "signed"):
        return (a + (b - 1)) // b
    quotient, rest = divmod(a, b)
    return quotient + (rest != 0)
