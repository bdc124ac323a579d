"""Adds up the pieces of the tiles that a product cut along the depth, always in the same order, and finishes them."""

from math import gcd
from typing import Any

import tilewright as tw
from tilewright.kernels.gemm_finishes import Finish, Inputs
from tilewright.kernels.gemm_schedules import Pieces, Schedule, Shape

_IN_FLIGHT = 8


@tw.kernel(warps=4)
def add_pieces(
    c: tw.Tensor, inputs: Inputs, pieces: Pieces, *, group: Shape, schedule: Schedule, finish: Finish
) -> None:
    part = gcd(group[0], 16), gcd(group[1], 32)
    down, across = group[0] // part[0], group[1] // part[1]
    for number, u, v in tw.tasks((pieces.sums.shape[0], down, across)):
        *batch, row, column = schedule.place_of_group(c, group, pieces.first + number)
        total: Any = 0
        for first in range(0, pieces.each, _IN_FLIGHT):
            # Past the last piece, these are zeros.
            tiles = [pieces.sums.tile(part, (number, (first + i) * down + u, v)) for i in range(_IN_FLIGHT)]
            total = sum([tw.load(tile) for tile in tiles], total)
        finish.store(c, (*batch, row * down + u, column * across + v), total, inputs)
