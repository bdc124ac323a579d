"""Joins the spans of a sequence that has been cut up, to keep every SM busy.

A span's last state is `transition @ first + own`. The scan finds both: `own` from a state of zeros, and `transition`
from the identity, with values of zero.
"""

import tilewright as tw

_STAGE_ELEMENTS = 4096


@tw.kernel(warps=4)
def join_spans(
    owns: tw.Tensor, transitions: tw.Tensor, initial: tw.Tensor | None, firsts: tw.Tensor,
    *, depth: int, reverse: bool, columns: int = 16,
) -> None:  # fmt: skip
    """All are `[batch, heads, spans, rows, columns]`, but `initial` has no axis for the spans."""
    inner = _STAGE_ELEMENTS // depth
    shape, spans, parts = (depth, columns), firsts.shape[2], depth // inner
    earlier = tw.shared(shape, tw.float32)
    for *head, j in tw.tasks((*firsts.shape[:2], tw.cdiv(firsts.shape[4], columns)), band=1):

        def place(step: tw.Value | int) -> tuple[tw.Value | int, ...]:
            return *head, spans - 1 - step if reverse else step, 0

        state = tw.accumulator(shape)
        if initial:
            state.set(tw.load(initial.tile(shape, (*head, 0, j)), like=state))
        tw.store(firsts.tile(shape, (*place(0), j)), state)
        factors = tw.stream(
            lambda i: transitions.tile((depth, inner), (*place(i // parts), i % parts)), (spans - 1) * parts
        )
        for step in range(spans - 1):
            tw.sync()
            tw.store(earlier, state)
            own = tw.load(owns.tile(shape, (*place(step), j)), like=state)  # it arrives during the products
            state.set(0)
            tw.sync()
            for i in tw.loop(parts):
                tw.mma(state, factors.take(), earlier.tile((inner, columns), (i, 0)), precision="split")
                factors.release()
            state += own
            tw.store(firsts.tile(shape, (*place(step + 1), j)), state)
