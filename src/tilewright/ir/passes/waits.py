"""Places the waits for asynchronous MMAs, and the releases of stages.

A forward analysis tracks what MMAs in flight are using. Each wait goes just before the first node that
needs it, and leaves as many later MMAs running as it can.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from tilewright.ir.nodes import (
    AwaitReads,
    Block,
    Body,
    EndOfTurn,
    Exit,
    If,
    LastRelease,
    Loop,
    MmaGroup,
    Node,
    Op,
    Release,
    all_bodies,
    ops,
    rewrite,
    walk,
)
from tilewright.ir.passes.flatten import flatten
from tilewright.ir.program import Program
from tilewright.ir.values import Variable
from tilewright.isa.groups import WaitGroups
from tilewright.isa.machine import Space, Unit
from tilewright.isa.resources import Buffer
from tilewright.isa.special import Check, PinRegisters


@dataclass(frozen=True)
class _LaggingStage:
    """The stage of a ring that has been released by the author, but not yet by the hardware."""

    buffer: Buffer


@dataclass(eq=False)
class _AwaitOperands(Node):
    operands: list[Variable]

    def variables(self) -> list[Variable]:
        return self.operands


class _Age(NamedTuple):
    groups: int  # committed since, at the least: a wait may leave that many running
    counting: bool = True


_Resource = Variable | Buffer | _LaggingStage
_InFlight = dict[_Resource, _Age] | None  # None where no thread arrives


def _join(*states: _InFlight) -> _InFlight:
    reached = [state for state in states if state is not None]
    if not reached:
        return None
    return {key: min(state[key] for state in reached if key in state) for state in reached for key in state}


def _as_wait(node: Node) -> WaitGroups | None:
    does = node.instruction if isinstance(node, Op) else None
    return does if isinstance(does, WaitGroups) and does.unit is Unit.WGMMA else None


class _Analysis:
    def __init__(self) -> None:
        self.waits: dict[Node, int] = {}
        self.retired: dict[Node, dict[Variable, None]] = defaultdict(dict)
        self.lagging: set[Release] = set()
        self._accumulators: set[Variable] = set()
        self._exits: dict[object, _InFlight] = {}

    def visit(self, body: Body, state: _InFlight) -> _InFlight:
        for node in body:
            if state is None:
                break
            state = self._step(node, self._wait_before(node, state))
        return state

    def _wait_before(self, node: Node, state: dict[_Resource, _Age]) -> dict[_Resource, _Age]:
        ages = [state[resource].groups for resource in _conflicts(node, state) if resource in state]
        if wait := _as_wait(node):
            return {key: age for key, age in state.items() if age.groups < wait.pending}
        if not ages and node not in self.waits:
            return state
        pending = self.waits[node] = min([*ages, *([self.waits[node]] if node in self.waits else [])])
        done = (key for key, age in state.items() if age.groups >= pending and isinstance(key, Variable))
        self.retired[node].update((variable, None) for variable in done if variable in self._accumulators)
        return {key: age for key, age in state.items() if age.groups < pending}

    def _step(self, node: Node, state: dict[_Resource, _Age]) -> _InFlight:
        if isinstance(node, MmaGroup):
            assert node.accumulator
            self._accumulators.add(node.accumulator)
            older = {key: age._replace(groups=age.groups + age.counting) for key, age in state.items()}
            return older | dict.fromkeys((node.accumulator, *node.operands, *node.buffers), _Age(0))
        if isinstance(node, Release) and (node.buffer in state or node in self.lagging):
            self.lagging.add(node)
            return {_LaggingStage(node.buffer) if key is node.buffer else key: age for key, age in state.items()}
        if isinstance(node, If):
            return _join(self.visit(node.then, state), self.visit(node.otherwise, state))
        if isinstance(node, Exit):
            self._exits[node.label] = _join(self._exits.get(node.label), state)
            return None
        if isinstance(node, Block):
            return _join(self.visit(node.body, state), self._exits.pop(node.label, None))
        if isinstance(node, Loop):
            head: _InFlight = state
            while (again := _join(head, _next_iteration(self.visit(node.body, _next_iteration(head))))) != head:
                head = again
            return None
        return state


def _next_iteration(state: _InFlight) -> _InFlight:
    """ptxas lets a partial wait free registers only for MMAs of the same iteration."""
    return state and {key: _Age(0, False) if isinstance(key, Variable) else age for key, age in state.items()}


def _conflicts(node: Node, state: dict[_Resource, _Age]) -> list[_Resource]:
    """What must not be in use by an MMA when `node` runs."""
    if isinstance(node, MmaGroup):
        return []  # MMAs on one accumulator run in order
    if isinstance(node, Release):
        return [_LaggingStage(node.buffer)]
    if isinstance(node, AwaitReads):
        if node.buffer:
            return [_LaggingStage(node.buffer) if node.lagging else node.buffer]
        return [key for key in state if isinstance(key, Buffer) and not key.copies_are_stages]
    overwritten = node.buffers if isinstance(node, Op) and node.instruction.traits.writes is Space.SHARED else ()
    return [*node.variables(), *overwritten]


def _put_off_last_releases(program: Program) -> None:
    """Arithmetic and loads that follow a loop, such as an epilogue's addresses, then run under its last MMAs."""
    totals = {node.accumulator for node in walk(program.body) if isinstance(node, MmaGroup)}

    def may_pass(node: Node, busy: set[Variable | None]) -> bool:
        if isinstance(node, EndOfTurn):
            return True
        if not isinstance(node, Op) or not busy.isdisjoint(node.variables()):
            return False
        traits = node.instruction.traits
        only_reads = traits.reads is Space.GLOBAL and not traits.writes
        return traits.pure or only_reads or isinstance(node.instruction, Check)

    for body in all_bodies(program.body):
        for release in [node for node in body if isinstance(node, LastRelease)]:
            start, busy = body.index(release), totals | {o.variable for node in walk(release.body) for o in node.writes}
            passed = list(takewhile(partial(may_pass, busy=busy), body[start + 1 :]))
            body[start : start + 1 + len(passed)] = passed + release.body


def _retire_operands(loop: Loop) -> None:
    """ptxas gives every iteration's register operand the same registers, and does not keep the next from being made
    there while an MMA still reads the last. So that MMA must end first, unless a later one's result makes the operand.
    """
    from_results: set[Variable | None] = set()
    exposed: list[Variable] = []
    for node in walk(loop.body):
        if isinstance(node, MmaGroup):
            exposed += [operand for operand in node.operands if operand not in from_results]
            from_results.add(node.accumulator)
        elif not from_results.isdisjoint(node.variables()):
            from_results.update(output.variable for output in node.writes)
    if exposed:
        loop.body.append(_AwaitOperands(exposed, line=loop.line))


def place_mma_waits(program: Program) -> None:
    if not any(op.instruction.traits.unit is Unit.WGMMA for op in ops(program.body)):
        rewrite(program.body, lambda node: [] if _as_wait(node) else None)  # there may be no warpgroup to run one
    _put_off_last_releases(program)
    for loop in [node for node in walk(program.body) if isinstance(node, Loop)]:
        _retire_operands(loop)
    analysis = _Analysis()
    if any(isinstance(node, MmaGroup) for node in walk(program.body)):
        analysis.visit(program.body, {})

    def place(node: Node) -> Body:
        placed: Body = []
        if node in analysis.waits:
            placed.append(Op(WaitGroups(Unit.WGMMA, analysis.waits[node]), (), (), line=node.line))
            placed.extend(_pin(variable, node) for variable in analysis.retired[node])
        if isinstance(node, MmaGroup | EndOfTurn):
            return placed + node.body
        if isinstance(node, Release):
            return placed + (node.lagging if node in analysis.lagging else node.prompt)
        return placed if isinstance(node, AwaitReads | _AwaitOperands) else [*placed, node]

    rewrite(program.body, place)
    flatten(program.body)


def _pin(variable: Variable, beside: Node) -> Op:
    registers = (variable.whole,)
    return Op(PinRegisters(variable.dtype), registers, registers, variable.count, line=beside.line)
