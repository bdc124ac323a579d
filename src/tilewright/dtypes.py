"""Element types, and how they combine in arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tilewright.errors import InvalidTypeError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `name` is NumPy's and torch's name for it, and `short` is PTX's."""

    name: str
    short: str
    kind: Literal["bool", "signed", "unsigned", "float", "packed"]
    numpy: np.dtype[Any]
    c_type: str

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_narrow_float(self) -> bool:
        """Held as bits, with its arithmetic done in float32."""
        return self.is_float and self.size < 4

    @property
    def is_packed(self) -> bool:
        """Each element is a byte that holds several numbers. It can be moved, but has no arithmetic."""
        return self.kind == "packed"

    @property
    def numbers(self) -> int:
        """How many one element holds."""
        return 2 if self.is_packed else 1

    def holds(self, number: int) -> bool:
        bits = 8 * self.size
        return 0 <= number + (2 ** (bits - 1) if self.kind == "signed" else 0) < 2**bits

    def __repr__(self) -> str:
        return self.name


bool_ = DType("bool", "pred", "bool", np.dtype(np.bool_), "bool")
int8 = DType("int8", "s8", "signed", np.dtype(np.int8), "signed char")
int16 = DType("int16", "s16", "signed", np.dtype(np.int16), "short")
int32 = DType("int32", "s32", "signed", np.dtype(np.int32), "int")
int64 = DType("int64", "s64", "signed", np.dtype(np.int64), "long long")
uint8 = DType("uint8", "u8", "unsigned", np.dtype(np.uint8), "unsigned char")
uint16 = DType("uint16", "u16", "unsigned", np.dtype(np.uint16), "unsigned short")
uint32 = DType("uint32", "u32", "unsigned", np.dtype(np.uint32), "unsigned")
uint64 = DType("uint64", "u64", "unsigned", np.dtype(np.uint64), "unsigned long long")
float8_e4m3fn = DType("float8_e4m3fn", "e4m3", "float", np.dtype(ml_dtypes.float8_e4m3fn), "unsigned char")
float8_e5m2 = DType("float8_e5m2", "e5m2", "float", np.dtype(ml_dtypes.float8_e5m2), "unsigned char")
float8_e8m0fnu = DType("float8_e8m0fnu", "e8m0", "float", np.dtype(ml_dtypes.float8_e8m0fnu), "unsigned char")
# The first of its two numbers is in the low four bits. NumPy has no such type.
float4_e2m1fn_x2 = DType("float4_e2m1fn_x2", "e2m1", "packed", np.dtype(np.uint8), "unsigned char")
float16 = DType("float16", "f16", "float", np.dtype(np.float16), "unsigned short")
bfloat16 = DType("bfloat16", "bf16", "float", np.dtype(ml_dtypes.bfloat16), "unsigned short")
float32 = DType("float32", "f32", "float", np.dtype(np.float32), "float")
float64 = DType("float64", "f64", "float", np.dtype(np.float64), "double")

SIGNED = {dtype.size: dtype for dtype in (int8, int16, int32, int64)}
UNSIGNED = {dtype.size: dtype for dtype in (uint8, uint16, uint32, uint64)}
FP8 = (float8_e4m3fn, float8_e5m2)
FLOATS = (*FP8, float8_e8m0fnu, float16, bfloat16, float32, float64)
ALL = (bool_, *SIGNED.values(), *UNSIGNED.values(), *FLOATS, float4_e2m1fn_x2)
_BY_NAME = {name: dtype for dtype in ALL for name in (dtype.name, dtype.short)}


def as_dtype(dtype: object) -> DType:
    """Takes one of ours, NumPy's or torch's, or a name such as "bf16"."""
    if isinstance(dtype, DType):
        return dtype
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        known = ", ".join(known.name for known in ALL)
        raise InvalidTypeError(f"{name} is not an element type that Tilewright has.", f"It has {known}.")
    return _BY_NAME[name]


def widened(dtype: DType) -> DType:
    """With at least 32 bits, as values are summed and passed between threads."""
    return dtype if dtype.size >= 4 else float32 if dtype.is_float else int32


def refuse_packed(*types: DType) -> None:
    if float4_e2m1fn_x2 in types:
        raise InvalidTypeError(
            f"An element of {float4_e2m1fn_x2} holds two numbers, so it has no arithmetic and no astype.",
            "tw.unpack_fp4 gives them as floats, and tw.pack_fp4 rounds floats to it.",
        )


def promote(left: DType, right: DType) -> DType:
    """The type of `left + right`: a float beats an integer, and otherwise the result holds both."""
    if left is right:
        return left
    refuse_packed(left, right)
    if float8_e8m0fnu in (left, right):  # it has no sign and no zero, and float16 lacks its range
        return float64 if float64 in (left, right) else float32
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if bool_ in (left, right):
        return right if left is bool_ else left
    if left.kind == right.kind:
        return float32 if left.size == right.size else max(left, right, key=lambda dtype: dtype.size)
    signed, unsigned = (left, right) if left.kind == "signed" else (right, left)
    if unsigned is uint64:
        raise InvalidTypeError(f"No type holds both {left} and {right}.", "Convert one with astype.")
    return SIGNED[max(signed.size, 2 * unsigned.size)]


def of_number(number: bool | int | float, beside: DType | None = None) -> DType:
    """The type that a Python number takes: that of the value `beside` it, if it fits."""
    if beside is float8_e8m0fnu:
        return float32
    if isinstance(number, float):
        return beside if beside and beside.is_float else float32
    if isinstance(number, bool):
        return beside or bool_
    if beside and (beside.is_float or (beside.is_integer and beside.holds(number))):
        return beside
    for dtype in (int32, int64, uint64):
        if dtype.holds(number):
            return dtype
    raise InvalidTypeError(f"{number} does not fit in 64 bits.")
