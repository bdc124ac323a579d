"""Arithmetic element by element: how operands are promoted to one type, and broadcast to one layout."""

from collections.abc import Sequence
from math import gcd
from typing import Any, overload

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, holds
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.ir.values import Constant, Operand
from tilewright.isa.arithmetic import Elementwise, functions_for
from tilewright.isa.pairs import PAIRED_FUNCTIONS, PAIRED_TYPES, Paired
from tilewright.language.core.complex_forms import also_complex
from tilewright.language.core.trace import current
from tilewright.language.core.values import (
    Elements,
    Index,
    Number,
    Numeric,
    Value,
    as_value,
    at_least_32_bits,
    plain,
    repeated,
    spread_over,
)
from tilewright.layouts.thread import ThreadLayout, thread_factors, with_axes


def in_registers(things: Sequence[Any]) -> Sequence[Any]:
    """With the shared tiles among them loaded, laid out to go with the largest tile."""
    if not any(isinstance(thing, Elements) and not isinstance(thing, Value) for thing in things):
        return things
    shapes = [getattr(thing, "shape", ()) if isinstance(thing, Elements) else () for thing in things]
    shape = _broadcast_shape([each for each in shapes if each])
    whole = [thing for thing, own in zip(things, shapes, strict=True) if own == shape]
    if not whole:
        raise InvalidValueError(
            f"These tiles broadcast to {shape}, and none of them has that shape to say which threads hold what.",
            f"Start from a tile of that shape, such as tw.zeros({shape}).",
        )
    model = next((thing for thing in whole if isinstance(thing, Value)), whole[0])
    first = model._loaded()
    return [first if x is model else x._loaded(first.layout) if isinstance(x, Elements) else x for x in things]


def common_dtype(operands: Sequence[Value | Number]) -> DType:
    dtype = None
    for operand in sorted(operands, key=lambda operand: not isinstance(operand, Value)):
        own = operand.dtype if isinstance(operand, Value) else dtypes.of_number(operand, dtype)
        dtype = dtypes.promote(dtype or own, own)
    assert dtype
    return dtype


def _broadcast_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidValueError(f"Tiles of shapes {' and '.join(map(str, shapes))} do not broadcast.") from None


def common_layout(values: Sequence[Value]) -> ThreadLayout | None:
    # A mask comes last, so that the data's neighbours stay neighbouring registers, which are narrowed in pairs.
    layouts = [value.layout for value in sorted(values, key=lambda value: value.dtype is dtypes.bool_) if value.layout]
    if len(layouts) < 2:
        return layouts[0] if layouts else None
    shapes = [layout.shape for layout in layouts]
    shape = _broadcast_shape(shapes)
    return layouts[shapes.index(shape)] if shape in shapes else _outer_layout(layouts, shape)


def _outer_layout(layouts: list[ThreadLayout], shape: tuple[int, ...]) -> ThreadLayout:
    """For a column against a row: each thread gets the crossings of its own rows and columns."""
    full_rank = [
        with_axes(layout, [None] * (len(shape) - len(layout.shape)) + [*range(len(layout.shape))]) for layout in layouts
    ]
    lines = [next((layout for layout in full_rank if layout.shape[a] == n), full_rank[0]) for a, n in enumerate(shape)]
    factors = [
        max(each, key=lambda factor: factor.step)
        for each in zip(*(thread_factors(line) for line in lines), strict=False)
    ]
    lanes = len(lines[0].lanes)
    try:
        registers = tuple(dict.fromkeys(factor for line in reversed(lines) for factor in line.registers))
        return ThreadLayout(shape, registers, tuple(factors[:lanes]), tuple(factors[lanes:]))
    except InvalidValueError:
        raise InvalidValueError(
            f"These tiles broadcast to {shape}, but their threads hold rows and columns that do not cross.",
            f"Start from a tile of that shape, such as tw.zeros({shape}), and load the others with like=.",
        ) from None


def aligned(values: Sequence[Value]) -> tuple[list[Operand], ThreadLayout | None]:
    """The values broadcast against each other, register by register."""
    layout = common_layout(values)
    if layout:
        return [spread_over(value, layout) for value in values], layout
    count = max(value._operand.count for value in values)
    return [repeated(value, count) for value in values], None


_ON_BOOLEANS = {"and", "or", "xor", "not", "eq", "ne", "min", "max"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "xor": 0, "or": 0, "shl": 0, "shr": 0}


def _simplified(name: str, left: Value | Number, right: Value | Number) -> Value | None:
    """Integer arithmetic that needs no instruction, or a cheaper one. Address sums are full of it."""
    if name in ("add", "mul") and type(left) is int:
        left, right = right, left
    if not (isinstance(left, Value) and left.dtype.is_integer and type(right) is int and holds(left.dtype, right)):
        return None
    if _NEUTRAL.get(name) == right:
        return left._frozen()
    if name in ("floordiv", "mod"):
        if right == 0:
            raise InvalidValueError("Integer division by zero.")
        if right > 0 and right.bit_count() == 1:
            return left >> right.bit_length() - 1 if name == "floordiv" else left & right - 1
    return None


def _two_at_a_time(name: str, dtype: DType, operands: list[Value | Number]) -> Value | None:
    """On 16-bit floats, unless an operand would have to be rounded first."""
    if name not in PAIRED_FUNCTIONS or dtype not in PAIRED_TYPES or not current().target.has(PAIRED_TYPES[dtype]):
        return None
    numbers = [operand for operand in operands if not isinstance(operand, Value)]
    if any(isinstance(operand, Value) and operand.dtype is not dtype for operand in operands):
        return None
    if Constant(dtype, tuple(map(float, numbers))).array().tolist() != numbers:
        return None
    inputs, layout = aligned([as_value(operand, dtype) for operand in operands])
    if (count := inputs[0].count) % 2:
        return None
    return Value(current().compute(Paired(name, dtype), dtype, count, *inputs, repeat=count // 2), layout)


def apply(name: str, *things: object) -> Value:
    """An element-by-element function from the instruction table, with promotion and broadcasting."""
    operands = [plain(thing) for thing in in_registers(things)]
    if len(operands) == 2 and (simple := _simplified(name, *operands)) is not None:
        return simple
    dtype = common_dtype(operands)
    dtypes.refuse_packed(dtype)
    if dtype is dtypes.bool_ and name not in _ON_BOOLEANS:
        dtype = dtypes.int32
    if name not in functions_for(dtype):
        if dtype.is_float or name == "pow":
            raise InvalidTypeError(f"{name} does not take {dtype}.", "Convert with astype first.")
        dtype = dtypes.float64 if dtype.size == 8 else dtypes.float32
    if (paired := _two_at_a_time(name, dtype, operands)) is not None:
        return paired
    working = dtypes.float32 if dtype.is_narrow_float else dtype
    instruction = Elementwise("fma_to_odd" if name == "fma" and dtype.is_narrow_float else name, working)
    compares = instruction.function.compares
    # As in NumPy, a number is compared as the other side's type would hold it.
    values = [as_value(as_value(operand, dtype) if compares else operand, working) for operand in operands]
    inputs, layout = aligned(values)
    count = inputs[0].count
    result = current().compute(instruction, dtypes.bool_ if compares else working, count, *inputs, repeat=count)
    multiples = [value._multiple_of for value in values]
    multiple = (
        multiples[0] * multiples[1] if name == "mul" else gcd(*multiples) if name in ("add", "sub", "min", "max") else 1
    )
    value = Value(result, layout, gcd(multiple, 1 << 10))
    return value if compares else value.astype(dtype)


@also_complex
def where(condition: Numeric, if_true: Numeric, if_false: Numeric) -> Value:
    """Chooses element by element. Both sides are worked out; `a if c else b` works out only one."""
    condition, if_true, if_false = in_registers([condition, if_true, if_false])
    dtype = common_dtype([plain(if_true), plain(if_false)])
    inputs, layout = aligned([as_value(condition, dtypes.bool_), as_value(if_true, dtype), as_value(if_false, dtype)])
    count = inputs[0].count
    return Value(current().compute(Elementwise("select", dtype), dtype, count, *inputs, repeat=count), layout)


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
    elif not isinstance(b, Value):
        return (a + (b - 1)) // b if isinstance(b, int) and b > 0 else -(-a // b)
    if isinstance(b, int) and b == 1:
        return a // b
    quotient, rest = divmod(a, b)  # `a + b - 1` may overflow
    return quotient + (rest != 0)
