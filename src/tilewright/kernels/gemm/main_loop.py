"""The one main loop of every matrix product."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.gemm.epilogues import Inputs
from tilewright.kernels.gemm.steps import Step
from tilewright.kernels.gemm.tile_scheduler import Place


class Share(NamedTuple):
    """A split's steps along the depth. Splits take turns, so that together they read memory in order."""

    first: Index = 0
    splits: Index = 1
    in_step: bool = False  # whether all take as many steps, if some only through zeros
    run: tw.Value | None = None  # the steps of one turn, if that may be more than one

    def steps(self, whole: Index, k: int) -> Index:
        """Of `k` elements each, in a depth of `whole`."""
        turns = tw.cdiv(whole, k if self.run is None else k * self.run)
        own = tw.cdiv(turns if self.in_step else turns - self.first, self.splits)
        return own if self.run is None else own * self.run

    def depth(self, number: Index) -> Index:
        if self.run is None:
            return self.first + number * self.splits
        turn, within = divmod(tw.maximum(number, 0), tw.maximum(self.run, 0))
        return (self.first + turn * self.splits) * self.run + within


@dataclass(frozen=True)
class MainLoop:
    m: int
    n: int
    k: int
    stages: int | None = None
    split: tuple[int, int] | None = None
    transposed: bool = False
    step: Step = Step()
    in_turns: bool = False

    def product(
        self,
        a: tw.Tensor,
        b: tw.Tensor,
        place: Place,
        scales: Inputs = (),
        share: Share = Share(),
        await_operands: Callable[[], None] | None = None,
    ) -> tw.Accumulator:
        """One tile of `a @ b`, summed over that share of the depth. Past the product's edges it may hold garbage."""
        (*batch, i, j), m, n, k, step = place, self.m, self.n, self.k, self.step

        def operands(number: tw.Value) -> tuple[tw.GlobalTile, ...]:
            if await_operands and number == 0:
                await_operands()
            depth = share.depth(number)
            pair = a.tile((m, k), (*batch, i, depth), unfilled=0), b.tile((k, n), (*batch, depth, j), unfilled=1)
            return *pair, *step.streamed(scales, (m, k, n), (*batch, i, depth, j))

        total = tw.accumulator((m, n), step.sum_type(a.dtype), warps=self.split, transposed=self.transposed)
        number, steps = 0, share.steps(a.shape[-1], k)
        with tw.in_turns() if self.in_turns else nullcontext():
            for x, y, *streamed in tw.stream(operands, steps, stages=self.stages):
                step.add(total, x, y, self.split, (*streamed, *scales), (i, share.depth(number), j))
                number += 1
        return total

    def prefetch(self, a: tw.Tensor, b: tw.Tensor, place: Place, share: Share, steps: int) -> None:
        """Brings B's first tiles into L2, as may be done before the previous kernel ends. Each row takes others."""
        *batch, i, j = place
        for number in tw.loop(steps):
            depth = share.depth(number * tw.cdiv(a.shape[-2], self.m) + i)
            tw.prefetch(b.tile((self.k, self.n), (*batch, depth, j)))
