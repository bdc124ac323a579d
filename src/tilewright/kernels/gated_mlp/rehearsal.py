"""The calls whose kernels `precompile` builds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.rehearsing import TOKENS, Usage
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.gated_mlp.op import gated_mlp

_SIDE = 256


def _layers(usage: Usage, fp8: bool = False) -> Iterator[Any]:
    weights = [usage.learnt(_SIDE, _SIDE) for _ in range(3)]
    for tokens in TOKENS:
        yield gated_mlp(usage.learnt(tokens, _SIDE), *weights, fp8=fp8)


def _activations(usage: Usage) -> Iterator[Any]:
    for tokens in TOKENS:
        yield gated_activation(usage.learnt(tokens, _SIDE), usage.learnt(tokens, _SIDE))


REHEARSALS = {"gated_mlp": _layers, "gated_mlp_fp8": partial(_layers, fp8=True), "gated_activation": _activations}
