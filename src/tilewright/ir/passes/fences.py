"""Proxy fences: TMA and wgmma are not ordered with a thread's own accesses to memory without one."""

from itertools import islice

from tilewright.ir.nodes import Body, FinishReads, Node, Op, Publish, all_bodies, ops, rewrite
from tilewright.ir.passes.allocate import overlapping
from tilewright.ir.program import Program
from tilewright.isa.barriers import ProxyFence
from tilewright.isa.inline import InlinePtx
from tilewright.isa.machine import Space, Unit
from tilewright.isa.matrix_move import StoreMatrix
from tilewright.isa.memory import Store
from tilewright.isa.resources import Buffer


def _fence(beside: Node, space: Space = Space.SHARED) -> Op:
    return Op(ProxyFence(space), (), (), line=beside.line)


def _read_by_threads(body: Body) -> set[Buffer]:
    readers = (op for op in ops(body) if op.instruction.traits.reads is Space.SHARED)
    return {buffer for op in readers if not op.instruction.traits.async_proxy for buffer in op.buffers}


def place_proxy_fences(program: Program) -> None:
    _fence_writes(program)
    _fence_reads(program)


def _fence_writes(program: Program) -> None:
    async_readers = (op for op in ops(program.body) if op.instruction.traits.async_proxy)
    read_asynchronously = {b for op in async_readers if op.instruction.traits.reads is Space.SHARED for b in op.buffers}
    written = program.with_aliases(program.written_tensors())
    stores = (op for op in ops(program.body) if isinstance(op.instruction, Store | InlinePtx))
    by_threads = program.with_aliases(
        op.tensor for op in stores if op.tensor is not None and op.instruction.traits.writes
    )
    at_risk: dict[Unit | None, set[int]] = {Unit.TMA_LOAD: written, Unit.TMA_STORE: by_threads}

    def place(node: Node) -> Body | None:
        if isinstance(node, Op) and node.tensor in at_risk.get(node.instruction.traits.unit, ()):
            return [_fence(node, Space.GLOBAL), node]
        if isinstance(node, Publish):
            return [_fence(node)] if node.buffer in read_asynchronously else []
        return None

    for body in all_bodies(program.body):
        body[:] = [node for at, node in enumerate(body) if not _is_published_again(node, body, at)]
    rewrite(program.body, place)


def _is_published_again(node: Node, body: Body, at: int) -> bool:
    """Whether only arithmetic and stores lie between it and another for the same buffer."""
    if not isinstance(node, Publish):
        return False
    for later in islice(body, at + 1, None):
        if not (isinstance(later, Op) and (later.instruction.traits.pure or _is_plain_store(later))):
            return isinstance(later, Publish) and later.buffer is node.buffer
    return False


def _is_plain_store(op: Op) -> bool:
    return isinstance(op.instruction, StoreMatrix) or (
        isinstance(op.instruction, Store) and not op.instruction.ordering
    )


def _fence_reads(program: Program) -> None:
    """Seen on an H100: a load from shared memory just before a barrier's arrival got the next refill's data."""
    refilled = {b for op in ops(program.body) if op.instruction.traits.unit is Unit.TMA_LOAD for b in op.buffers}
    read = _read_by_threads(program.body)
    loose = {buffer for buffer in read if not buffer.copies_are_stages}
    if program.arena.inner:  # shared scopes reuse memory, so a buffer that TMA fills may lie where another was read
        refilled |= {other for buffer in refilled for other in overlapping(program, buffer)}

    def needs_fence(node: FinishReads, before: Body) -> bool:
        at_risk = {node.buffer} & read & refilled if node.buffer else loose & refilled
        for earlier in reversed(before if at_risk else []):
            if isinstance(earlier, Op) and earlier.instruction == ProxyFence():
                return False
            if at_risk & _read_by_threads([earlier]):
                break
        return bool(at_risk)

    for body in all_bodies(program.body):
        placed: Body = []
        for node in body:
            if not isinstance(node, FinishReads):
                placed.append(node)
            elif needs_fence(node, placed):
                placed.append(_fence(node))
        body[:] = placed
