"""The one main loop of every matrix product. Its schedule, its step and its finish are arguments."""

import tilewright as tw
from tilewright.kernels.gemm_finishes import Finish, Inputs
from tilewright.kernels.gemm_schedules import Pieces, Schedule
from tilewright.kernels.gemm_steps import Step


@tw.kernel(warps=8)
def gemm(
    a: tw.Tensor, b: tw.Tensor, c: tw.Tensor, inputs: Inputs = (), scales: Inputs = (), pieces: Pieces | None = None,
    *, m: int = 128, n: int = 256, k: int = 64, stages: int | None = None, split: tuple[int, int] | None = None,
    transposed: bool = False, schedule: Schedule = Schedule(), step: Step = Step(), finish: Finish = Finish(),
) -> None:  # fmt: skip
    for dealt in tw.tasks(schedule.tasks(c, (m, n), pieces)):
        task = pieces.staggered(dealt) if pieces else dealt
        *batch, i, j = place = schedule.place(c, (m, n), pieces, task)
        first, stride = pieces.steps(task) if pieces else (0, 1)

        def operands(number: tw.Value) -> tuple[tw.GlobalTile, tw.GlobalTile]:
            depth = first + number * stride
            return a.tile((m, k), (*batch, i, depth)), b.tile((k, n), (*batch, depth, j))

        finish.prefetch(c, (m, n), place, inputs)
        total, depth = tw.accumulator((m, n), step.sum_type(a.dtype), warps=split, transposed=transposed), first
        for x, y in tw.stream(operands, tw.cdiv(tw.cdiv(a.shape[-1], k) - first, stride), stages=stages):
            step.add(total, x, y, split, scales, (i, depth, j))
            depth += stride
        # Worked out again here, it hides under the last MMAs, and only a loader needs it before the first.
        place = schedule.place(c, (m, n), pieces, task)
        if pieces and pieces.includes(task):
            pieces.keep(task, total)
        else:
            finish.store(c, place, total, inputs)
