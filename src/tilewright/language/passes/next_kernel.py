"""Lets the next kernel start where little of this one is left.

A kernel that starts early spends the time waiting, a profiler counts that as its work, and one that reads before it
waits sees stale data. So the point is late: only straight code, with no load or wait in it, follows.
"""

from tilewright.ir.nodes import Exit, HelperSection, Loop, Node, Op, Producer, ProducerSection, Role, walk
from tilewright.ir.passes.warp_specialisation import warps_of_helpers
from tilewright.ir.program import Program
from tilewright.isa.barriers import AllowNextGrid, AwaitEarlierGrids
from tilewright.isa.base import Varies
from tilewright.isa.counters import AwaitCount
from tilewright.isa.machine import Space
from tilewright.isa.signals import AwaitSignal
from tilewright.language.core.trace import current
from tilewright.language.sync.dependent_launch import allows_by_hand
from tilewright.targets import Feature


def allow_next_kernel_late(program: Program) -> None:
    """The first thread to signal speaks for its block. So where we cannot tell which is last, the block's end does."""
    if allows_by_hand() or not program.target.has(Feature.DEPENDENT_LAUNCH):
        return
    helping = set(walk([node for node in walk(program.body) if isinstance(node, HelperSection)]))
    lengthy = [node for node in walk(program.body) if node not in helping and _has_no_time_limit(node)]
    producers = {kind for kind in warps_of_helpers(program) if isinstance(kind, Producer)}
    if sum(producer.serves.groups for producer in producers) > 1 or _some_warps_may_lag(program, lengthy):
        return
    signal = Op(AllowNextGrid(), (), (), line=program.line)
    if lengthy and any(isinstance(node, ProducerSection) for node in walk(lengthy[-1:])):
        # The last loop is a stream's, so the producer ends no more than a ring of stages ahead.
        program.body.append(ProducerSection([signal], producers.pop()))
        return
    slow = (at for at, node in enumerate(program.body) if any(map(_takes_time, walk([node]))))
    program.body.insert(max(slow, default=len(program.body)) + 1, signal)


def _has_no_time_limit(node: Node) -> bool:
    return isinstance(node, Loop) or (isinstance(node, Op) and isinstance(node.instruction, AwaitCount | AwaitSignal))


def _takes_time(node: Node) -> bool:
    """The wait for the kernel before counts, so that no more than two ever overlap."""
    if isinstance(node, Op):
        does = node.instruction
        return does.traits.reads is Space.GLOBAL or isinstance(does, AwaitEarlierGrids) or _has_no_time_limit(node)
    return isinstance(node, Loop | ProducerSection)


def _some_warps_may_lag(program: Program, lengthy: list[Node]) -> bool:
    """Whether there is a loop that only some run, or that some leave sooner. A wait is followed by a sync."""
    in_roles = set(walk([node for node in walk(program.body) if isinstance(node, Role)]))
    loops = [node for node in lengthy if isinstance(node, Loop)]
    exits = [node for node in walk(list(loops)) if isinstance(node, Exit)]
    uniformity = current().uniformity
    assert uniformity
    return not in_roles.isdisjoint(loops) or any(uniformity.of_reaching(node) & Varies.IN_BLOCK for node in exits)
