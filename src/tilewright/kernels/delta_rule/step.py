"""One token, for decoding: the state is read once and written once, and never rounded."""

import tilewright as tw
from tilewright.kernels.common.types import Index


@tw.kernel(warps=4, blocks_per_sm=4)
def delta_step(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, log_decay: tw.Tensor, beta: tw.Tensor | None,
    initial: tw.Tensor | None, out: tw.Tensor, final: tw.Tensor | None, group: tw.Value, *, depth: int, width: int,
) -> None:  # fmt: skip
    """With no `beta`, it is a step of linear attention."""
    shape = depth, width
    for row, head, j in tw.tasks((*v.shape[:2], tw.cdiv(v.shape[3], width)), band=1):
        state = tw.zeros(shape)

        def column_of(x: tw.Tensor, own_head: Index) -> tw.Value:
            column: tw.Value = tw.load(x[row, own_head].T.tile((depth, 1), (0, 0)), like=state)
            return column.astype(tw.float32)

        if initial:
            state = tw.load(initial.tile(shape, (row, head, 0, j)), like=state).astype(tw.float32)
        query, key = (column_of(x, head // group) for x in (q, k))
        value = tw.load(v.tile((1, width), (row, head, 0, j)), like=state).astype(tw.float32)
        state *= tw.exp(
            column_of(log_decay, head) if log_decay.ndim == 4 else log_decay[row, head, 0].astype(tw.float32)
        )
        if beta:
            value = beta[row, head, 0].astype(tw.float32) * (value - (key * state).sum(0, keepdims=True))
        state += key * value
        if final:
            tw.store(final.tile(shape, (row, head, 0, j)), state)
        tw.store(out.tile((1, width), (row, head, 0, j)), (query * state).sum(0, keepdims=True).astype(out.dtype))
