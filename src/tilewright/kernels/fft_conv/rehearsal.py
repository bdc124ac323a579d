"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.fft_conv.op import fft_conv


def _convolutions(usage: Usage) -> Iterator[Any]:
    for length in TOKENS:
        yield fft_conv(usage.learnt(2, 2, length), usage.learnt(2, length))


REHEARSALS = {"fft_conv": _convolutions}
