"""From sm_90 on, a kernel starts while the one before it ends. It waits for that one, and then allows the next."""

from tilewright.errors import UnsupportedError
from tilewright.ir.nodes import ops
from tilewright.isa.barriers import AllowNextGrid, AwaitEarlierGrids
from tilewright.isa.machine import Space
from tilewright.language.core.trace import current
from tilewright.language.frontend.joins import is_sure_to_run
from tilewright.targets import Feature


def _waits_by_hand() -> list[bool]:
    return current().once(_waits_by_hand, list)


def allows_by_hand() -> list[bool]:
    return current().once(allows_by_hand, list)


def _wait() -> None:
    if (trace := current()).target.has(Feature.DEPENDENT_LAUNCH):
        trace.run(AwaitEarlierGrids())


def wait_for_previous_kernel() -> None:
    """Waits here, and not at the kernel's start, for the kernel before it to end. It matters from sm_90 on.

    Every thread must reach it. Before it, write no tensor, and read only what that kernel does not write.
    """
    trace = current()
    if not is_sure_to_run() or _waits_by_hand():
        raise UnsupportedError("wait_for_previous_kernel must stand once, where every thread is sure to reach it.")
    if trace.late_stores or any(op.instruction.traits.writes is Space.GLOBAL for op in ops(trace.program.body)):
        raise UnsupportedError(
            "This kernel writes a tensor before wait_for_previous_kernel.",
            "The previous kernel may still be using that memory for a tensor that has since been freed.",
        )
    if allows_by_hand():
        raise UnsupportedError(
            "This kernel calls allow_next_kernel before wait_for_previous_kernel.",
            "The next kernel could then start while the previous one still writes what it reads early.",
        )
    _waits_by_hand().append(True)
    _wait()


def allow_next_kernel() -> None:
    """Lets the next kernel set itself up from here on, and not only near this one's end. It matters from sm_90 on.

    That kernel starts once a thread of every block has come here or the block has ended, and still waits for this one's
    results. A profiler counts that wait as its time. This may stand anywhere after `wait_for_previous_kernel`.
    """
    allows_by_hand().append(True)
    if (trace := current()).target.has(Feature.DEPENDENT_LAUNCH):
        trace.run(AllowNextGrid())


def wait_at_start_by_default() -> None:
    """The prologue touches no global memory, so at least that overlaps."""
    if not _waits_by_hand():
        with (trace := current()).moved(body=trace.start.body):
            _wait()
