"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from tilewright import dtypes
from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.rows.norm_op import layer_norm, rms_norm
from tilewright.kernels.rows.rotary_op import rotary
from tilewright.kernels.rows.softmax_op import softmax


def _norms(norm: Any, vectors: int, usage: Usage) -> Iterator[Any]:
    for width, tokens in product(usage.widths, TOKENS):
        x, weights = usage.learnt(tokens, width), [usage.learnt(width) for _ in range(vectors)]
        yield norm(x, width, *weights)
        yield norm(x, width, *weights, residual=x)


def _softmaxes(usage: Usage) -> Iterator[Any]:
    for width, tokens in product(usage.widths, TOKENS):
        yield softmax(usage.learnt(tokens, width), -1)


def _rotations(usage: Usage) -> Iterator[Any]:
    for size, tokens, dtype in product(usage.head_sizes, TOKENS, (usage.dtype, dtypes.float32)):
        table = usage.array(tokens, size // 2, dtype=dtype)
        yield rotary(usage.learnt(1, 8, tokens, size), table, table)


REHEARSALS = {
    "layer_norm": partial(_norms, layer_norm, 2),
    "rms_norm": partial(_norms, rms_norm, 1),
    "softmax": _softmaxes,
    "rotary": _rotations,
}
