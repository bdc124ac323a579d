"""The scan: each task keeps some columns of a head's state in registers, and streams the tokens past it.

Run in reverse, with the output's gradient for the values, it carries the state's gradient.
"""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.delta_rule.channel_decay import ChannelChunks, Faded
from tilewright.kernels.delta_rule.chunks import Tiling
from tilewright.kernels.delta_rule.head_decay import Gated, HeadChunks
from tilewright.kernels.delta_rule.sequences import Place, sequence_at


class Results(NamedTuple):
    out: tw.Tensor | None = None  # in reverse, the gradient of linear attention's values
    final: tw.Tensor | None = None  # [sequences, heads, depth, width]
    # For each span, its last state if it starts from zeros; and in further tiles, the matrix that multiplies its first.
    summaries: tw.Tensor | None = None
    entering: tw.Tensor | None = None  # [batch, heads, slots, depth, width]: the state as each chunk finds it
    residuals: tw.Tensor | None = (
        None  # [batch, heads, slots, chunk, width]; in reverse, the gradient of what is written
    )


@tw.kernel
def delta_scan(
    keys: Gated | Faded, v: tw.Tensor, offsets: tw.Tensor | None, first: tw.Tensor | None, results: Results,
    span: tw.Value, spans: tw.Value, *, tiling: Tiling, reverse: bool = False, held: int = 1,
) -> None:  # fmt: skip
    """A task has `span` chunks. `first` is `[sequences, heads, spans, depth, width]`, and zeros by default.

    It holds `held` tiles of the state, which share the work on each chunk's pairs.
    """
    n, depth, width = tiling[:3]
    chunks = HeadChunks(keys, tiling, reverse) if isinstance(keys, Gated) else ChannelChunks(keys, tiling)
    room = tw.shared((depth, width), v.dtype) if tiling.split[0] > 1 else None  # for a state that warps share
    sequences = offsets.shape[0] - 1 if offsets else v.shape[0]
    tasks_across = tw.cdiv((results.summaries or v).shape[-1], width * held)
    for number, head, part, across in tw.tasks(
        (sequences, v.shape[1], spans, tasks_across), band=1, dynamic=bool(offsets)
    ):
        sequence, columns = sequence_at(offsets, number, v.shape[2], n), [across * held + i for i in range(held)]
        steps = tw.minimum(span, tw.cdiv(sequence.length, n) - part * span)

        def place_at(step: Index) -> Place:
            return Place(sequence, head, part * span + (steps - 1 - step if reverse else step))

        def tiles_at(step: tw.Value) -> list[tw.GlobalTile]:
            return [*(place_at(step).tokens(v, (n, width), j) for j in columns), *chunks.tiles(place_at(step))]

        states = [tw.accumulator((depth, width), warps=tiling.split, transposed=True) for _ in columns]
        for state, j in zip(states, columns, strict=True):
            if first:
                state.set(tw.load(first.tile(state.shape, (number, head, part, 0, j)), like=state))
            if results.summaries:
                (row, column), beyond = tw.indices(state), j - tw.cdiv(v.shape[3], width)
                state.set(tw.where((beyond >= 0) & (row == column + beyond * width), 1.0, 0.0))
        for step, tiles in enumerate(tw.stream(tiles_at, steps, stages=tiling.stages)):
            chunk, place = chunks.prepared(list(tiles[held:])), place_at(step)
            for state, j, value in zip(states, columns, tiles[:held], strict=True):
                rounded = state.astype(v.dtype)
                if results.entering:
                    tw.store(place.scratch(results.entering, state.shape, j), rounded, once=True)
                if room:
                    tw.sync()
                    tw.store(room, rounded)
                    tw.sync()
                residuals, out = (chunk.retreat if reverse else chunk.advance)(state, room or rounded, value)
                if results.residuals and residuals is not None:
                    tw.store(place.scratch(results.residuals, (n, width), j), residuals, once=True)
                if results.out and out is not None:
                    place.store(results.out, j, out)
                chunk = chunk._replace(await_pairs=lambda: None)
                tw.mma_wait(state)  # left to the next partial waits, it would make ptxas serialise them all
        for state, j in zip(states, columns, strict=True):
            if results.summaries:
                tw.store(results.summaries.tile(state.shape, (number, head, part, 0, j)), state)
            if results.final and part == (0 if reverse else spans - 1):
                tw.store(results.final.tile(state.shape, (number, head, 0, j)), state)
