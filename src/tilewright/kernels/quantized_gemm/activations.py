"""The kernels that prepare activations for packed weights."""

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.layouts import ThreadLayout

_RUN = 2048


@tw.kernel(warps=4)
def permute_columns(source: tw.Tensor, order: tw.Tensor, out: tw.Tensor, *, undoes: bool = False) -> None:
    """`out = source[:, order]`, or `out[:, order] = source`."""
    shape = 8, 128
    for place in tw.tasks(out.grid(*shape), band=1):
        taken, given = (source, out[:, order]) if undoes else (source[:, order], out)
        values = tw.load(taken.tile(shape, place), like=ThreadLayout.spread(shape, 4, vector=1))
        tw.store(given.tile(shape, place), values)


@tw.kernel(warps=8)
def narrow_rows(
    x: tw.Tensor, out: tw.Tensor, factors: tw.Tensor, over_gain: tw.Value, of_columns: tw.Tensor | None = None
) -> None:
    """`x`, times a row `of_columns`, as float16, whatever its range.

    Each row is divided by the power of two that puts its largest near the top of the range. Elements down to 2^-31
    of that one are then exact. `factors`, a column, gets that power times `over_gain`.
    """

    def run_at(row: tw.Value, step: Index) -> tw.Value:
        values = tw.load(x.tile(_RUN, (row, step))).astype(tw.float32)
        return values * tw.load(of_columns.tile(_RUN, (0, step)), like=values) if of_columns else values

    for row in tw.tasks(x.shape[0]):
        largest = tw.zeros(_RUN)
        for step in range(x.grid(_RUN)[1]):
            size = abs(run_at(row, step))
            largest = tw.maximum(largest, tw.where(size < float("inf"), size, 0))
        biased = tw.maximum((largest.max().view(tw.int32) >> 23) - 14, 1)
        for step in range(x.grid(_RUN)[1]):
            scaled = run_at(row, step) * (254 - biased << 23).view(tw.float32)
            tw.store(out.tile(_RUN, (row, step)), scaled.astype(out.dtype))
        if tw.thread_index() == 0:
            factors[row, 0] = (biased << 23).view(tw.float32) * over_gain
