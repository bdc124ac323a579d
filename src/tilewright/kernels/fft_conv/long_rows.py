"""Convolution of many blocks with many, in n log n.

At each frequency, the sum of `kernels.py` is itself a convolution: of the blocks' spectra with the windows'. So all are
transformed once, into memory; that convolution is done by a second transform, from block to block; and its results are
transformed back. Spectra are `[batch, channels, blocks, 2 * frequencies]`.
"""

from math import prod

import tilewright as tw
from tilewright.kernels.fft_conv.butterflies import Butterflies, Radices
from tilewright.kernels.fft_conv.fourier import (
    Blocking,
    Fourier,
    Tables,
    fetch_block,
    load_interleaved,
    send_block,
    shared_pair,
    store_interleaved,
)


def _spectrum(spectra: tw.Tensor, shape: tuple[int, int], *block: tw.Value) -> tw.GlobalTile:
    return spectra.tile((shape[0], 2 * shape[1]), (*block, 0))


@tw.kernel
def transform_blocks(
    x: tw.Tensor, spectra: tw.Tensor, tables: Tables, first: tw.Value, *, blocking: Blocking, has_before: bool
) -> None:
    """From block number `first` on. Here and in `invert_blocks`, `spectra` has the blocks as stacked matrices."""
    fourier, shape = Fourier(tables, blocking), blocking.shape
    window = [tw.shared(shape, x.dtype) for _ in range(1 + has_before)]
    for row, channel, i in tw.tasks((*spectra.shape[:2], spectra.shape[2] // shape[0]), band=1):
        for back, matrix in enumerate(window):
            fetch_block(matrix, x, row, channel, first + i - back)
        tw.copy_wait()
        store_interleaved(_spectrum(spectra, shape, row, channel, i), fourier.forward(*window))
        tw.sync()


@tw.kernel
def invert_blocks(spectra: tw.Tensor, out: tw.Tensor, tables: Tables, *, blocking: Blocking) -> None:
    fourier, shape = Fourier(tables, blocking), blocking.shape
    spare, result = shared_pair(shape, out.dtype), tw.shared(shape, out.dtype)
    like = tw.interleave(tw.accumulator(shape), tw.accumulator(shape))
    for block in tw.tasks(out.grid(prod(shape)), band=1):
        z = load_interleaved(_spectrum(spectra, shape, *block), like)
        tw.store(result, fourier.inverse(z, spare).astype(out.dtype))
        tw.sync()
        send_block(result, out, *block)


@tw.kernel
def convolve_spectra(
    x: tw.Tensor, h: tw.Tensor, origin: tw.Value, rows: tw.Value, scale: tw.Value, *, radices: Radices, is_adjoint: bool
) -> None:
    """In place. A task transforms some frequencies of a channel's filter, and keeps them for that many `rows`."""
    butterflies, parts = Butterflies(radices), x.shape[3] // (2 * radices.width)
    for channel, group, part in tw.tasks((x.shape[1], tw.cdiv(x.shape[0], rows), parts), band=1):
        gains = [(z.conj() if is_adjoint else z) * scale for z in butterflies.forward(h[0, channel], part, origin)]
        stop = min(group * rows + rows, x.shape[0])
        for row in range(group * rows, stop):
            if row + 1 < stop:
                butterflies.prefetch(x[row + 1, channel], part)
            points = butterflies.forward(x[row, channel], part)
            butterflies.inverse([z * gain for z, gain in zip(points, gains, strict=True)], x[row, channel], part)


@tw.kernel
def correlate_spectra(
    x: tw.Tensor, h: tw.Tensor, out: tw.Tensor, origin: tw.Value, scale: tw.Value, *, radices: Radices
) -> None:
    """The adjoint, with a filter for each row, summed over the batch."""
    butterflies = Butterflies(radices)
    for channel, part in tw.tasks((x.shape[1], x.shape[3] // (2 * radices.width)), band=1):
        totals = butterflies.zeros()
        for row in range(x.shape[0]):
            points, gains = (
                butterflies.forward(x[row, channel], part),
                butterflies.forward(h[row, channel], part, origin),
            )
            totals = [total + z * gain.conj() for total, z, gain in zip(totals, points, gains, strict=True)]
        butterflies.inverse([total * scale for total in totals], out[0, channel], part)
