"""How many blocks a kernel is launched with."""

from __future__ import annotations

import numpy as np

from tilewright.ir.nodes import Op, ops
from tilewright.ir.program import Program
from tilewright.ir.values import Constant, Operand, Variable
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.convert import Cast
from tilewright.isa.machine import Array
from tilewright.isa.resources import Argument
from tilewright.isa.special import ReadParameter, SpecialRegister

Grid = tuple[int, int, int]


def asks_for_its_block(program: Program) -> Op | None:
    """Where it first does."""
    for op in ops(program.body):
        if isinstance(op.instruction, SpecialRegister) and op.instruction.name.startswith("ctaid"):
            return op
    return None


def _evaluate(operand: Operand, arguments: list[Argument], known: dict[Variable, Array | None]) -> Array | None:
    """The value on the host, or None if it depends on more than the call's arguments."""
    if isinstance(operand, Constant):
        return operand.array()
    variable, op = operand.variable, operand.variable.definition
    if variable not in known:
        known[variable] = None
        if op and isinstance(op.instruction, ReadParameter):
            known[variable] = np.array([op.instruction.parameter.value(arguments)], variable.dtype.numpy)
        elif op and isinstance(op.instruction, Elementwise | Cast):
            inputs = [value for o in op.inputs if (value := _evaluate(o, arguments, known)) is not None]
            if len(inputs) == len(op.inputs):
                known[variable] = op.instruction.execute(None, *inputs)
    value = known[variable]
    return None if value is None else value[list(operand.indices)]


def persistent_grid(program: Program, arguments: list[Argument], resident_clusters: int) -> Grid:
    """The fewest clusters that finish in as few waves as the whole GPU would: idle SMs leave power to spare."""
    with np.errstate(all="ignore"):
        counts = [_evaluate(count, arguments, {}) for count in program.task_counts]
    clusters = max(resident_clusters - program.idle_clusters, 1)
    if all(count is not None for count in counts):
        tasks = max(1, *(int(count[0]) for count in counts if count is not None))
        clusters = -(-tasks // -(-tasks // clusters))
    return (clusters + program.idle_clusters) * program.cluster[0], program.cluster[1], 1
