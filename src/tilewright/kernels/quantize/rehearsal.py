"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.quantize.op import quantize

_GROUPS: tuple[Any, ...] = "tensor", "row", (1, 128), (128, 128)


def _quantizations(usage: Usage) -> Iterator[Any]:
    for width, tokens, per in product(usage.widths, TOKENS, _GROUPS):
        yield quantize(usage.array(tokens, width), per=per)


REHEARSALS = {"quantize": _quantizations}
