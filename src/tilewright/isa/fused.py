"""The fused multiply-add, which NumPy lacks."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from tilewright.isa.machine import Array


def _fused_float64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if abs(exact) >= 2**1024 - 2**970:
        return math.inf if exact > 0 else -math.inf
    return float(exact) if exact else a * b + c


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _product_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    a_high, b_high = ((scaled := x * (2**27 + 1)) - (scaled - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, (a_high * b_high - product + a_high * b_low + a_low * b_high) + a_low * b_low


def _fused_float64_arrays(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's method: the two errors are added with rounding to odd, so the last sum rounds right."""
    product, product_error = _product_and_error(a, b)
    total, total_error = _sum_and_error(c, product)
    error, lost = _sum_and_error(total_error, product_error)
    error = np.where((lost != 0) & (error.view(np.int64) % 2 == 0), np.nextafter(error, lost * np.inf), error)
    has_zero = (a == 0) | (b == 0)
    result = np.where(has_zero, product + c, total + error)
    extreme = ~(has_zero | ((abs(np.log2(abs(a))) < 450) & (abs(np.log2(abs(b))) < 450) & (abs(c) < 2.0**1000)))
    result[extreme] = np.frompyfunc(_fused_float64, 3, 1)(a[extreme], b[extreme], c[extreme])
    return result


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once."""
    if a.dtype == np.float64:
        with np.errstate(all="ignore"):
            return _fused_float64_arrays(*np.broadcast_arrays(a, b, c))
    return np.asarray(a.astype(np.float64) * b + c, np.float32)
