"""Operands: views of a thread's small arrays of registers, and constants."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import SourceLine
from tilewright.isa.machine import Array

if TYPE_CHECKING:
    from tilewright.ir.nodes import Op


@dataclass(eq=False)
class Variable:
    """`count` registers of one type in every thread."""

    dtype: DType
    count: int
    name: str = ""
    line: SourceLine | None = None
    owner: object = field(default=None, repr=False)  # the program,
    region: int = 0  # and the stretch of its control flow, that made it
    definition: Op | None = field(default=None, repr=False)  # None if it may be assigned again

    @property
    def whole(self) -> Registers:
        return Registers(self, tuple(range(self.count)))


@dataclass(frozen=True)
class Registers:
    """Some of a variable's registers, in any order and with repeats. Taking a view costs nothing."""

    variable: Variable
    indices: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.variable.dtype

    @property
    def count(self) -> int:
        return len(self.indices)

    def pick(self, indices: Iterable[int]) -> Registers:
        return Registers(self.variable, tuple(map(self.indices.__getitem__, indices)))


@dataclass(frozen=True)
class Constant:
    dtype: DType
    values: tuple[bool | int | float, ...]

    @property
    def count(self) -> int:
        return len(self.values)

    def pick(self, indices: Iterable[int]) -> Constant:
        return Constant(self.dtype, tuple(map(self.values.__getitem__, indices)))

    def array(self) -> Array:
        with np.errstate(over="ignore"):
            return np.array(self.values, self.dtype.numpy)


Operand = Registers | Constant
