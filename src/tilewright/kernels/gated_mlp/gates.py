"""The activations of dense models: the experts' SwiGLU, and Gemma's GeGLU."""

from collections.abc import Callable
from dataclasses import dataclass
from math import pi, sqrt

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E
from tilewright.kernels.moe import gates

_LINEAR = 2 * sqrt(2 / pi)
_CUBIC = _LINEAR * 0.044715


def _geglu_by_tanh(gate: tw.Value, up: tw.Value) -> gates.WithSlopes:
    """`(1 + tanh(u)) / 2` is the sigmoid of `2 * u`."""
    square = gate * gate
    exponent = gate * (square * (-LOG2_E * _CUBIC) - LOG2_E * _LINEAR)
    share = tw.reciprocal(1 + tw.exp2(exponent, fast=True), fast=True)
    gelu = gate * share
    return gelu * up, (share + gelu * (1 - share) * (square * (3 * _CUBIC) + _LINEAR)) * up, gelu


GateFunction = Callable[[tw.Value, tw.Value], gates.WithSlopes]
GATES: dict[str, GateFunction] = {"swiglu": gates.GATES["swiglu"], "geglu_tanh": _geglu_by_tanh}


@dataclass(frozen=True)
class Activation:
    gate: GateFunction

    def __call__(self, gate: tw.Value, up: tw.Value) -> tuple[tw.Value, ...]:
        return self.gate(gate, up)[:1]


@dataclass(frozen=True)
class ActivationGradients:
    gate: GateFunction

    def __call__(self, gate: tw.Value, up: tw.Value, gradient: tw.Value) -> tuple[tw.Value, ...]:
        return tuple(gradient * slope for slope in self.gate(gate, up)[1:])
