"""Warp specialisation: splits the program by role.

A producer gets its sections, and a copy of the scalars and branches that they depend on. It then runs
the author's control flow on its own, as far ahead of the consumer warps as the streams' rings allow.
The MMA warp and the scheduler are made in the same way.
"""

from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

from tilewright import dtypes
from tilewright.errors import SourceLine, UnsupportedError
from tilewright.ir.nodes import (
    AwaitReads,
    Body,
    Broadcast,
    Exit,
    FinishReads,
    HelperSection,
    If,
    InEveryRole,
    MmaSection,
    Node,
    Op,
    Producer,
    ProducerSection,
    Publish,
    Release,
    Rendezvous,
    Role,
    SchedulerSection,
    rewrite,
    walk,
)
from tilewright.ir.passes.roles import MOST_THREADS, computed, lower_roles, with_helpers
from tilewright.ir.program import Program
from tilewright.ir.slicing import copied, dependencies
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.values import Constant, Registers
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.barriers import AllowNextGrid, AwaitEarlierGrids, SyncBarrier, SyncCluster
from tilewright.isa.base import Varies
from tilewright.isa.machine import Space
from tilewright.isa.memory import Load
from tilewright.isa.resources import BlockBarriers
from tilewright.isa.special import BarrierNumber, BufferAddress, GroupIndex, SpecialRegister
from tilewright.isa.wgmma import WARPGROUP
from tilewright.layouts.thread import WARP
from tilewright.targets import Feature

Helper = Producer | type[MmaSection] | type[SchedulerSection]


def _helper_of(node: Node) -> Helper | None:
    if isinstance(node, ProducerSection):
        return node.producer
    return type(node) if isinstance(node, MmaSection | SchedulerSection) else None


def warps_of_helpers(program: Program) -> dict[Helper, range]:
    """Those that the kernel has: its producers, then the MMA warp, then the scheduler."""
    nodes, warps = list(walk(program.body)), dict[Helper, range]()
    for node in nodes:
        if isinstance(node, ProducerSection) and (producer := node.producer):
            count = max(node.warps * producer.serves.groups, len(warps.get(producer, ())))
            warps[producer] = range(producer.first_warp, producer.first_warp + count)
    for kind in (MmaSection, SchedulerSection):
        if any(isinstance(node, kind) for node in nodes):
            first = max((each.stop for each in warps.values()), default=program.consumer_warps)
            warps[kind] = range(first, first + 1)
    return warps


def thread_count(program: Program) -> int:
    """Of a program that is yet to be split."""
    first = program.consumer_warps
    helping = max((each.stop for each in warps_of_helpers(program).values()), default=first) - first
    return (first + -(-helping // WARPGROUP) * WARPGROUP) * WARP


class Obstacle(NamedTuple):
    reason: str
    line: SourceLine | None = None


def obstacle_to_mma_warp(program: Program) -> Obstacle | None:
    """Asked at a time when the kernel can still do without."""
    if thread_count(program) > MOST_THREADS:
        return Obstacle("The block has no room for an MMA warp.")
    for node in walk(program.body):
        if isinstance(node, Op) and isinstance(node.instruction, SyncCluster):
            return Obstacle("cluster_sync would wait for the MMA warp.", node.line)
        if isinstance(node, Role) and node.registers:
            return Obstacle("This role sets its own registers.", node.line)
    return _needed_by(program, MmaSection)[1]


def specialise_warps(program: Program) -> None:
    """Leaves one body for all threads, without the nodes whose results nothing uses."""
    kinds = warps_of_helpers(program)
    helpers = [_helper(program, kind, warps) for kind, warps in kinds.items()]
    program.roles = _named_roles(program, kinds)
    program.helper_warps = thread_count(program) // WARP - program.consumer_warps
    rewrite(program.body, lambda node: [] if _helper_of(node) else node.body if isinstance(node, InEveryRole) else None)
    _expand_meetings(program, helpers, [warps for kind, warps in kinds.items() if isinstance(kind, Producer)])
    if helpers:
        program.body = with_helpers(program, helpers)
    program.body = program.whole
    program.prologue, program.epilogue = [], []
    lower_roles(program)
    effects = (node for node in walk(program.body) if _has_effect(node))
    program.body = copied(program.body, dependencies(program.body, effects).__contains__)


def _named_roles(program: Program, helpers: dict[Helper, range]) -> dict[str, range]:
    """The consumers, by warpgroup and by the author's roles; then each helper."""
    own = [node.warps for node in walk(program.body) if isinstance(node, Role)]
    count = program.consumer_warps
    cuts = sorted({*range(0, count, WARPGROUP), count, *(end for warps in own for end in (warps.start, warps.stop))})
    roles = {}
    for number, (start, stop) in enumerate(pairwise(cuts)):
        warps = f"warps {start}-{stop - 1}" if stop > start + 1 else f"warp {start}"
        roles[f"consumer {number}" if helpers and not own else warps] = range(start, stop)
    producers = [warps for kind, warps in helpers.items() if isinstance(kind, Producer)]
    if len(producers) == 1 and next(iter(helpers)).serves.groups == 1:  # type: ignore[union-attr]
        roles["producer"] = producers[0]
    else:
        roles |= {f"producer {i}": range(warp, warp + 1) for i, warp in enumerate(chain(*producers))}
    names: dict[Helper, str] = {MmaSection: "MMA warp", SchedulerSection: "scheduler"}
    return roles | {name: helpers[kind] for kind, name in names.items() if kind in helpers}


def _has_effect(node: Node) -> bool:
    return (
        not node.instruction.traits.pure
        if isinstance(node, Op)
        else isinstance(node, AwaitReads | Release | Publish | FinishReads)
    )


def _needed_by(program: Program, kind: Helper) -> tuple[set[Node], Obstacle | None]:
    """What that role must run, and the first of it that a second warp cannot repeat."""
    served = kind.serves if isinstance(kind, Producer) else None
    joined = (InEveryRole, Rendezvous) if served else (InEveryRole,) if kind is MmaSection else ()
    own = set(walk([node for node in walk(program.body) if _helper_of(node) == kind or isinstance(node, joined)]))
    needed = dependencies(program.body, own)
    uniformity = Uniformity(program.prologue + program.body, served if served and served.groups > 1 else None)
    written = program.with_aliases(program.written_tensors())
    who = "A stream's loads" if served else "The MMAs" if kind is MmaSection else "The dynamic tasks"
    for node in walk(program.body):
        if node in needed and node not in own and (fault := _why_not_repeatable(node, uniformity, written)):
            return needed, Obstacle(f"{who} depend on this, which {fault}.", node.line)
    return needed, None


def _helper(program: Program, kind: Helper, warps: range) -> Role:
    needed, obstacle = _needed_by(program, kind)
    if obstacle:
        hint = "The producer is a warp of its own. tw.broadcast(value) hands it one thread's value."
        raise UnsupportedError(obstacle.reason, hint, obstacle.line)
    body = copied(program.body, needed.__contains__)
    renamed = {output.variable: replace(output.variable) for node in walk(body) for output in node.writes}

    def rename(registers: Registers) -> Registers:
        return Registers(renamed.get(registers.variable, registers.variable), registers.indices)

    def change(node: Node) -> Body | None:
        if isinstance(node, Op):
            node.inputs = tuple(rename(o) if isinstance(o, Registers) else o for o in node.inputs)
            node.outputs = tuple(map(rename, node.outputs))
            if isinstance(kind, Producer) and isinstance(node.instruction, GroupIndex):
                return _in_the_group_served(node, kind, program.consumer_warps)
        elif isinstance(node, If) and isinstance(node.condition, Registers):
            node.condition = rename(node.condition)
        elif (
            isinstance(node, ProducerSection)
            and node.producer
            and node.warps * node.producer.serves.groups < len(warps)
        ):
            return [Role(node.body, warps[: node.warps], line=node.line)]
        elif isinstance(node, Broadcast):
            node.result = rename(node.result)
        return node.body if isinstance(node, HelperSection | InEveryRole | Role) else None

    rewrite(body, change)
    if program.target.has(Feature.DEPENDENT_LAUNCH):
        _await_earlier_grids(body)
    if kind is MmaSection and program.blocks_in_mmas > 1:
        branch, body = body, []
        rank = computed(body, SpecialRegister("cluster_ctarank"))
        body.append(If(computed(body, Elementwise("eq", dtypes.int32), rank, 0, boolean=True), branch))
    return Role(body, warps)


def _in_the_group_served(op: Op, producer: Producer, consumer_warps: int) -> Body:
    """A producer of a group works out the author's indices as that group's first warp does."""
    body: Body = []
    if isinstance(op.instruction, GroupIndex) and op.instruction.first_warp < consumer_warps:
        group = computed(body, GroupIndex(producer.first_warp, 1), *op.inputs)
        first, warps, _ = producer.serves
        op.inputs = (computed(body, Elementwise("fma", dtypes.int32), group, warps, first),)
    return [*body, op]


def _await_earlier_grids(body: Body) -> None:
    """Just before its loads, so that the producer works out its first task meanwhile. Repeating the wait is free.

    It allows the next grid only after this wait too, so no more than two ever overlap.
    """
    for at, node in enumerate(body):
        does = node.instruction if isinstance(node, Op) else None
        if does and (does.traits.reads is Space.GLOBAL or isinstance(does, AllowNextGrid)):
            return body.insert(at, Op(AwaitEarlierGrids(), (), (), line=node.line))
        for inner in node.bodies:
            _await_earlier_grids(inner)
    return None


def _why_not_repeatable(node: Node, uniformity: Uniformity, written: set[int]) -> str | None:
    if isinstance(node, Op) and not (traits := node.instruction.traits).pure:
        if traits.reads is not Space.GLOBAL or traits.writes:
            return "cannot be run twice"
        if node.tensor in written:
            return "cannot be run twice: the kernel writes to that tensor, or to one that overlaps it"
    differs = uniformity.of(*node.reads) if isinstance(node, If) else uniformity.of(*node.writes)
    if isinstance(node, Exit):
        differs = uniformity.of_reaching(node)
    return "differs between threads" if differs & Varies.IN_BLOCK else None


def _expand_meetings(program: Program, helpers: list[Role], producers: list[range]) -> None:
    readers = [(helper, {n.buffer for n in walk(helper.body) if isinstance(n, Broadcast)}) for helper in helpers]
    barriers: dict[tuple[range, ...], BlockBarriers] = {}

    def sync(node: Node, *meeting: range) -> Body:
        body: Body = []
        number = computed(body, BarrierNumber(barriers.setdefault(meeting, BlockBarriers(1, node.line))))
        return [*body, Op(SyncBarrier(WARP * sum(map(len, meeting))), (), (number,), line=node.line)]

    def expand(node: Node) -> Body | None:
        if isinstance(node, Rendezvous):
            return sync(node, node.warps, *producers)
        if not isinstance(node, Broadcast):
            return None
        meeting = range(program.consumer_warps), *(helper.warps for helper, read in readers if node.buffer in read)
        body = sync(node, *meeting)
        inputs = computed(body, BufferAddress(node.buffer)), Constant(dtypes.bool_, (True,))
        load = Op(Load(Space.SHARED, node.result.dtype), (node.result,), inputs, buffers=(node.buffer,), line=node.line)
        return [*body, load, *sync(node, *meeting)]

    rewrite(program.body, expand)
    rewrite(list(helpers), expand)
    program.block_barriers.extend(barriers.values())
