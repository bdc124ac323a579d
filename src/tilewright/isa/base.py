"""What every instruction states about itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import DType
from tilewright.isa.machine import Array, Machine, Ordering, Space, Unit
from tilewright.targets import OLDEST_CUDA, CudaVersion, Feature

# For each operand, the C expressions of the registers that one repetition of an instruction uses.
Operands = Sequence[Sequence[str]]


class Varies(Flag):
    """Between which threads a value may differ. With no flag, it is the same in the whole grid."""

    NEVER = 0
    LANE = auto()
    WARP = auto()
    CLUSTER_X = auto()  # between blocks of one cluster
    CLUSTER_Y = auto()
    GRID = auto()  # between clusters
    IN_BLOCK = LANE | WARP
    IN_CLUSTER = IN_BLOCK | CLUSTER_X | CLUSTER_Y
    ALWAYS = IN_CLUSTER | GRID


class Traits(NamedTuple):
    pure: bool = False  # may be repeated or dropped
    collective: bool = False  # all 32 lanes must run it together
    blocks: bool = False  # may make its threads wait: see Instruction.held
    in_place: bool = False  # its first input is also its output
    adds: Varies = Varies.NEVER  # how its results vary, beyond how its inputs do
    removes: Varies = Varies.NEVER
    needs: Feature = Feature.NONE
    first_cuda: CudaVersion = OLDEST_CUDA  # set if it came to PTX later than the targets that have it
    reads: Space | None = None
    writes: Space | None = None
    unit: Unit | None = None  # set if it finishes later: see Instruction.execute
    async_proxy: bool = False  # does not see ordinary writes until they are fenced
    is_atomic: bool = False  # reads what it writes, in one step
    ordering: Ordering | None = None  # set if its accesses may race with others that have one


@dataclass(frozen=True)
class Instruction:
    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def opcode(self) -> str:
        """The name that the simulator counts it under; empty if it is no machine instruction."""
        return ""

    @property
    def helpers(self) -> tuple[str, ...]:
        """C definitions that `cuda` relies on."""
        return ()

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        """One repetition, as C statements."""
        raise NotImplementedError

    def execute(self, machine: Machine, *inputs: Array) -> Array | tuple[Array, ...] | None:
        """All repetitions at once, on `[threads, registers]` arrays.

        With a `unit`, this is what happens when the unit finishes, on the inputs as they were issued.
        """
        return None

    def held(self, machine: Machine, *inputs: Array) -> Array:
        """For an instruction that `blocks`: which threads cannot pass it yet."""
        raise NotImplementedError


def constraint(dtype: DType) -> str:
    """The letter that binds a C value of this type to a PTX register."""
    if dtype.is_float and dtype.size >= 4:
        return "f" if dtype.size == 4 else "d"
    return {2: "h", 4: "r", 8: "l"}[dtype.size]


class Asm:
    """Builds one inline-PTX statement. Bind the outputs first, as C numbers them."""

    def __init__(self) -> None:
        self._outputs: list[str] = []
        self._inputs: list[str] = []

    def _bind(self, into: list[str], letter: str, expressions: Sequence[str]) -> str:
        first = len(self._outputs) + len(self._inputs)
        into.extend(f'"{letter}"({expression})' for expression in expressions)
        return ", ".join(f"%{first + i}" for i in range(len(expressions)))

    def write(self, letter: str, expressions: Sequence[str]) -> str:
        return self._bind(self._outputs, "=" + letter, expressions)

    def update(self, letter: str, expressions: Sequence[str]) -> str:
        return self._bind(self._outputs, "+" + letter, expressions)

    def read(self, letter: str, expressions: Sequence[str]) -> str:
        return self._bind(self._inputs, letter, expressions)

    def statement(self, ptx: str, *, guard: str = "true", pure: bool = False) -> str:
        if guard != "true":
            ptx = f"{{.reg .pred p; setp.ne.b32 p, {self.read('r', [f'(int){guard}'])}, 0; @p {ptx}}}"
        operands = f"{', '.join(self._outputs)} : {', '.join(self._inputs)}"
        return f'asm("{ptx}" : {operands});' if pure else f'asm volatile("{ptx}" : {operands} : "memory");'


@dataclass(frozen=True)
class Bare(Instruction):
    """An instruction with no operands."""

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return Asm().statement(f"{self.opcode};")


def braced(registers: str) -> str:
    """As a vector operand, if there are several."""
    return f"{{{registers}}}" if "," in registers else registers


def reinterpret(array: Array, dtype: np.dtype[np.generic] | type[np.generic]) -> Array:
    """The same bytes as another type; the last axis grows or shrinks."""
    return np.ascontiguousarray(array).view(dtype)
