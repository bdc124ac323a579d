"""The GEMM. Its tile scheduler, the step of its main loop and its epilogue are arguments."""

from contextlib import nullcontext

import tilewright as tw
from tilewright.kernels.gemm.cluster_split import ClusterSplit
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.gemm.split_k import Work
from tilewright.kernels.gemm.steps import Step
from tilewright.kernels.gemm.tile_scheduler import Schedule


@tw.kernel(warps=8)
def gemm(
    a: tw.Tensor,
    b: tw.Tensor,
    c: tw.Tensor,
    inputs: Inputs = (),
    scales: Inputs = (),
    work: Work | None = None,
    *,
    m: int = 128,
    n: int = 256,
    k: int = 64,
    stages: int | None = None,
    split: tuple[int, int] | None = None,
    transposed: bool = False,
    ping_pong: bool = False,
    prefetched: int = 0,
    in_cluster: ClusterSplit = ClusterSplit(),
    schedule: Schedule = Schedule(),
    step: Step = Step(),
    epilogue: Epilogue = Epilogue(),
) -> None:
    loop, tile = MainLoop(m, n, k, stages, split, transposed, step, ping_pong), (m, n)
    work = work or Work(0, schedule.groups(c, in_cluster.group(tile)))
    if prefetched:
        task = work.first_task()
        loop.prefetch(a, b, work.place(schedule, c, tile, task, in_cluster), work.share(task, in_cluster), prefetched)
        tw.wait_for_previous_kernel()
    with tw.warpgroup_scope() if ping_pong else nullcontext():
        for task in tw.tasks(work.tasks(), among="groups" if ping_pong else "blocks"):
            place = work.place(schedule, c, tile, task, in_cluster)
            epilogue.prefetch(c, tile, place, inputs)
            total = loop.product(a, b, place, scales, work.share(task, in_cluster))
            if ping_pong and work.is_blocks_last(task):
                tw.allow_next_kernel()  # with two producers, the compiler cannot tell which ends last
            if work.partial_sums:
                work.store_partial_sum(task, total)
                continue
            # Worked out again here, the place hides under the last MMAs: only a producer needs it before the first.
            place = work.place(schedule, c, tile, task, in_cluster)
            if in_cluster.splits > 1:
                in_cluster.add_and_store(c, place, total, inputs, epilogue, task, work.is_blocks_last(task))
            else:
                epilogue.store(c, place, total, inputs)
