"""The one main loop of every matrix product. Its schedule, its step and its finish are arguments."""

import tilewright as tw
from tilewright.kernels.gemm_finishes import Finish, Inputs
from tilewright.kernels.gemm_schedules import Portion, Schedule
from tilewright.kernels.gemm_steps import Step


@tw.kernel(warps=8)
def gemm(
    a: tw.Tensor, b: tw.Tensor, c: tw.Tensor, inputs: Inputs = (), scales: Inputs = (), portion: Portion | None = None,
    *, m: int = 128, n: int = 256, k: int = 64, stages: int | None = None, split: tuple[int, int] | None = None,
    transposed: bool = False, schedule: Schedule = Schedule(), step: Step = Step(), finish: Finish = Finish(),
) -> None:  # fmt: skip
    portion = portion or schedule.everything(c, (m, n))
    for task in tw.tasks(portion.tasks()):
        *batch, i, j = place = schedule.place(c, (m, n), portion, task)
        first, stride = portion.steps(task)

        def operands(number: tw.Value) -> tuple[tw.GlobalTile, ...]:
            depth = first + number * stride
            pair = a.tile((m, k), (*batch, i, depth)), b.tile((k, n), (*batch, depth, j))
            return *pair, *step.streamed(scales, (m, n), (i, depth, j))

        finish.prefetch(c, (m, n), place, inputs)
        total, depth = tw.accumulator((m, n), step.sum_type(a.dtype), warps=split, transposed=transposed), first
        for x, y, *streamed in tw.stream(operands, tw.cdiv(tw.cdiv(a.shape[-1], k) - first, stride), stages=stages):
            step.add(total, x, y, split, (*streamed, *scales), (i, depth, j))
            depth += stride
        if portion.sums:
            portion.keep(task, total)
        else:
            # Worked out again here, the place hides under the last MMAs: only a loader needs it before the first.
            finish.store(c, schedule.place(c, (m, n), portion, task), total, inputs)
