"""A program as a flat list of steps, so that every thread can have a program counter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tilewright.errors import SourceLine
from tilewright.ir.nodes import Block, Body, Exit, If, Loop, Op
from tilewright.ir.values import Constant, Operand, Variable
from tilewright.isa.base import Instruction, Traits
from tilewright.isa.machine import Array
from tilewright.isa.resources import Buffer

Selection = slice | Array


def selection(indices: Array) -> Selection:
    """A slice where the indices allow one: NumPy then takes a view and not a copy."""
    first = int(indices[0])
    return slice(first, first + len(indices)) if (np.diff(indices) == 1).all() else indices


class Access:
    """An operand, prepared for reading or writing."""

    def __init__(self, operand: Operand) -> None:
        self.variable: Variable | None = None
        self.columns: Selection = slice(None)
        if isinstance(operand, Constant):
            self.constant = np.broadcast_to(operand.array(), (1024, operand.count))
        else:
            self.variable, self.columns = operand.variable, selection(np.array(operand.indices))


@dataclass(eq=False)
class Step:
    kind: Literal["execute", "hold", "branch", "jump", "end"]
    line: SourceLine | None = None
    inputs: tuple[Access, ...] = ()
    outputs: tuple[Access, ...] = ()
    target: int = 0  # where a jump goes, or a branch whose condition is false
    instruction: Instruction = Instruction()  # noqa: RUF009
    traits: Traits = Traits()  # noqa: RUF009
    opcode: str = ""
    repeat: int = 1
    variables: frozenset[Variable] = frozenset()
    buffers: tuple[Buffer, ...] = ()


def flatten(body: Body) -> list[Step]:
    """Steps stay in source order, so running the lowest counter first makes diverged lanes meet again."""
    steps: list[Step] = []
    exits: dict[object, list[Step]] = {}

    def add(step: Step) -> Step:
        steps.append(step)
        return step

    def visit(body: Body) -> None:
        for node in body:
            if isinstance(node, Op):
                inputs, outputs = tuple(map(Access, node.inputs)), tuple(map(Access, node.outputs))
                does = node.instruction
                step = add(Step("execute", node.line, inputs, outputs, 0, does, does.traits, does.opcode, node.repeat))
                step.variables, step.buffers = frozenset(node.variables()), node.buffers
                if does.traits.blocks:
                    add(Step("hold", node.line, inputs, (), 0, does, does.traits, does.opcode))
            elif isinstance(node, If):
                skip = add(Step("branch", node.line, (Access(node.condition),)))
                visit(node.then)
                if node.otherwise:
                    skip.target, skip = len(steps) + 1, add(Step("jump", node.line))
                    visit(node.otherwise)
                skip.target = len(steps)
            elif isinstance(node, Loop):
                start = len(steps)
                visit(node.body)
                add(Step("jump", node.line, target=start))
            elif isinstance(node, Block):
                exits[node.label] = []
                visit(node.body)
                for jump in exits.pop(node.label):
                    jump.target = len(steps)
            else:
                assert isinstance(node, Exit)
                exits[node.label].append(add(Step("jump", node.line)))

    visit(body)
    add(Step("end"))
    return steps
