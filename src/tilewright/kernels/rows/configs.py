"""How the norms, softmax and rotary share out their work. Each figure is for float32 arithmetic; float64 halves it."""

from typing import NamedTuple


class Parking(NamedTuple):
    """For rows that wait in a cluster's shared memory."""

    least_bytes: int  # of a row of one operand; narrower ones stay in registers
    block_bytes: int  # about how much of an operand each block takes
    rows: int  # that a block takes together if they fit, and so loads their weights once
    elements: int  # that a thread reads at a time
    registers: int


class RowConfig(NamedTuple):
    elements: int  # that a thread holds of each operand
    registers: int  # that a thread may use, which decides how many blocks share an SM
    warps: int  # in a block, unless one row needs more
    most_warps: int  # that a row has in one block, before it spreads over a cluster
    stays: bool | None = None  # whether blocks are persistent; by default, only where registers load element by element
    aligned: Parking | None = None
    unaligned: Parking | None = None  # for rows that do not start and end on 16 bytes


CONFIGS = {
    "softmax": RowConfig(
        64, 96, 4, 8, stays=False, aligned=Parking(32768, 32768, 1, 64, 96), unaligned=Parking(4096, 32768, 1, 32, 80)
    ),
    "softmax_backward": RowConfig(
        32, 96, 4, 8, aligned=Parking(32768, 32768, 1, 32, 96), unaligned=Parking(16384, 16384, 1, 16, 80)
    ),
    # With 80 registers six blocks share an SM, and fill its shared memory. A faster memory needs all of that in flight.
    "norm": RowConfig(
        64, 128, 4, 8, aligned=Parking(32768, 32768, 2, 32, 80), unaligned=Parking(2048, 32768, 2, 32, 80)
    ),
    "norm_with_residual": RowConfig(32, 128, 4, 8, unaligned=Parking(24576, 16384, 1, 16, 80)),
    "norm_with_dropout": RowConfig(32, 128, 4, 8),  # a parked row would have its mask drawn twice
    "norm_backward": RowConfig(16, 128, 8, 8, stays=True),  # with the weights' gradients
    "norm_backward_alone": RowConfig(32, 128, 4, 8, unaligned=Parking(32768, 16384, 1, 16, 80)),  # without them
    "weights_backward": RowConfig(16, 128, 8, 2, stays=True),  # only those, for rows that no cluster holds
}


class RotaryConfig(NamedTuple):
    heads: int  # the most that a task takes
    warps: int
    blocks_per_sm: int


ROTARY = RotaryConfig(4, 4, 4)
