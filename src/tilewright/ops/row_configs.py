"""How the norms, softmax and rotary share out their work. Each figure is for float32 arithmetic; float64 halves it."""

from __future__ import annotations

from typing import NamedTuple


class RowConfig(NamedTuple):
    elements: int  # that a thread holds of each operand
    registers: int  # that a thread may use, which decides how many blocks share an SM
    warps: int  # in a block, unless one row needs more
    most_warps: int  # that a row has in one block, before it spreads over a cluster
    stays: bool | None = None  # whether blocks are persistent; by default where few rows are in flight
    prefetches: bool = True  # whether a persistent block asks the L2 for its next rows


CONFIGS = {
    "softmax": RowConfig(64, 96, 4, 8),
    "softmax_backward": RowConfig(32, 96, 4, 8),
    "norm": RowConfig(64, 128, 4, 8),
    "norm_with_residual": RowConfig(32, 128, 4, 8),
    "norm_backward": RowConfig(16, 128, 8, 8, stays=True),  # with the weights' gradients
    "norm_backward_alone": RowConfig(32, 128, 4, 8),  # without them
    "weights_backward": RowConfig(16, 128, 8, 2, stays=True),  # only those, for rows that no cluster holds
}


class RotaryConfig(NamedTuple):
    heads: int  # the most that a task takes
    warps: int
    blocks_per_sm: int
    stays: bool = False


ROTARY = RotaryConfig(4, 4, 4)
