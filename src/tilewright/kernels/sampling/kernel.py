"""Draws a row's token, given its summary. Every filter comes down to a floor, which a logit must reach to be drawn."""

from math import inf

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.sampling.candidates import draw_candidates
from tilewright.kernels.sampling.cells import TOP_MASS, Cells, as_mass, read_cells, zero_mass
from tilewright.kernels.sampling.configs import RUN, DrawConfig
from tilewright.kernels.sampling.ordering import next_above
from tilewright.kernels.sampling.settings import Noise, PerRow, Rule, Settings, of_row
from tilewright.kernels.sampling.summaries import Summary
from tilewright.kernels.sampling.top_k import top_k_floor
from tilewright.kernels.sampling.top_p import judge, mass_limit

_LEAST_POWER = -64.0  # all the logits of a row that are this unlikely have no mass between them


@tw.kernel
def draw_tokens(
    logits: tw.Tensor,
    summary: Summary,
    settings: Settings,
    seeds: PerRow,
    positions: PerRow | None,
    tokens: tw.Tensor,
    valid: tw.Tensor | None,
    *,
    config: DrawConfig,
    min_p_first: bool,
) -> None:
    """A cluster takes a row. With no `positions`, `seeds` has one for all, and a row's position is its index."""
    row = tw.block_index() // tw.cluster_shape()[0]
    rule, were_in_range = settings.rule(row)
    noise = Noise(of_row(seeds, 0), row) if positions is None else Noise(of_row(seeds, row), of_row(positions, row))
    own = Summary(summary.tops[row], summary.masses[row])
    token, is_sound = draw_token(logits[row], own, rule, noise, config, min_p_first=min_p_first)
    if tw.thread_index() == 0 and tw.cluster_rank() == 0:
        tokens[row] = token
        if valid is not None:
            valid[row] = is_sound & were_in_range


def draw_token(
    logits: tw.Tensor, summary: Summary, rule: Rule, noise: Noise, config: DrawConfig, *, min_p_first: bool = False
) -> tuple[Index, tw.Value]:
    """For a block of `config.warps`, or a cluster whose blocks all have the same row. Every thread gets the token.

    The other result is false if the row holds a NaN or +inf, or nothing but -inf.
    """
    cells, weights = read_cells(logits, summary, rule.scale, config)
    is_spoilt = tw.isnan(weights).sum() > 0
    if cells.top == -inf:
        token: Index = 0
    elif rule.temperature == 0:
        token = _first_greatest(cells, summary)
    else:
        token = _filtered_draw(cells, as_mass(weights), is_spoilt, rule, noise, min_p_first)
    return token, (cells.top > -inf) & ~is_spoilt


def _first_greatest(cells: Cells, summary: Summary) -> tw.Value:
    run, length = cells.runs, cells.config.cells
    for layer in range(summary.tops.grid(length)[0]):
        tops = tw.load(summary.tops.tile(length, layer), like=cells.tops, fill=-inf)
        run = tw.where(tops == cells.top, layer * length + tw.indices(tops)[0], run).min(initial=run)
    with tw.warp_scope():
        place = cells.load(run).argmax()
    return run * RUN + place


def _filtered_draw(
    cells: Cells, masses: tw.Value, is_spoilt: tw.Value, rule: Rule, noise: Noise, min_p_first: bool
) -> Index:
    floor = by_min_p = cells.least_with_power(_LEAST_POWER)
    weighed = tw.where(is_spoilt, -inf, floor)  # the floor that `masses` are for
    if rule.min_p is not None:
        by_min_p = cells.least_with_power(tw.maximum(tw.log2(rule.min_p), _LEAST_POWER))
    # Top-p takes its share of what the filters before it have left. The order matters to nothing else.
    if min_p_first or rule.top_p is None or rule.top_p == 1:
        floor = by_min_p
    if rule.top_k is not None and 0 < rule.top_k < cells.logits.shape[0]:
        floor = top_k_floor(cells, rule.top_k.astype(tw.int32), floor)
    token: Index = 0
    limit = zero_mass()
    for turn in tw.loop(cells.logits.shape[0] + 1):  # the floor rises in each, and the greatest logit always stands
        if floor > weighed:
            masses, weighed = cells.masses_from(floor), floor
        total = cells.accumulate(masses)
        if rule.top_p is not None and rule.top_p < 1 and turn == 0:
            limit = mass_limit(rule.top_p, total)
            floor = tw.where(limit <= TOP_MASS, cells.top, tw.maximum(floor, by_min_p))
            if floor > weighed:
                continue
        drawn = draw_candidates(cells, floor, noise, turn * cells.config.warps)
        token = drawn.tokens[0]
        if rule.top_p is not None and rule.top_p < 1 and floor < cells.top:
            token, fallen = judge(cells, drawn, limit)
            floor = next_above(fallen)
        if token >= 0:
            break
    return token
