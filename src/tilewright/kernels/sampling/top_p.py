"""Top-p by rejection: a candidate stands if the logits above it have less than p of the mass. Nothing is sorted.

The first candidate that stands is an exact draw from the nucleus. If one falls, so does any that is no greater. So only
those that beat all before them are judged, and one pass does the work of many rounds.
"""

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.sampling.candidates import Candidates
from tilewright.kernels.sampling.cells import Cells, as_mass, zero_mass


def mass_limit(top_p: tw.Value, total: tw.Value) -> tw.Value:
    """At least 1, so that the greatest logit always stands."""
    return tw.maximum(tw.ceil(top_p.astype(tw.float64) * total.astype(tw.float64)).astype(tw.int64), 1)


def judge(cells: Cells, drawn: Candidates, limit: tw.Value) -> tuple[Index, tw.Value]:
    """Gives the first token that stands, or -1; and the greatest logit that was judged."""
    pivots, tokens = _records(drawn, cells.config.pivots)
    token: Index = -1
    for own, above in reversed(list(zip(tokens, _masses_above(cells, pivots), strict=True))):
        token = tw.where(above < limit, own, token)
    return token, pivots[-1]


def _records(drawn: Candidates, count: int) -> tuple[list[tw.Value], list[tw.Value]]:
    """The first few candidates that beat all before them. If there are too few, the last repeats."""
    logits, (length,) = tw.load(drawn.logits), drawn.logits.shape
    places, pivots = [0], [drawn.logits[0]]
    for _ in range(count - 1):
        place = tw.where(logits > pivots[-1], tw.indices(logits)[0], length).min()
        places = [*places, tw.where(place < length, place, places[-1])]
        pivots = [*pivots, drawn.logits[places[-1]]]
    return pivots, [drawn.tokens[place] for place in places]


def _masses_above(cells: Cells, pivots: list[tw.Value]) -> list[tw.Value]:
    """For pivots that ascend. The blocks of a cluster, which all have the same row, share this pass."""
    warps, blocks = cells.config.warps, tw.cluster_shape()[0]
    of_warps = [tw.shared(warps, tw.int64) for _ in pivots]
    count = cells.list_cells(cells.tops > pivots[0])
    with tw.warp_scope() as warp:
        masses = [zero_mass() for _ in pivots]
        for step in cells.own_steps(count, warp * blocks + tw.cluster_rank(), warps * blocks):
            own = cells.cells_of(step, count)
            for offset in cells.offsets(own[0]):
                logits = cells.load_each(own, offset)
                weights = cells.weight(logits)
                sums = [(weights * (logits > pivot).astype(tw.float32)).sum() for pivot in pivots]
                masses = [mass + as_mass(each) for mass, each in zip(masses, sums, strict=True)]
        if tw.lane_index() == 0:
            for shared, mass in zip(of_warps, masses, strict=True):
                shared[warp] = mass
    tw.sync()
    of_blocks = tw.cluster_gather(tuple(tw.load(each).sum() for each in of_warps))
    return [sum(others, first) for first, *others in zip(*of_blocks, strict=True)]
