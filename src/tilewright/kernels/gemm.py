"""The matrix product on one GPU. Its schedule, its step and its finish are arguments."""

import tilewright as tw
from tilewright.kernels.gemm_finishes import Finish, Inputs
from tilewright.kernels.gemm_loop import MainLoop
from tilewright.kernels.gemm_schedules import Portion, Schedule
from tilewright.kernels.gemm_steps import Step


@tw.kernel(warps=8)
def gemm(
    a: tw.Tensor, b: tw.Tensor, c: tw.Tensor, inputs: Inputs = (), scales: Inputs = (), portion: Portion | None = None,
    *, m: int = 128, n: int = 256, k: int = 64, stages: int | None = None, split: tuple[int, int] | None = None,
    transposed: bool = False, schedule: Schedule = Schedule(), step: Step = Step(), finish: Finish = Finish(),
) -> None:  # fmt: skip
    loop, portion = MainLoop(m, n, k, stages, split, transposed, step), portion or schedule.everything(c, (m, n))
    for task in tw.tasks(portion.tasks()):
        place, (first, stride) = schedule.place(c, (m, n), portion, task), portion.steps(task)
        finish.prefetch(c, (m, n), place, inputs)
        total = loop.product(a, b, place, scales, first, stride)
        if portion.sums:
            portion.keep(task, total)
        else:
            # Worked out again here, the place hides under the last MMAs: only a loader needs it before the first.
            finish.store(c, schedule.place(c, (m, n), portion, task), total, inputs)
