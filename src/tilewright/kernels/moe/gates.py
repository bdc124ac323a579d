"""The gated activations, and their derivatives."""

from collections.abc import Callable
from dataclasses import dataclass

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E
from tilewright.kernels.gemm.activations import ACTIVATIONS

Settings = tuple[tw.Value, ...]  # alpha and the limit, for the clamped form
WithSlopes = tuple[tw.Value, tw.Value, tw.Value]  # the result, and its derivatives by `gate` and by `up`


def _sigmoid(x: tw.Value, alpha: tw.Value | float = 1.0) -> tw.Value:
    return tw.reciprocal(1 + tw.exp2(x * (alpha * -LOG2_E), fast=True), fast=True)


def _swiglu(gate: tw.Value, up: tw.Value) -> WithSlopes:
    share = _sigmoid(gate)
    silu = gate * share
    return silu * up, (share + silu * (1 - share)) * up, silu


def _geglu(gate: tw.Value, up: tw.Value) -> WithSlopes:
    gelu = ACTIVATIONS["gelu"].function(gate)
    return gelu * up, ACTIVATIONS["gelu"].slope(gate, up), gelu


def _clamped_swiglu(gate: tw.Value, up: tw.Value, alpha: tw.Value, limit: tw.Value) -> WithSlopes:
    low, factor = tw.where(gate > limit, limit, gate), tw.clamp(up, -limit, limit) + 1
    share = _sigmoid(low, alpha)
    swish = low * share
    slope = (share + alpha * swish * (1 - share)) * factor
    return swish * factor, tw.where(gate > limit, 0, slope), tw.where(abs(up) > limit, 0, swish)


# The compiler drops the derivatives where nothing uses them.
GATES: dict[str, Callable[..., WithSlopes]] = {"swiglu": _swiglu, "geglu": _geglu, "clamped_swiglu": _clamped_swiglu}


@dataclass(frozen=True)
class Gate:
    function: Callable[..., WithSlopes]
    is_interleaved: bool  # whether the gate's columns alternate with the others, or all come first
