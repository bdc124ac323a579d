"""A block's registers, and stretches of steps that are bound to them for speed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.values import Variable
from tilewright.isa.machine import Array, Machine
from tilewright.isa.special import PinRegisters
from tilewright.simulator.code import Access, Step, Stretch
from tilewright.simulator.crews import Crew
from tilewright.simulator.memory import poisoned

_MOST_BOUND_CREWS = 64


class RegisterFile(dict[Variable, Array]):
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._bound: dict[Crew, dict[Stretch, list[tuple[Step, Callable[[], object]]]]] = {}

    def __missing__(self, variable: Variable) -> Array:
        make = np.empty if variable.definition else poisoned  # no thread reads the former before it has assigned it
        # Most steps take a few registers of many threads, so each register's values lie side by side.
        values = self[variable] = make((variable.count, self.threads), variable.dtype.numpy).T
        return values

    def read(self, access: Access, crew: Crew) -> Array:
        if access.variable is None:
            return access.constant[: len(crew.threads)]
        return access.of(self[access.variable][crew.rows])

    def write(self, access: Access, crew: Crew, values: Array) -> None:
        assert access.variable
        access.assign(self[access.variable], crew, values)

    def bound(self, stretch: Stretch, crew: Crew, machine: Machine) -> list[tuple[Step, Callable[[], object]]]:
        """A call for each step, which in a loop is made once and then only runs NumPy."""
        if crew not in self._bound and len(self._bound) == _MOST_BOUND_CREWS:
            self.unbind()
        stretches = self._bound.setdefault(crew, {})
        if stretch not in stretches:
            steps = (step for step in stretch.steps if not isinstance(step.instruction, PinRegisters))
            stretches[stretch] = [(step, self._call_for(step, crew, machine)) for step in steps]
        return stretches[stretch]

    def unbind(self) -> None:
        self._bound.clear()

    def _view(self, access: Access, crew: Crew, *, may_broadcast: bool) -> Array | None:
        if access.variable is None:
            return access.constant[: len(crew.threads)]
        is_view = isinstance(crew.rows, slice) and isinstance(access.columns, slice)
        return (
            self[access.variable][crew.rows, access.columns]
            if is_view and may_broadcast >= access.is_one_register
            else None
        )

    def _call_for(self, step: Step, crew: Crew, machine: Machine) -> Callable[[], object]:
        (output,), rows = step.outputs, crew.rows
        function: Callable[..., Any] = step.meaning or partial(step.instruction.execute, machine)
        may_broadcast = type(function) is np.ufunc
        if may_broadcast and output.count == 1 and type(rows) is slice:  # NumPy starts on flat arrays far sooner
            columns = [self[a.variable][rows, a.first] if a.variable else a.scalar for a in (*step.inputs, output)]
            return partial(function, *columns[:-1], out=columns[-1])
        views = [self._view(access, crew, may_broadcast=may_broadcast) for access in step.inputs]
        result = self._view(output, crew, may_broadcast=False)
        if result is not None and all(view is not None for view in views):
            if isinstance(function, np.ufunc):
                return partial(function, *views, out=result, casting="unsafe")
            return lambda: result.__setitem__(..., function(*views))
        pairs = list(zip(views, step.inputs, strict=True))
        return lambda: self.write(output, crew, function(*[self.read(a, crew) if v is None else v for v, a in pairs]))
