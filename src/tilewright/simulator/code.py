"""A program as a flat list of steps, so that every thread can have a program counter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from tilewright.errors import SourceLine
from tilewright.ir.nodes import Block, Body, Exit, If, Loop, Op, labels_left, walk
from tilewright.ir.program import Program
from tilewright.ir.slicing import memories, sources_in
from tilewright.ir.values import Constant, Operand, Registers, Variable
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.base import Instruction, Traits
from tilewright.isa.counters import AwaitCount
from tilewright.isa.fences import Fence
from tilewright.isa.inline import InlinePtx
from tilewright.isa.machine import Array, MemoryScope, Space, Unit
from tilewright.isa.mbarrier import InitBarrier, PollPhase
from tilewright.isa.resources import Buffer
from tilewright.isa.special import PinRegisters

if TYPE_CHECKING:
    from tilewright.simulator.crews import Crew

Selection = slice | Array


def selection(indices: Array | tuple[int, ...]) -> Selection:
    """A slice where the indices allow one: NumPy then takes a view and not a copy."""
    numbers = indices if isinstance(indices, tuple) else tuple(indices.tolist())
    step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
    is_even = step > 0 and numbers == tuple(range(numbers[0], numbers[-1] + 1, step))
    return slice(numbers[0], numbers[-1] + 1, step) if is_even else np.array(numbers)


class Access:
    """An operand, prepared for reading or writing."""

    def __init__(self, operand: Operand) -> None:
        self.variable: Variable | None = None
        self.count, self.columns = operand.count, slice(None)
        self.is_one_register = False  # many times over
        if isinstance(operand, Constant):
            values = operand.array()
            self.constant = np.ndarray((1024, self.count), values.dtype, values, strides=(0, values.itemsize))
            self.scalar = values[0, ...] if self.count else None
        elif self.count == 1:
            self.variable, self.first = operand.variable, operand.indices[0]
            self.columns = slice(self.first, self.first + 1, 1)
        else:
            self.is_one_register = len(set(operand.indices)) == 1
            self.variable, self.first = operand.variable, operand.indices[0]
            self.columns = selection(operand.indices[: 1 if self.is_one_register else None])  # type: ignore[assignment]

    def of(self, registers: Array) -> Array:
        if not isinstance(self.columns, slice):
            return registers.T[self.columns].T
        values = registers[:, self.columns]
        return values.T.repeat(self.count, 0).T if self.is_one_register else values

    def assign(self, registers: Array, crew: Crew, values: Array) -> None:
        is_scattered = not isinstance(crew.rows, slice) and not isinstance(self.columns, slice)
        registers[crew.threads[:, None] if is_scattered else crew.rows, self.columns] = values


@dataclass(eq=False)
class LoopFacts:
    """Of a loop's exits."""

    state: list[Variable]  # what they depend on, of the variables that the loop assigns
    memories: set[object]  # and of memory
    is_poll: bool  # whether that is read by atomics, and so may be waited for


@dataclass(eq=False)
class Step:
    kind: Literal["execute", "hold", "branch", "jump", "enter", "end"]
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
    memories: frozenset[object] = frozenset()  # its buffers, and its tensor with those that overlap it
    is_observed: bool = False  # whether it is an atomic whose result is used
    meaning: Callable[..., Array] | None = None  # of an elementwise instruction
    loop: LoopFacts | None = None  # of the step that enters a loop, and of the jump back


def flatten(program: Program) -> list[Step]:
    """Steps stay in source order, so running the lowest counter first makes diverged lanes meet again."""
    steps: list[Step] = []
    exits: dict[object, list[Step]] = {}
    read = {each.variable for node in walk(program.body) for each in node.reads if isinstance(each, Registers)}

    def add(step: Step) -> Step:
        steps.append(step)
        return step

    def add_op(op: Op) -> None:
        does, traits, inputs = op.instruction, op.instruction.traits, tuple(map(Access, op.inputs))
        step = add(
            Step("execute", op.line, inputs, tuple(map(Access, op.outputs)), 0, does, traits, does.opcode, op.repeat)
        )
        step.variables, step.buffers = frozenset(op.variables()), op.buffers
        step.meaning = does.function.meaning if isinstance(does, Elementwise) else None
        if traits.reads or traits.writes:
            step.memories = frozenset(_with_aliases(program, memories(op, "reads") | memories(op, "writes")))
            step.is_observed = bool(traits.ordering and traits.reads) and any(o.variable in read for o in op.outputs)
        if traits.blocks:
            add(Step("hold", op.line, inputs, (), 0, does, traits, does.opcode, memories=step.memories))

    def visit(body: Body) -> None:
        for node in body:
            if isinstance(node, Op):
                add_op(node)
            elif isinstance(node, If):
                skip = add(Step("branch", node.line, (Access(node.condition),), variables=frozenset(node.variables())))
                visit(node.then)
                if node.otherwise:
                    skip.target, skip = len(steps) + 1, add(Step("jump", node.line))
                    visit(node.otherwise)
                skip.target = len(steps)
            elif isinstance(node, Loop):
                facts = add(Step("enter", node.line, loop=_facts_of(program, node))).loop
                start = len(steps)
                visit(node.body)
                add(Step("jump", node.line, target=start, loop=facts))
            elif isinstance(node, Block):
                exits[node.label] = []
                visit(node.body)
                for jump in exits.pop(node.label):
                    jump.target = len(steps)
            else:
                assert isinstance(node, Exit)
                exits[node.label].append(add(Step("jump", node.line)))

    visit(program.body)
    add(Step("end"))
    return steps


def _with_aliases(program: Program, found: set[object]) -> set[object]:
    return found | program.with_aliases(each for each in found if isinstance(each, int))


def _facts_of(program: Program, loop: Loop) -> LoopFacts:
    outside = labels_left(loop.body)
    deciding = sources_in(
        loop.body, (node for node in walk(loop.body) if isinstance(node, Exit) and node.label in outside)
    )
    state = {output.variable: None for node in walk(loop.body) if node in deciding for output in node.writes}
    read = {memory for node in deciding for memory in memories(node, "reads")}
    does = [node.instruction for node in deciding if isinstance(node, Op)]
    is_poll = any(
        each.traits.ordering or (isinstance(each, PollPhase | InlinePtx) and not each.traits.pure) for each in does
    )
    return LoopFacts(list(state), _with_aliases(program, read), is_poll)


@dataclass(eq=False)
class Stretch:
    """Steps that only compute, and that no lanes join or leave on the way."""

    steps: list[Step] = field(default_factory=list)
    opcodes: Counter[str] = field(default_factory=Counter)
    mma_registers: list[Step] = field(default_factory=list)  # the steps that touch one


class Code:
    """The steps, and what the simulator needs to know of them as a whole."""

    def __init__(self, program: Program, steps: list[Step]) -> None:
        self.program, self.steps = program, steps
        self.barriers = sum(step.repeat for step in steps if isinstance(step.instruction, InitBarrier))
        reads_peers = any(step.traits.reads is Space.CLUSTER for step in steps)
        self.reading_blocks = program.cluster_size if reads_peers else 1
        # Accumulators, and A where it is in registers. Descriptors are read as a wgmma is issued.
        in_wgmmas = (variable for step in steps if step.traits.unit is Unit.WGMMA for variable in step.variables)
        self.mma_registers = {variable for variable in in_wgmmas if variable.count > 1}
        polls = [step for step in steps if step.is_observed or isinstance(step.instruction, AwaitCount)]
        self.flags = {memory for step in polls for memory in step.memories}
        self.awaited = self.flags.union(*(step.loop.memories for step in steps if step.loop))
        self.has_choices = any(not getattr(step.instruction, "is_grid_sync", False) for step in polls) or any(
            isinstance(step.instruction, PollPhase) for step in steps
        )
        self._fences = {step.instruction.scope for step in steps if isinstance(step.instruction, Fence)}
        self._scopes: dict[frozenset[object], list[MemoryScope]] = {}
        self.stretches = self._stretches()
        self.parameters, self.written_tensors = program.parameters(), program.written_tensors()

    def scopes_for(self, step: Step) -> list[MemoryScope]:
        """All that a release and an acquire in its memory may have in common."""
        if step.memories not in self._scopes:
            orderings = (each.traits.ordering for each in self.steps if each.memories & step.memories)
            self._scopes[step.memories] = sorted(self._fences | {each.scope for each in orderings if each})
        return self._scopes[step.memories]

    def _stretches(self) -> list[Stretch | None]:
        """At the first step of each."""
        found: list[Stretch | None] = [None] * len(self.steps)
        joined, stretch = {step.target for step in self.steps if step.kind in ("branch", "jump")}, None
        for at, step in enumerate(self.steps):
            only_computes = step.traits.pure or isinstance(step.instruction, PinRegisters)
            if (
                step.kind != "execute"
                or not only_computes
                or step.traits.collective
                or len(step.outputs) != 1
                or step.opcode.startswith("mma.")
                or isinstance(step.instruction, InlinePtx)
            ):
                stretch = None
                continue
            if stretch is None or at in joined:
                stretch = found[at] = Stretch()
            stretch.steps.append(step)
            stretch.opcodes.update({step.opcode: step.repeat} if step.opcode else {})
            if step.variables & self.mma_registers and not isinstance(step.instruction, PinRegisters):
                stretch.mma_registers.append(step)
        return found
