"""Who is running: indices, the scopes that share out tile operations, roles, and syncs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, NoReturn

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.nodes import AwaitReads, FinishReads, ProducerSection, Publish, Role, Scope, ops, walk
from tilewright.isa.barriers import ProxyFence, SyncBarrier, SyncCluster
from tilewright.isa.fences import Fence
from tilewright.isa.groups import WaitGroups
from tilewright.isa.machine import MemoryScope, Unit
from tilewright.isa.resources import BlockBarriers, Buffer
from tilewright.isa.special import BarrierNumber, GroupIndex, SpecialRegister
from tilewright.isa.warp import Elect, Shuffle, SyncWarp
from tilewright.isa.wgmma import WARPGROUP
from tilewright.language.core.branches import when
from tilewright.language.core.trace import current
from tilewright.language.core.values import Index, Value, as_value, int32
from tilewright.language.frontend.joins import SomeWarps
from tilewright.language.sync.orderings import ScopeName, check_choice, scope_named
from tilewright.layouts.thread import WARP, Factors, merged_factors
from tilewright.targets import Feature


def special(name: str) -> Value:
    return Value(current().compute(SpecialRegister(name), dtypes.int32, 1))


def thread_index() -> Value:
    """This thread's index within its scope: the block, or a role, warpgroup or warp."""
    scope = current().at.scope
    index = special("tid.x") - scope.first_warp * WARP
    return index % (scope.warps * WARP) if scope.groups > 1 else index


def lane_index() -> Value:
    """This thread's index within its warp."""
    return special("tid.x") % WARP


def _warp_in_block() -> Value:
    trace = current()

    def make() -> Value:
        # The shuffle tells ptxas that the lanes agree, and it can then use uniform registers.
        with trace.in_prologue():
            shuffle = Shuffle("idx", dtypes.int32, same_lane_for_all=True)
            return Value(trace.compute(shuffle, dtypes.int32, 1, (special("tid.x") // WARP)._operand, int32(0)))

    return trace.once(_warp_in_block, make)


def warp_index() -> Value:
    """This warp's index within its scope."""
    scope = current().at.scope
    index = _group_index(scope.first_warp, 1)
    return index % scope.warps if scope.groups > 1 else index


def warp_count() -> int:
    """How many warps the scope has."""
    return current().at.scope.warps


def group_index() -> Index:
    scope = current().at.scope
    return _group_index(scope.first_warp, scope.warps) if scope.groups > 1 else 0


def _group_index(first_warp: int, warps: int) -> Value:
    return Value(current().compute(GroupIndex(first_warp, warps), dtypes.int32, 1, _warp_in_block()._operand))


def _axis(axis: int) -> str:
    if axis not in (0, 1, 2):
        raise InvalidValueError(f"A grid's axes are 0, 1 and 2, not {axis!r}.")
    return "xyz"[axis]


def block_index(axis: int = 0) -> Value:
    """This block's place in the grid."""
    return special(f"ctaid.{_axis(axis)}")


def block_count(axis: int = 0) -> Value:
    """How many blocks the grid has along `axis`."""
    return special(f"nctaid.{_axis(axis)}")


def cluster_rank() -> Index:
    """This block's index within its cluster."""
    return special("cluster_ctarank") if current().program.cluster_size > 1 else 0


def cluster_shape() -> tuple[int, int]:
    """The blocks along each side of a cluster, as Python ints."""
    return current().program.cluster


def position_of(index: Value, factors: Factors, rank: int) -> list[Index]:
    """How far along each axis the digits of a lane, warp or thread index move."""
    position: list[Index] = [0] * rank
    for size, axis, step in merged_factors(factors):
        if axis is not None:
            position[axis] = position[axis] + index % size * step
        index = index // size
    return position


def is_first_copy(factors: Factors) -> Value | bool:
    """Where several threads hold the same elements, true in just one of them."""
    first: Value | bool = True
    below = 1
    for size, axis, _ in merged_factors(factors):
        if axis is None:
            first = (thread_index() // below % size == 0) & first
        below *= size
    return first


def elected_lane() -> Value:
    trace = current()
    return Value(trace.compute(Elect(), dtypes.bool_, 1)) if trace.target.has(Feature.TMA) else lane_index() == 0


@contextmanager
def one_thread() -> Iterator[None]:
    with when(warp_count() == 1 or warp_index() == 0), when(elected_lane()):
        yield


@contextmanager
def _groups_of(warps: int, what: str) -> Iterator[Index]:
    trace = current()
    outer = trace.at.scope
    if outer.warps % warps or outer.first_warp % warps:
        raise InvalidValueError(f"{outer.warps} warps, starting at warp {outer.first_warp}, do not divide into {what}.")
    index = _group_index(outer.first_warp, warps) if outer.warps > warps else as_value(0)
    index = index % (outer.warps // warps) if outer.groups > 1 else index
    with trace.changed(scope=Scope(outer.first_warp, warps, outer.groups * outer.warps // warps)):
        yield index


def warp_scope() -> AbstractContextManager[Index]:
    """Inside it, each warp runs tile operations on its own. `as` gives the warp's index."""
    return _groups_of(1, "warps")


def warpgroup_scope() -> AbstractContextManager[Index]:
    """Inside it, each group of four warps runs tile operations on its own. `as` gives the group's index."""
    return _groups_of(WARPGROUP, "warpgroups of four")


@dataclass(frozen=True)
class RoleBlock(SomeWarps):
    warps: range
    registers: int | None

    @contextmanager
    def inside(self) -> Iterator[None]:
        node = current().add(Role([], self.warps, self.registers))
        with current().inside(node.body, scope=Scope(self.warps.start, len(self.warps))):
            yield

    def __enter__(self) -> NoReturn:
        raise UnsupportedError("A role needs a function whose source can be read, and that has no try or yield.")

    def __exit__(self, *error: object) -> None:
        pass


def role(warps: range | int, *, registers: int | None = None) -> AbstractContextManager[None]:
    """`with tw.role(range(4)):` runs its body in those warps of the scope alone, as a scope of their own.

    `registers` sets how many each of their threads has. That takes whole warpgroups and sm_90 or later.
    """
    trace = current()
    scope = trace.at.scope
    warps = range(warps, warps + 1) if isinstance(warps, int) else warps
    if not isinstance(warps, range):
        raise InvalidTypeError(f"A role's warps are a Python int or range, not {warps!r}.")
    if scope.groups > 1:
        raise UnsupportedError("A role cannot stand inside a warp or warpgroup scope.")
    if warps.step != 1 or not 0 <= warps.start < warps.stop <= scope.warps:
        raise InvalidValueError(f"{warps} is not a run of the {scope.warps} warps that there are here.")
    warps = range(scope.first_warp + warps.start, scope.first_warp + warps.stop)
    if registers is not None:
        trace.target.require(Feature.SETMAXNREG, "setmaxnreg")
        if registers not in range(24, 257, 8) or warps.start % WARPGROUP or len(warps) % WARPGROUP:
            raise InvalidValueError("registers= takes a multiple of 8 from 24 to 256, for whole warpgroups.")
    return RoleBlock(warps, registers)


def sync_threads() -> None:
    """The bare barrier of the current scope."""
    trace = current()
    scope, program = trace.at.scope, trace.program
    if scope.warps == 1:
        trace.run(SyncWarp())
        return

    def reserve() -> BlockBarriers:
        program.block_barriers.append(BlockBarriers(scope.groups, trace.line()))
        return program.block_barriers[-1]

    number: Index = 0
    if scope != Scope(0, program.consumer_warps):
        barriers = trace.once((BlockBarriers, scope), reserve)
        number = Value(trace.compute(BarrierNumber(barriers), dtypes.int32, 1)) + group_index()
    trace.run(SyncBarrier(scope.warps * WARP), int32(number))


def staged_stores() -> list[bool]:
    """For each call of tw.store that goes through TMA, and so finishes after it returns: whether it is `once`."""
    return current().once(staged_stores, list)


def settle(*, every_store: bool = False) -> None:
    """Waits for what tile operations have left running, before other threads are told that it is done."""
    trace = current()
    trace.add(AwaitReads())
    trace.add(FinishReads())

    def await_stores() -> None:
        if any(every_store or not once for once in staged_stores()):
            trace.run(WaitGroups(Unit.TMA_STORE, 0))

    trace.later("place_syncs", await_stores)


def sync() -> None:
    """Waits until every thread of the scope is here, and has finished its loads, stores and MMAs."""
    settle()
    sync_threads()


def visited_buffers() -> dict[Buffer, bool]:
    """Those that other blocks of the cluster read or write, each with whether they do so by more than `send`."""
    return current().once(visited_buffers, dict)


def fence_visits() -> None:
    """After a wait for other blocks: orders what they did to this block's memory before its own TMA and MMAs."""
    trace = current()

    def fence() -> None:
        loads = (op for op in ops(trace.program.body) if op.instruction.traits.unit is Unit.TMA_LOAD)
        if visited_buffers() and any(buffer in visited_buffers() for op in loads for buffer in op.buffers):
            trace.run(ProxyFence())
        else:
            for buffer in visited_buffers():
                trace.add(Publish(buffer))

    if trace.program.cluster_size > 1:
        trace.later("place_syncs", fence)


def cluster_sync() -> None:
    """As `sync`, for every thread of every block in the cluster."""
    trace = current()

    def check() -> None:
        if any(isinstance(node, ProducerSection) for node in walk(trace.program.body)):
            raise UnsupportedError(
                "cluster_sync waits for every warp, and this kernel's streams have a producer that runs ahead.",
                "Use a tw.barrier with arrive(block=) instead.",
            )

    if trace.at.scope.warps * trace.at.scope.groups != trace.program.consumer_warps:
        raise UnsupportedError("cluster_sync needs every warp, so it cannot stand inside a role.")
    settle()
    trace.later("check_uniformity", check)
    trace.run(SyncCluster())
    fence_visits()


def fence(*, order: Literal["seq_cst", "acq_rel"] = "seq_cst", scope: ScopeName | None = None) -> None:
    """The threads of `scope` see this thread's earlier accesses before its later ones. By default that is all of them.

    An atomic write after it releases, and an atomic read before it acquires. Only "seq_cst" also keeps a write
    before a later read.
    """
    trace = current()
    check_choice("order", order, ("seq_cst", "acq_rel"))
    whom = scope_named(scope, MemoryScope.SYSTEM if trace.symmetric_tensors else MemoryScope.GPU)
    settle(every_store=True)
    trace.run(Fence(whom, order == "seq_cst" or not trace.target.has(Feature.MEMORY_ORDERS)))
