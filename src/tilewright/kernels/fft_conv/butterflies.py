"""The Fourier transform from block to block: of each frequency's sequence of values, by radix-2 butterflies in float32.

Spectra lie in memory as `[blocks, 2 * frequencies]`, with real and imaginary parts side by side.
"""

from cmath import exp
from collections.abc import Sequence
from math import pi
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.fft_conv.fourier import Spectrum, load_interleaved, store_interleaved
from tilewright.layouts import Factor, ThreadLayout


class Radices(NamedTuple):
    """A transform has `in_thread * across_warps` points, of which at most half are blocks and the rest padding."""

    in_thread: int
    across_warps: int
    width: int  # the frequencies of one task, a thread for each

    @property
    def points(self) -> int:
        return self.in_thread * self.across_warps


def _transformed(points: Sequence[Spectrum], size: int, sign: int) -> list[Spectrum]:
    """Of `points` followed by zeros."""
    if len(points) == 1:
        return [points[0]] * size
    even, odd = (_transformed(points[start::2], size // 2, sign) for start in (0, 1))
    odd = [_turned(z, sign * k / size) for k, z in enumerate(odd)]
    return [a + b for a, b in zip(even, odd, strict=True)] + [a - b for a, b in zip(even, odd, strict=True)]


def _turned(z: Spectrum, turns: float) -> Spectrum:
    if abs(turns) == 0.25:
        return tw.Complex(-z.imag, z.real) if turns > 0 else tw.Complex(z.imag, -z.real)
    return z * exp(2j * pi * turns) if turns else z


class Butterflies:
    """A transform is a list of tiles, with its points in an order that only the inverse needs to know."""

    def __init__(self, radices: Radices) -> None:
        self._count, self._rows, self._width = count, rows, width = radices
        pair, lanes, warps = Factor(2, 1, 1), (Factor(32, 1, 2),), (Factor(width // 32, 1, 64), Factor(rows, 0, 1))
        self._layout = ThreadLayout((rows, 2 * width), (pair,), lanes, warps)
        if rows > 1:
            self._room = tw.shared((count * rows, 2 * width), tw.float32, swizzle=0)
            self._spread = ThreadLayout((count, 2 * width), (pair, Factor(count // rows, 0, rows)), lanes, warps)
            row, _ = tw.indices(tw.deinterleave(tw.zeros(self._layout.shape, like=self._layout))[0])
            self._twiddles = [tw.exp(tw.Complex(0, row * (-2 * pi * k / radices.points))) for k in range(count)]

    def zeros(self) -> list[Spectrum]:
        layout, count = (self._spread, self._rows) if self._rows > 1 else (self._layout, self._count)
        return [tw.Complex(*tw.deinterleave(tw.zeros(layout.shape, like=layout))) for _ in range(count)]

    def prefetch(self, spectra: tw.Tensor, part: Index) -> None:
        tw.prefetch(spectra.tile((self._count * self._rows // 2, 2 * self._width), (0, part)))

    def forward(self, spectra: tw.Tensor, part: Index, origin: Index | None = None) -> list[Spectrum]:
        """That `part` of the frequencies. Block number `origin` is point 0, and those before it go round to the end."""
        half = self._count // 2
        starts = [self._rows * i for i in (range(half) if origin is None else (*range(half), *range(-half, 0)))]
        places = [(start if origin is None else start + origin, 2 * self._width * part) for start in starts]
        tiles = [spectra.tile(self._layout.shape, at=at) for at in places]
        points = _transformed([load_interleaved(tile, self._layout) for tile in tiles], self._count, -1)
        if self._rows == 1:
            return points
        twiddled = [z * twiddle for z, twiddle in zip(points, self._twiddles, strict=True)]
        return _transformed(self._exchanged(twiddled, self._by_point(), self._by_warp(), self._spread), self._rows, -1)

    def inverse(self, points: list[Spectrum], spectra: tw.Tensor, part: Index) -> None:
        """Stores the first half of the inverse, times the number of points."""
        if self._rows > 1:
            points = _transformed(points, self._rows, 1)
            points = self._exchanged(points, self._by_warp(), self._by_point(), self._layout)
            points = [z * twiddle.conj() for z, twiddle in zip(points, self._twiddles, strict=True)]
        for i, z in enumerate(_transformed(points, self._count, 1)[: self._count // 2]):
            store_interleaved(spectra.tile(self._layout.shape, (i, part)), z)

    def _by_point(self) -> list[tw.SharedTile]:
        return [self._room.tile(self._layout.shape, (k, 0)) for k in range(self._count)]

    def _by_warp(self) -> list[tw.SharedTile]:
        room = tw.reshape(self._room, (self._count, 2 * self._width * self._rows))
        return [room.tile(self._spread.shape, (0, row)) for row in range(self._rows)]

    @staticmethod
    def _exchanged(
        points: list[Spectrum], written: list[tw.SharedTile], read: list[tw.SharedTile], like: ThreadLayout
    ) -> list[Spectrum]:
        tw.sync()
        for tile, z in zip(written, points, strict=True):
            store_interleaved(tile, z)
        tw.sync()
        return [load_interleaved(tile, like) for tile in read]
