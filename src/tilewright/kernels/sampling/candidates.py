"""Independent draws from the logits that reach a floor, one by each warp."""

from math import inf
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.sampling.cells import IN_A_WARP, Cells
from tilewright.kernels.sampling.configs import RUN
from tilewright.kernels.sampling.settings import Noise

_NO_TOKEN = 2**31 - 1


class Candidates(NamedTuple):
    logits: tw.SharedTile
    tokens: tw.SharedTile


def draw_candidates(cells: Cells, floor: tw.Value, noise: Noise, first_draw: Index) -> Candidates:
    """`cells.ends` must be for that floor."""
    drawn = Candidates(tw.shared(cells.config.warps, tw.float32), tw.shared(cells.config.warps, tw.int32))
    with tw.warp_scope() as warp:
        cell = _cell_at(cells.ends, noise.bits(first_draw + warp, _NO_TOKEN))
        logit, token = _race(cells, cell, floor, noise, first_draw + warp)
        if tw.lane_index() == 0:
            drawn.logits[warp], drawn.tokens[warp] = logit, token
    tw.sync()
    return drawn


def _cell_at(ends: tw.SharedTile, fraction: tw.Value) -> Index:
    """The one that holds the point `fraction / 2^32` of the way through the mass. It is never an empty one."""
    total, wide = ends[-1].astype(tw.uint64), fraction.astype(tw.uint64)
    point = ((total >> 32) * wide + ((total & 2**32 - 1) * wide >> 32)).astype(tw.int64)
    cell: Index = 0
    for bit in reversed(range(ends.shape[0].bit_length() - 1)):
        cell = tw.where(ends[cell + (1 << bit) - 1] <= point, cell + (1 << bit), cell)
    return cell


def _race(cells: Cells, cell: Index, floor: tw.Value, noise: Noise, draw: Index) -> tuple[tw.Value, tw.Value]:
    """Gumbel-max: each token waits an exponential time, shorter by its weight, and the first to arrive is drawn."""
    best, logits, tokens = [tw.full(RUN, start, like=IN_A_WARP) for start in (-inf, -inf, 0)]
    for offset in cells.offsets(cell):
        own = cells.load(cell + offset).astype(tw.float32)
        index = (cell + offset) * RUN + tw.indices(own)[0]
        # An unlikely token wins by a very short wait, and float32 is finest near 0.
        uniform = tw.minimum(tw.fma(noise.bits(draw, index).astype(tw.float32), 2.0**-32, 2.0**-33), 1 - 2.0**-24)
        score = cells.power(own) - tw.log2(-tw.log1p(-uniform), fast=True)
        wins = (own >= floor) & (score > best)
        best, logits, tokens = tw.where(wins, score, best), tw.where(wins, own, logits), tw.where(wins, index, tokens)
    token = tw.where(best == best.max(), tokens, _NO_TOKEN).min()
    return tw.where(tokens == token, logits, -inf).max(), token
