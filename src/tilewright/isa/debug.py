"""Printing from a kernel, and stopping the simulator in one."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, is_signed
from tilewright.errors import SimulationError, SourceLine, UnsupportedError
from tilewright.isa.base import Instruction, Operands
from tilewright.isa.inline import c_string
from tilewright.isa.machine import Array, Machine
from tilewright.isa.special import Check

MOST_SCALARS = 28  # the GPU's printf takes 32 values, and the prefix has four
# Print reads these itself: a kernel that asks for its block's index has to be given a grid.
_PREFIX = "block (%d, %d, %d) thread %d: "
_PREFIX_ARGUMENTS = ("blockIdx.x", "blockIdx.y", "blockIdx.z", "threadIdx.x")

BlockIndex = tuple[int, ...]


def printed_type(dtype: DType) -> DType:
    """The type that printf is given a value as."""
    return dtypes.float32 if dtype.is_narrow_float else dtype


def _digits(dtype: DType) -> int:
    """Enough to tell any two floats of this type apart."""
    return {4: 9, 8: 17}.get(dtype.size, 6)


def _c_field(dtype: DType, value: str) -> tuple[str, str]:
    """printf's conversion for one value, and the argument that goes with it."""
    if dtype is dtypes.bool_:
        return "%s", f'{value} ? "True" : "False"'
    if dtype.is_float:
        # C prints a NaN's sign, and the GPU and NumPy do not agree on it.
        bits = f"{value} != {value} ? 0x7ff8000000000000ll : __double_as_longlong((double){value})"
        return f"%.{_digits(dtype)}g", f"__longlong_as_double({bits})"
    return ("%lld", f"(long long){value}") if is_signed(dtype) else ("%llu", f"(unsigned long long){value}")


def _text(dtype: DType, value: bool | int | float) -> str:
    return f"{value:.{_digits(dtype)}g}" if dtype.is_float else str(value)


@dataclass(frozen=True)
class Print(Instruction):
    """Writes a line for each thread. Each type among `parts` stands for the next input, given as its `printed_type`."""

    parts: tuple[str | DType, ...]

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        values, text, arguments = iter(inputs), _PREFIX, list(_PREFIX_ARGUMENTS)
        for part in self.parts:
            if isinstance(part, str):
                text += c_string(part.replace("%", "%%"))
            else:
                conversion, argument = _c_field(part, next(values)[0])
                text += conversion
                arguments.append(argument)
        return "printf({});".format(", ".join([f'"{text}\\n"', *arguments]))

    def execute(self, machine: Machine, *inputs: Array) -> None:
        for row, thread in enumerate([] if machine.is_replay else machine.threads.tolist()):
            sys.stdout.write(_PREFIX % (*block_of(machine), thread) + _line(self.parts, inputs, row) + "\n")


@dataclass(frozen=True)
class CheckCondition(Check):
    """Inputs: the condition, and then those of a `Print`, whose line is the simulator's error."""

    parts: tuple[str | DType, ...]

    def execute(self, machine: Machine, *inputs: Array) -> None:
        if not inputs[0].all():
            raise SimulationError(_line(self.parts, inputs[1:], int(inputs[0][:, 0].argmin())))


def _line(parts: Sequence[str | DType], inputs: Sequence[Array], row: int) -> str:
    values = (column[row, 0].item() for column in inputs)
    return "".join(part if isinstance(part, str) else _text(part, next(values)) for part in parts)


def block_of(machine: Machine) -> BlockIndex:
    return tuple(int(machine.special(f"ctaid.{axis}")) for axis in "xyz")


@dataclass(eq=False)
class Gathering:
    """Holds what the threads of a scope bring to one breakpoint, since their warps may arrive one by one."""

    line: SourceLine | None
    threads: int
    show: Callable[[Machine, range, list[Array]], None]  # gets each input as `[threads, registers]`
    # By Python thread too: several of those may be simulating one program.
    brought: dict[tuple[int, BlockIndex, int], list[Array]] = field(default_factory=dict)


@dataclass(frozen=True)
class _SimulatorOnly(Instruction):
    gathering: Gathering

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        raise UnsupportedError(
            "tw.breakpoint stops only the simulator, and this kernel is being built for a GPU.",
            "Run it under tw.simulate, or use tw.print, which works on both.",
            self.gathering.line,
        )


@dataclass(frozen=True)
class BringRegisters(_SimulatorOnly):
    """Run by every thread of the scope, before a sync."""

    def execute(self, machine: Machine, *inputs: Array) -> None:
        place = threading.get_ident(), block_of(machine)
        for row, thread in enumerate(machine.threads.tolist()):
            self.gathering.brought[*place, thread] = [np.array(values[row]) for values in inputs]


@dataclass(frozen=True)
class ShowRegisters(_SimulatorOnly):
    """Run by the first thread of the scope, after that sync."""

    def execute(self, machine: Machine, *inputs: Array) -> None:
        place = threading.get_ident(), block_of(machine)
        for first in machine.threads.tolist():
            threads = range(first, first + self.gathering.threads)
            rows = [self.gathering.brought.pop((*place, thread)) for thread in threads]
            if not machine.is_replay:
                self.gathering.show(machine, threads, [np.stack(values) for values in zip(*rows, strict=True)])
