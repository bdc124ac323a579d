"""What every warp runs first and last: barriers are set up, tensor memory is allocated, and a cluster syncs."""

from tilewright.ir.passes.warp_specialisation import thread_count
from tilewright.ir.program import Program
from tilewright.isa.barriers import SyncBarrier, SyncCluster
from tilewright.isa.groups import WaitGroups
from tilewright.isa.machine import Unit
from tilewright.isa.mbarrier import InitFence
from tilewright.isa.tma import PrefetchMap
from tilewright.language.core.branches import when
from tilewright.language.core.trace import current
from tilewright.language.core.values import int32
from tilewright.language.memory.tma import tensor_maps
from tilewright.language.mma.tensor_memory import allocation
from tilewright.language.sync.barriers import all_barriers
from tilewright.language.sync.dependent_launch import wait_at_start_by_default
from tilewright.language.sync.scopes import special, staged_stores, visited_buffers
from tilewright.targets import Feature


def add_prologue_and_epilogue(program: Program) -> None:
    trace, in_cluster = current(), program.cluster_size > 1
    with trace.in_prologue():
        if all_barriers() or tensor_maps():
            with when(special("tid.x") == 0):
                used = program.parameters()
                for parameter in tensor_maps().values():
                    if not parameter.ranks and parameter in used:
                        trace.run(PrefetchMap(parameter))
                for barriers in all_barriers():
                    barriers._initialise()
                if all_barriers() and trace.target.has(Feature.CLUSTERS):
                    trace.run(InitFence())
        if in_cluster:
            trace.run(SyncCluster(relaxed=True))  # the fence above has published the barriers
        elif all_barriers():
            trace.run(SyncBarrier(thread_count(program)), int32(0))
        if allocation().columns:
            allocation().make()
    wait_at_start_by_default()
    with trace.moved(body=program.epilogue):
        if staged_stores():
            trace.run(WaitGroups(Unit.TMA_STORE, 0, reads_only=True))
        if in_cluster:
            # A block's memory must outlast its peers' arrivals, and their loads and stores. It has awaited their sends.
            trace.run(SyncCluster(relaxed=not any(visited_buffers().values())))
        if allocation().columns:
            allocation().free()
