"""One kernel that gives the bits of any choice of tiles, to run while the better kernel is built.

An element's bits depend only on the order in which its products are summed, and tiles do not change that. Split-K
does, so this kernel takes each split's share in turn, and adds the partial sums as the choice would.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.main_loop import MainLoop, Share
from tilewright.kernels.gemm.tile_scheduler import Schedule


class Summation(NamedTuple):
    splits: Index
    run: Index  # this kernel's steps in one of the choice's


@tw.kernel(warps=8)
def stand_in(
    a: tw.Tensor,
    b: tw.Tensor,
    c: tw.Tensor,
    inputs: Inputs,
    tiles: tw.Value,
    first_of_tail: tw.Value,
    finer: tuple[tw.Value, tw.Value],
    before_tail: Summation,
    in_tail: Summation,
    *,
    loop: MainLoop,
    epilogue: Epilogue,
) -> None:
    """`finer` has the tiles down and across one of the choice's groups, so that its tail is the same tiles here."""
    tile, schedule = (loop.m, loop.n), Schedule(finer=finer)
    for number in tw.tasks(tiles):
        place = schedule.place_of_group(c, tile, number)
        splits, run = (tw.where(number < first_of_tail, *pair) for pair in zip(before_tail, in_tail, strict=True))
        epilogue.prefetch(c, tile, place, inputs)
        total = tw.accumulator(tile, loop.step.sum_type(a.dtype), warps=loop.split)
        total.set(tw.where(splits > 1, 0.0, -0.0))  # split-K starts from 0, and adding -0 changes nothing
        for split in range(splits):
            total += loop.product(a, b, place, share=Share(split, splits, run=run))
        epilogue.store(c, place, total, inputs)
