"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.fft_conv.op import LONGEST, fft_conv


def _convolutions(usage: Usage) -> Iterator[Any]:
    for length in (*TOKENS, *(2**power + extra for power in (14, 15) for extra in (0, 1)), LONGEST):
        for batch in (2, 8):  # the filter's gradient of short rows has a kernel for each
            yield fft_conv(usage.learnt(batch, 2, length), usage.learnt(2, length))


REHEARSALS = {"fft_conv": _convolutions}
