"""Adds up the pieces of the tiles that a product cut along the depth, always in the same order, and finishes them."""

from typing import Any

import tilewright as tw
from tilewright.kernels.common import Shape
from tilewright.kernels.gemm_finishes import Finish, Inputs
from tilewright.kernels.gemm_schedules import Portion, Schedule
from tilewright.layouts import Factor, ThreadLayout

_IN_FLIGHT = 8
PIECES_PART = 16, 32
# Four by four in each thread, so that a mirror's stores fill whole sectors too.
_LAYOUT = ThreadLayout(PIECES_PART, (Factor(4, 1, 1), Factor(4, 0, 1)), (Factor(8, 1, 4), Factor(4, 0, 4)))


@tw.kernel(warps=1)
def add_pieces(
    c: tw.Tensor, inputs: Inputs, portion: Portion, *, group: Shape, schedule: Schedule, finish: Finish
) -> None:
    assert portion.sums
    assert group[0] % PIECES_PART[0] == group[1] % PIECES_PART[1] == 0
    down, across = group[0] // PIECES_PART[0], group[1] // PIECES_PART[1]
    for number, u, v in tw.tasks((portion.groups, down, across)):
        *batch, row, column = schedule.place_of_group(c, group, portion.first + number)
        total: Any = 0
        for first in range(0, portion.pieces, _IN_FLIGHT):
            # Past the last piece, these are zeros.
            tiles = [portion.sums.tile(PIECES_PART, (number, (first + i) * down + u, v)) for i in range(_IN_FLIGHT)]
            total = sum([tw.load(tile, like=_LAYOUT) for tile in tiles], total)
        finish.store(c, (*batch, row * down + u, column * across + v), total, inputs)
