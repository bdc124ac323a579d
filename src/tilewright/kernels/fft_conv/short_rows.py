"""Causal convolution of rows so short that the plain sum beats the smallest transform. A thread has a row."""

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.layouts import Factor, ThreadLayout


def _by_rows(rows: int, size: int) -> ThreadLayout:
    return ThreadLayout((rows, size), (Factor(size, 1, 1),), (Factor(32, 0, 1),), (Factor(rows // 32, 0, 32),))


def _columns(x: tw.Tensor, shape: tuple[int, int], *index: Index) -> list[tw.Value]:
    tile = tw.convert(tw.load(x.tile(shape, (*index, 0))), like=_by_rows(*shape)).astype(tw.float32)
    return [tile[:, t : t + 1] for t in range(shape[1])]


def _sums(x: list[tw.Value], h: list[tw.Value], is_adjoint: bool, totals: list[tw.Value]) -> list[tw.Value]:
    totals = list(totals)
    for tap, gain in enumerate(h):
        for early in range(len(x) - tap):
            target, source = (early, early + tap) if is_adjoint else (early + tap, early)
            totals[target] = tw.fma(gain, x[source], totals[target])
    return totals


@tw.kernel(warps=2, blocks_per_sm=4)
def convolve_directly(x: tw.Tensor, h: tw.Tensor, out: tw.Tensor, *, size: int, is_adjoint: bool) -> None:
    """All three have the same leading axes."""
    shape = 32 * tw.warp_count(), size
    for index in tw.tasks((x.shape[0], tw.cdiv(x.shape[1], shape[0])), band=1):
        columns = _columns(x, shape, *index)
        zero = tw.zeros(columns[0].shape, like=columns[0])
        sums = tw.concatenate(_sums(columns, _columns(h, shape, *index), is_adjoint, [zero] * size), 1)
        tw.store(out.tile(shape, (*index, 0)), tw.convert(sums.astype(out.dtype), like=tw.zeros(shape)))


@tw.kernel(warps=1, blocks_per_sm=8)
def correlate_directly(x: tw.Tensor, h: tw.Tensor, out: tw.Tensor, *, size: int) -> None:
    """The adjoint of `[channels, batch, length]`, summed over the batch into `[channels, 1, taps]`."""
    shape = 32, size
    for channel in tw.tasks(x.shape[0]):
        totals = [tw.zeros((32, 1), like=_by_rows(32, 1))] * size
        for i in range(tw.cdiv(x.shape[1], 32)):
            totals = _sums(_columns(x, shape, channel, i), _columns(h, shape, channel, i), True, totals)
        tw.store(
            out.tile((1, size), (channel, 0, 0)), tw.concatenate(totals, 1).sum(0, keepdims=True).astype(out.dtype)
        )
