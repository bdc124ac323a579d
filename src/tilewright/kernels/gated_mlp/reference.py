"""A gated MLP as torch's own ops give it, in the type of `x`."""

from typing import Any

from tilewright.harness.subjects import import_torch

FP8_ERROR = 0.1  # of products in turn, whose operands each have three bits of fraction


def plain_activation(gate: Any, up: Any, *, activation: str = "swiglu") -> Any:
    functional = import_torch().nn.functional
    return (functional.silu(gate) if activation == "swiglu" else functional.gelu(gate, approximate="tanh")) * up


def plain_mlp(x: Any, w_gate: Any, w_up: Any, w_down: Any, *, activation: str = "swiglu") -> Any:
    gate, up = (x @ each.to(x.dtype).T for each in (w_gate, w_up))
    return plain_activation(gate, up, activation=activation) @ w_down.to(x.dtype).T
