"""Linear attention: each task keeps some columns of a head's state in registers, and streams the tokens past it.

Within a chunk, tokens see each other as in attention, and all earlier ones through the state. Run in reverse, the same
loop carries the state's gradient, so it gives the gradients of the queries, keys and values too.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.linear_attention.decays import Decays

Split = tuple[int, int]  # how the warps divide a product


class Tiling(NamedTuple):
    chunk: int  # tokens
    depth: int  # of queries and keys
    width: int  # of the values that one task has
    state_split: Split
    output_split: Split
    score_split: Split
    stages: int = 2
    transposed: bool = False  # which makes the state and the values left operands, and those can stay in registers


class States(NamedTuple):
    """Each is `[batch, heads, spans or chunks, depth, width]`."""

    first: tw.Tensor | None = None  # of each span; zeros by default
    last: tw.Tensor | None = None
    entering: tw.Tensor | None = None  # each chunk, in the operands' type


@tw.kernel
def linear_attention(
    q: tw.Tensor | None, k: tw.Tensor, v: tw.Tensor, log_decay: tw.Tensor | None, out: tw.Tensor | None,
    states: States, span_decays: tw.Tensor | None, span: tw.Value, *, tiling: Tiling, reverse: bool = False,
) -> None:  # fmt: skip
    """A task has `span` chunks. With no `q` and `out`, only the states are worked out."""
    (n, depth, width), dtype, transposed = tiling[:3], k.dtype, tiling.transposed
    chunks, decays, weights = tw.cdiv(k.shape[2], n), Decays(n), tw.shared((n, n), dtype)
    state_room, value_room = (None if transposed else tw.shared((rows, width), dtype) for rows in (depth, n))
    reading, writing = (decays.to_end, decays.from_start) if reverse else (decays.from_start, decays.to_end)
    like_output = tw.accumulator((n, width), warps=tiling.output_split, transposed=transposed).layout
    for *head, part, j in tw.tasks((*k.shape[:2], tw.cdiv(chunks, span), tw.cdiv(v.shape[3], width))):
        steps = tw.minimum(span, chunks - part * span)

        def place(step: tw.Value | int) -> tuple[tw.Value, ...]:
            return *head, part * span + (steps - 1 - step if reverse else step)

        def tokens_at(step: tw.Value) -> list[tw.GlobalTile]:
            at = place(step)
            tiles = [v.tile((n, width), (*at, j)), *(x.tile((n, depth), (*at, 0)) for x in (k, q) if x)]
            return [*tiles, log_decay.tile(n, at)] if log_decay else tiles

        state = tw.accumulator((depth, width), warps=tiling.state_split, transposed=transposed)
        kept: tw.Value | float = 1.0  # of the span's first state
        if states.first:
            state.set(tw.load(states.first.tile(state.shape, (*head, part, 0, j)), like=state))
        for step, (value, key, *others) in enumerate(tw.stream(tokens_at, steps, stages=tiling.stages)):
            # The state is not touched while the scores are multiplied, or ptxas would wait for them there.
            rounded = state.astype(dtype)
            if q:
                scores = tw.dot(others[0], key.T, warps=tiling.score_split)
            if log_decay:
                decays.fill(others[-1])
            if states.entering:
                tw.store(states.entering.tile(state.shape, (*place(step), 0, j)), rounded, once=True)
            tw.sync()
            if q:
                earlier, faded = _operand(rounded, state_room), decays.between(scores, reverse) if log_decay else 1
                tw.store(weights, (tw.triu if reverse else tw.tril)(scores * faded).astype(dtype))
            written = value
            if log_decay:
                values = tw.load(value, like=like_output)
                written = _operand((values * down(writing, values)).astype(dtype), value_room)
                reach, across = down(reading, values), decays.across()
                state *= across
                kept *= across
            tw.sync()
            if q:
                total = tw.dot(others[0], earlier, warps=tiling.output_split, transposed=transposed)
            tw.mma(state, key.T, written)
            if out:
                if log_decay:
                    total *= reach
                tw.mma(total, weights, value)
                tw.store(out.tile(total.shape, (*place(step), j)), total.astype(dtype), once=True)
        if states.last:
            tw.store(states.last.tile(state.shape, (*head, part, 0, j)), state, once=True)
        if span_decays and j == 0 and tw.thread_index() == 0:
            span_decays[*head, part] = kept


def _operand(tile: tw.Value, room: tw.SharedTile | None) -> tw.Value | tw.SharedTile:
    if room:
        tw.store(room, tile)
    return room or tile
