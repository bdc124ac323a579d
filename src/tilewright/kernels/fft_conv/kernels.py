"""Convolution by the Fourier transform, a block at a time.

`out[t]` is the sum of `h[t - s] * x[s]` over `s`; in the adjoint, that of `h[s - t] * x[s]`. So a block of `x` reaches
a block of `out` through a window of `h`: the block at the distance between them, and the block before that one.
All three are `[batch, channels, length]`, and `h[0]` is the first element of `h`'s block number `origin`.
"""

from math import prod

import tilewright as tw
from tilewright.kernels.fft_conv.fourier import Blocking, Fourier, Tables, fetch_block, send_block, shared_pair

_RUN = 1024


@tw.kernel
def convolve_rows(
    x: tw.Tensor, h: tw.Tensor, out: tw.Tensor, tables: Tables, rows: tw.Value,
    *, blocking: Blocking, origin: int, is_adjoint: bool,
) -> None:  # fmt: skip
    """For rows of one block. A task transforms a channel's filter, and keeps it for that many `rows` of the batch."""
    fourier, shape = Fourier(tables, blocking), blocking.shape
    blocks, spare, result = tw.shared(shape, x.dtype, count=2), shared_pair(shape, x.dtype), tw.shared(shape, x.dtype)
    for channel, group in tw.tasks((x.shape[1], tw.cdiv(x.shape[0], rows)), band=1):
        first, stop = group * rows, min(group * rows + rows, x.shape[0])
        window = (blocks[1 - first % 2], spare.real)[: origin + 1]
        for back, matrix in enumerate(window):
            fetch_block(matrix, h, 0, channel, origin - back)
        fetch_block(blocks[first % 2], x, first, channel, 0)
        tw.copy_wait(1)
        gains = fourier.forward(*window) * (1 / prod(shape))
        for row in range(first, stop):
            tw.copy_wait()
            if row + 1 < stop:
                fetch_block(blocks[1 - row % 2], x, row + 1, channel, 0)
            if row > first:
                send_block(result, out, row - 1, channel, 0)
            product = fourier.forward(blocks[row % 2]) * (gains.conj() if is_adjoint else gains)
            tw.store(result, fourier.inverse(product, spare).astype(out.dtype))
        tw.sync()
        send_block(result, out, stop - 1, channel, 0)


@tw.kernel
def convolve_blocks(
    x: tw.Tensor, h: tw.Tensor, out: tw.Tensor, tables: Tables, origin: tw.Value, rows: tw.Value,
    *, blocking: Blocking, has_before: bool, is_adjoint: bool,
) -> None:  # fmt: skip
    """A task adds up the few spectra that make one block of `out`, over that many `rows` of the batch."""
    fourier, shape, size = Fourier(tables, blocking), blocking.shape, prod(blocking.shape)
    blocks, window = tw.shared(shape, x.dtype, count=2), [tw.shared(shape, x.dtype, count=2) for _ in range(2)]
    nearest, farthest = -origin, tw.cdiv(h.shape[2], size) - origin - (not has_before)
    for channel, group, i in tw.tasks((out.shape[1], out.shape[0], tw.cdiv(out.shape[2], size)), band=1):
        low, high = (i + nearest, i + farthest) if is_adjoint else (i - farthest, i - nearest)
        first = tw.maximum(low, 0)
        span = tw.maximum(tw.minimum(high + 1, tw.cdiv(x.shape[2], size)) - first, 0)

        def fetch(term: tw.Value | int) -> None:
            if term < rows * span:
                row, j = group * rows + term // span, first + term % span
                fetch_block(blocks[term % 2], x, row, channel, j)
                for back in range(1 + has_before):
                    fetch_block(
                        window[back][term % 2], h, row, channel, origin - back + (j - i if is_adjoint else i - j)
                    )

        fetch(0)
        total = tw.Complex(0, tw.accumulator(shape))
        for term in range(rows * span):
            tw.copy_wait()
            fetch(term + 1)
            gains = fourier.forward(window[0][term % 2], window[1][term % 2] if has_before else None)
            total += fourier.forward(blocks[term % 2]) * (gains.conj() if is_adjoint else gains)
        result = fourier.inverse(total * (1 / size), tw.Complex(window[0][0], window[1][0]))
        tw.store(blocks[0], result.astype(out.dtype))
        tw.sync()
        send_block(blocks[0], out, group, channel, i)
        tw.sync()


@tw.kernel(warps=4, blocks_per_sm=8)
def wrap_around(x: tw.Tensor, out: tw.Tensor, period: tw.Value, start: tw.Value, reach: tw.Value) -> None:
    """`out[start + t]` is the sum of the elements of `x` at `t` modulo `period`, or zero where `t <= -reach`."""
    for row, channel, i in tw.tasks(out.grid(_RUN), band=1):
        total, first = tw.zeros(_RUN), i * _RUN - start
        for shift in range(0, x.shape[2] + reach, period):
            total += tw.load(x.tile(_RUN, at=(row, channel, first + shift)), like=total)
        (place,) = tw.indices(total)
        tw.store(out.tile(_RUN, (row, channel, i)), tw.where(first + place > -reach, total, 0).astype(out.dtype))
