"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.moe.op import moe

_EXPERTS, _TOP, _SIDE = 128, 8, 256


def _layers(usage: Usage) -> Iterator[Any]:
    matrices = usage.learnt(_EXPERTS, 2 * _SIDE, _SIDE), usage.learnt(_EXPERTS, _SIDE, _SIDE)
    for tokens in TOKENS:
        choices = usage.array(tokens, _TOP, dtype=dtypes.int32), usage.learnt(tokens, _TOP)
        yield moe(usage.learnt(tokens, _SIDE), *matrices, *choices)


REHEARSALS = {"moe": _layers}
