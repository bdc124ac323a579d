"""Step one: split the program by role.

The loader gets its sections, and a copy of the scalars and branches that they depend on. It then runs
the author's control flow on its own, as far ahead of the compute warps as the streams' rings allow.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright import dtypes
from tilewright.errors import InvalidValueError, ResourceError, UnsupportedError
from tilewright.ir.nodes import (
    AwaitReads,
    Body,
    Exit,
    FinishReads,
    Handover,
    If,
    LoaderSection,
    MmaGroup,
    Node,
    Op,
    Publish,
    Release,
    Rendezvous,
    Role,
    rewrite,
    walk,
)
from tilewright.ir.program import Program
from tilewright.ir.slicing import copied, dependencies
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.values import Constant, Operand, Registers, Variable
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.barriers import AwaitEarlierGrids, SyncBarrier
from tilewright.isa.base import Instruction, Varies
from tilewright.isa.machine import Space
from tilewright.isa.memory import Load
from tilewright.isa.resources import BlockBarriers
from tilewright.isa.special import BarrierNumber, BufferAddress, SpecialRegister
from tilewright.isa.warp import SetMaxRegisters, Shuffle
from tilewright.isa.wgmma import WARPGROUP
from tilewright.layouts.thread import WARP
from tilewright.targets import Feature

_REGISTER_FILE = 65536
_MOST_REGISTERS = 256
_PLENTY_OF_REGISTERS = 232
_LOADER_REGISTERS = {1: 40, WARPGROUP: 72}  # by its warps: issuing TMA, or moving data itself
_FEWEST_REGISTERS = 24  # for issuing TMA, where wgmma alone takes half of what the compute warps start with


def split_by_role(program: Program) -> None:
    """Leaves one body for all threads, without the nodes whose results nothing uses."""
    sections = [node for node in walk(program.body) if isinstance(node, LoaderSection)]
    working = max((section.warps for section in sections), default=0)
    loader = _loader_body(program, sections, working) if sections else []
    rewrite(program.body, lambda node: [] if isinstance(node, LoaderSection) else None)
    _expand_meetings(program, loader, working)
    if sections:
        program.loader_warps = WARPGROUP
        program.body = _with_loader(program, loader, working)
    program.body = program.prologue + program.body + program.epilogue
    program.prologue, program.epilogue = [], []
    _lower_roles(program)
    effects = (node for node in walk(program.body) if _has_effect(node))
    program.body = copied(program.body, dependencies(program.body, effects).__contains__)


def _has_effect(node: Node) -> bool:
    return (
        not node.instruction.traits.pure
        if isinstance(node, Op)
        else isinstance(node, AwaitReads | Release | Publish | FinishReads)
    )


def _loader_body(program: Program, sections: list[LoaderSection], working: int) -> Body:
    own = {*walk(list(sections)), *(node for node in walk(program.body) if isinstance(node, Rendezvous))}
    needed = dependencies(program.body, own)
    uniformity, written = Uniformity(program.prologue + program.body), program.written_tensors()
    for node in walk(program.body):
        if node in needed and node not in own:
            _check_repeatable(node, uniformity, written)
    body = copied(program.body, needed.__contains__)
    first = program.compute_warps
    renamed = {output.variable: replace(output.variable) for node in walk(body) for output in node.writes}

    def rename(registers: Registers) -> Registers:
        return Registers(renamed.get(registers.variable, registers.variable), registers.indices)

    def change(node: Node) -> Body | None:
        if isinstance(node, Op):
            node.inputs = tuple(rename(o) if isinstance(o, Registers) else o for o in node.inputs)
            node.outputs = tuple(map(rename, node.outputs))
        elif isinstance(node, If) and isinstance(node.condition, Registers):
            node.condition = rename(node.condition)
        elif isinstance(node, LoaderSection) and node.warps < working:
            return [Role(node.body, range(first, first + node.warps), line=node.line)]
        elif isinstance(node, Handover):
            node.result = rename(node.result)
        return node.body if isinstance(node, LoaderSection | Role) else None

    rewrite(body, change)
    if program.target.has(Feature.DEPENDENT_LAUNCH):
        _await_earlier_grids(body)
    return body


def _await_earlier_grids(body: Body) -> None:
    """Just before its loads, so that the loader works out its first task meanwhile. Repeating the wait is free."""
    for at, node in enumerate(body):
        if isinstance(node, Op) and node.instruction.traits.reads is Space.GLOBAL:
            return body.insert(at, Op(AwaitEarlierGrids(), (), (), line=node.line))
        for inner in node.bodies:
            _await_earlier_grids(inner)
    return None


def _check_repeatable(node: Node, uniformity: Uniformity, written: set[int]) -> None:
    hint = "The loader is a warp of its own. tw.broadcast(value) hands it one thread's value."
    if isinstance(node, Op):
        traits = node.instruction.traits
        reads_constant = traits.reads is Space.GLOBAL and not traits.writes and node.tensor not in written
        if not (traits.pure or reads_constant):
            raise UnsupportedError("A stream's loads depend on this, which cannot be run twice.", hint, node.line)
    differs = uniformity.of(*node.reads) if isinstance(node, If) else uniformity.of(*node.writes)
    if isinstance(node, Exit):
        differs = uniformity.of_reaching(node)
    if differs & Varies.IN_BLOCK:
        raise UnsupportedError("A stream's loads depend on this, which differs between threads.", hint, node.line)


def _compute(body: Body, instruction: Instruction, *inputs: Operand | int, boolean: bool = False) -> Registers:
    result = Variable(dtypes.bool_ if boolean else dtypes.int32, 1).whole
    operands = tuple(Constant(dtypes.int32, (o,)) if isinstance(o, int) else o for o in inputs)
    body.append(Op(instruction, (result,), operands))
    return result


def _expand_meetings(program: Program, loader: Body, working: int) -> None:
    shared_with_loader = {node.buffer for node in walk(loader) if isinstance(node, Handover)}
    barriers: dict[tuple[range, bool], BlockBarriers] = {}

    def sync(node: Node, warps: range, with_loader: bool) -> Body:
        body: Body = []
        number = _compute(body, BarrierNumber(barriers.setdefault((warps, with_loader), BlockBarriers(1, node.line))))
        return [*body, Op(SyncBarrier(WARP * (len(warps) + working * with_loader)), (), (number,), line=node.line)]

    def expand(node: Node) -> Body | None:
        if isinstance(node, Rendezvous):
            return sync(node, node.warps, True)
        if not isinstance(node, Handover):
            return None
        meeting = node, range(program.compute_warps), node.buffer in shared_with_loader
        body = sync(*meeting)
        inputs = _compute(body, BufferAddress(node.buffer)), Constant(dtypes.bool_, (True,))
        load = Op(Load(Space.SHARED, node.result.dtype), (node.result,), inputs, buffers=(node.buffer,), line=node.line)
        return [*body, load, *sync(*meeting)]

    rewrite(program.body, expand)
    rewrite(loader, expand)
    program.block_barriers.extend(barriers.values())


def _entry_registers(program: Program) -> int:
    """What each thread starts with, under the kernel's launch bounds."""
    warps = -(-program.threads // (WARPGROUP * WARP)) * WARPGROUP
    return min(_REGISTER_FILE // (warps * WARP * program.blocks_per_sm) // 8 * 8, _MOST_REGISTERS)


def _with_loader(program: Program, loader: Body, working: int) -> Body:
    first, entry = program.compute_warps, _entry_registers(program)
    if program.threads > 1024:
        raise ResourceError(
            f"{program.name} has {first} warps, and its streams need {WARPGROUP} more; a block has at most 32.",
            line=program.line,
        )
    for node in walk(program.body):
        if isinstance(node, Role) and node.registers:
            raise InvalidValueError("A kernel with streams divides its registers itself.", line=node.line)
    loading = Role([Role(loader, range(first, first + working))], range(first, first + WARPGROUP))
    computing = Role(program.body, range(first))
    groups = [node for node in walk(program.body) if isinstance(node, MmaGroup)]
    in_mmas = sum(variable.count for variable in {v for g in groups for v in (g.accumulator, *g.operands) if v})
    few = _FEWEST_REGISTERS if working == 1 and 2 * in_mmas >= entry else _LOADER_REGISTERS[working]
    if program.target.has(Feature.SETMAXNREG) and first % WARPGROUP == 0 and few < entry < _PLENTY_OF_REGISTERS:
        computing.registers = min((entry + (entry - few) * WARPGROUP // first) // 8 * 8, _MOST_REGISTERS)
        loading.registers = (entry - (computing.registers - entry) * first // WARPGROUP) // 8 * 8
    return [loading, computing]


def _check_register_split(program: Program, roles: list[Role]) -> None:
    entry, warps = _entry_registers(program), program.threads // WARP
    asked = {warp: role.registers for role in roles if role.registers for warp in role.warps}
    total = sum(asked.get(warp, entry) for warp in range(warps)) * WARP
    if total > entry * warps * WARP:
        raise ResourceError(
            f"The roles of {program.name} need {total:,} registers; its block has {entry * warps * WARP:,}.",
            f"{warps} warps start with {entry} registers a thread. One role gains only what another gives up.",
            max((role for role in roles if role.registers), key=lambda role: role.registers or 0).line,
        )


def _lower_roles(program: Program) -> None:
    """Turns each run of roles with no warp in common into one chain of if and else, as ptxas wants it."""
    roles = [node for node in walk(program.body) if isinstance(node, Role)]
    if not roles:
        return
    _check_register_split(program, roles)
    entry, start = _entry_registers(program), Body()
    thread = _compute(start, SpecialRegister("tid.x"))
    # The shuffle tells ptxas that the lanes of a warp agree.
    warp = _compute(
        start, Shuffle("idx", dtypes.int32), _compute(start, Elementwise("shr", dtypes.int32), thread, 5), 0
    )
    warp.variable.name = "warp"

    def lower(body: Body, running: set[int]) -> Body:
        lowered: Body = []
        into, left = lowered, running
        for node in body:
            if not isinstance(node, Role):
                for inner in node.bodies:
                    inner[:] = lower(inner, running)
                lowered.append(node)
                into, left = lowered, running
                continue
            if not left.issuperset(node.warps):
                into, left = lowered, running
            inner = lower(node.body, set(node.warps))
            if node.registers and node.registers != entry:
                inner.insert(0, Op(SetMaxRegisters(node.registers, node.registers > entry), (), (), line=node.line))
            if left == set(node.warps):
                into.extend(inner)
            else:
                branch = If(_among(into, warp, node.warps), inner, line=node.line)
                into.append(branch)
                into = branch.otherwise
            left = left.difference(node.warps)
        return lowered

    program.body = start + lower(program.body, set(range(program.threads // WARP)))


def _among(body: Body, warp: Registers, warps: range) -> Registers:
    above = _compute(body, Elementwise("le", dtypes.int32), warps.start, warp, boolean=True)
    below = _compute(body, Elementwise("lt", dtypes.int32), warp, warps.stop, boolean=True)
    return _compute(body, Elementwise("and", dtypes.bool_), above, below, boolean=True)
