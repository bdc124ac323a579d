"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright.harness.rehearsing import Usage
from tilewright.kernels.fft_conv.op import fft_conv


def _convolutions(usage: Usage) -> Iterator[Any]:
    for length in (2**power for power in range(7, 14)):
        yield fft_conv(usage.learnt(2, 2, length), usage.learnt(2, length))


REHEARSALS = {"fft_conv": _convolutions}
