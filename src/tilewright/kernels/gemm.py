"""The one main loop of every matrix product. Its schedule, its step and its finish are arguments."""

from collections.abc import Callable
from dataclasses import dataclass

import tilewright as tw
from tilewright.kernels.gemm_finishes import Finish, Inputs
from tilewright.kernels.gemm_schedules import Index, Place, Portion, Schedule
from tilewright.kernels.gemm_steps import Step


@dataclass(frozen=True)
class MainLoop:
    m: int
    n: int
    k: int
    stages: int | None = None
    split: tuple[int, int] | None = None
    transposed: bool = False
    step: Step = Step()

    def product(
        self, a: tw.Tensor, b: tw.Tensor, place: Place, scales: Inputs = (), first: Index = 0, stride: Index = 1,
        await_operands: Callable[[], None] | None = None,
    ) -> tw.Accumulator:  # fmt: skip
        """One tile of `a @ b`, summed over every `stride`th step from the `first`."""
        (*batch, i, j), m, n, k, step = place, self.m, self.n, self.k, self.step

        def operands(number: tw.Value) -> tuple[tw.GlobalTile, ...]:
            if await_operands and number == 0:
                await_operands()
            depth = first + number * stride
            pair = a.tile((m, k), (*batch, i, depth)), b.tile((k, n), (*batch, depth, j))
            return *pair, *step.streamed(scales, (m, n), (i, depth, j))

        total = tw.accumulator((m, n), step.sum_type(a.dtype), warps=self.split, transposed=self.transposed)
        depth, steps = first, tw.cdiv(tw.cdiv(a.shape[-1], k) - first, stride)
        for x, y, *streamed in tw.stream(operands, steps, stages=self.stages):
            step.add(total, x, y, self.split, (*streamed, *scales), (i, depth, j))
            depth += stride
        return total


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
