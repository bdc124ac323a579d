"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.fp8_linear.op import fp8_linear

_SIDE = 256


def _layers(usage: Usage) -> Iterator[Any]:
    for tokens in TOKENS:
        yield fp8_linear(usage.learnt(tokens, _SIDE), usage.learnt(_SIDE, _SIDE))


REHEARSALS = {"fp8_linear": _layers}
