"""Keeps the tensor cores busy where warps load for themselves and sync at every step.

mma.sync is not asynchronous, so what overlaps with it is decided by the order of the instructions.
ptxas moves no MMA into the next iteration, and no load from shared memory across a barrier or a cp.async.
"""

from dataclasses import replace
from itertools import takewhile
from typing import TypeGuard

from tilewright.ir.nodes import Block, Body, Exit, Loop, Node, Op, Refill, labels_left, rewrite, walk
from tilewright.ir.program import Program
from tilewright.ir.slicing import copied
from tilewright.isa.barriers import SyncBarrier
from tilewright.isa.machine import Space
from tilewright.isa.mma_sync import MmaSync
from tilewright.isa.special import Check


def overlap_loads(program: Program) -> None:
    rewrite(program.body, _rotated)
    for body in [program.body, *(inner for node in walk(program.body) for inner in node.bodies)]:
        for refill in [node for node in body if isinstance(node, Refill)]:
            _sink(body, refill)


def _is_mma(node: Node) -> TypeGuard[Op]:
    return isinstance(node, Op) and isinstance(node.instruction, MmaSync)


def _rotated(node: Node) -> Body | None:
    """Puts off a loop's last round of MMAs until the next iteration has synced and asked for its first operands.

    The first iteration, which has no such round to run, is peeled.
    """
    if not (isinstance(node, Block) and len(node.body) == 1 and isinstance(loop := node.body[0], Loop)):
        return None
    rounds = [inner for inner in loop.body if _is_mma(inner)]
    # A loop with several products has other work to fill the gap, and no registers to spare.
    if len(rounds) < 2 or len({mma.outputs[0].variable for mma in rounds}) > 1:
        return None
    last, start = rounds[-1], loop.body.index(rounds[0])
    head, tail = loop.body[:start], [inner for inner in loop.body[start:] if inner is not last]
    passed = list(walk(loop.body[loop.body.index(last) + 1 :] + head))
    total, operands = last.outputs[0].variable, set(last.variables())
    if (
        not any(isinstance(inner, Op) and isinstance(inner.instruction, SyncBarrier) for inner in head)
        or any(total in inner.variables() or any(o.variable in operands for o in inner.writes) for inner in passed)
        or any(isinstance(inner, Loop) for inner in passed)  # a slow copy, which needs the registers more
        or labels_left(tail)
        or labels_left(head) != {node.label}
    ):
        return None
    first_iteration, steady = copied(head + tail, lambda _: True), Block([Loop([*head, last, *tail], line=loop.line)])
    for inner in walk(head):
        if isinstance(inner, Exit) and inner.label is node.label:
            inner.label = steady.label
    return [replace(node, body=[*first_iteration, steady, replace(last)])]


def _may_pass(node: Node) -> bool:
    """Whether a refill can be put off until after `node`."""
    if not isinstance(node, Op):
        return False
    traits = node.instruction.traits
    only_reads_shared = traits.reads is Space.SHARED and not traits.writes
    return traits.pure or only_reads_shared or isinstance(node.instruction, Check)


def _sink(body: Body, refill: Refill) -> None:
    """Puts a refill after the loads of the first operands, so that the MMAs need not wait for its addresses."""
    start = body.index(refill)
    following = list(takewhile(_may_pass, body[start + 1 :]))
    passed = following[: next((i for i, node in enumerate(following) if _is_mma(node)), 0)]
    body[start : start + 1 + len(passed)] = passed + refill.body
