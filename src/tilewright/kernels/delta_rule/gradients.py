"""What the gradients share, whichever the decay. Once both scans have run, each chunk is a task of its own."""

from collections.abc import Callable
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.delta_rule.chunks import Split
from tilewright.kernels.delta_rule.sequences import Place


class GradientTiling(NamedTuple):
    chunk: int
    depth: int  # of the keys that are in hand at once
    width: int  # and of the values
    split: Split
    stages: int = 2
    blocks_per_sm: int = 1


class Scanned(NamedTuple):
    """What the two scans leave for each chunk. Linear attention has only the states."""

    states: tw.Tensor  # before it
    d_states: tw.Tensor  # after it
    residuals: tw.Tensor | None
    d_written: tw.Tensor | None  # the gradient of `beta * residuals`


class Gradients(NamedTuple):
    q: tw.Tensor  # this and the next have as many heads as the values
    k: tw.Tensor
    v: tw.Tensor
    log_decay: tw.Tensor
    beta: tw.Tensor | None


class Sums(NamedTuple):
    """Over the values' columns, for some channels of the keys. No decay or beta is in them yet."""

    d_query: tw.Accumulator  # through the state before the chunk
    d_reader: tw.Accumulator  # likewise
    d_writer: tw.Accumulator  # through the state after it
    by_query: tw.Accumulator  # for each pair of tokens
    by_key: tw.Accumulator
    kept: tw.Value  # the state times its gradient, as a column


def sum_over_values(
    v: tw.Tensor | None, d_out: tw.Tensor, scanned: Scanned, gradients: Gradients, place: Place, part: Index,
    beta_of: Callable[[tw.Value], tw.Value | float], tiling: GradientTiling,
) -> Sums:  # fmt: skip
    """Only linear attention gives `v`. The delta rule's first `part` also stores the gradients of `v` and `beta`."""
    n, depth, width, split, stages, _ = tiling

    def tiles_at(j: tw.Value) -> list[tw.GlobalTile]:
        states = [x.tile((depth, width), (*place.slot, part, j)) for x in scanned[:2] if x]
        written = [place.tokens(v, (n, width), j)] if v else [place.scratch(x, (n, width), j) for x in scanned[2:] if x]
        return [*states, place.tokens(d_out, (n, width), j), *written]

    d_query, d_reader, d_writer = (tw.accumulator((n, depth), warps=split) for _ in range(3))
    by_query, by_key = (tw.accumulator((n, n), warps=split) for _ in range(2))
    d_beta, kept = (tw.zeros((rows, 1), like=tw.zeros((rows, width))) for rows in (n, depth))
    steps = tw.stream(tiles_at, tw.cdiv(d_out.shape[3], width), stages=stages)
    for j, (state, d_state, d_output, residual, *d_written) in enumerate(steps):
        kept += row_products(tw.load(state), d_state)
        if d_written and part == 0:
            own = tw.load(d_written[0])
            d_beta += row_products(own, residual)
            place.store(gradients.v, j, own * beta_of(own))
        tw.mma(d_query, d_output, state.T)
        tw.mma(d_writer, residual, d_state.T)
        tw.mma(by_query, d_output, residual.T)
        if d_written:
            tw.mma(d_reader, d_written[0], state.T)
            tw.mma(by_key, d_written[0], residual.T)
        tw.mma_wait()
    if gradients.beta and part == 0:
        place.store_vector(gradients.beta, d_beta.sum(1))
    return Sums(d_query, d_reader, d_writer, by_query, by_key, kept)


def row_products(tile: tw.Value, other: tw.SharedTile) -> tw.Value:
    return (tile.astype(tw.float32) * tw.load(other, like=tile).astype(tw.float32)).sum(1, keepdims=True)


@tw.kernel(warps=4, blocks_per_sm=4)
def sum_groups(parts: tw.Tensor, total: tw.Tensor, group: tw.Value, *, shape: tuple[int, int]) -> None:
    """Over the heads that share a head of `total`."""
    for row, head, i, j in tw.tasks(total.grid(*shape), band=1):
        running = tw.zeros(shape)
        for member in range(group):
            running += tw.load(parts.tile(shape, (row, head * group + member, i, j)), like=running).astype(tw.float32)
        tw.store(total.tile(shape, (row, head, i, j)), running.astype(total.dtype))
