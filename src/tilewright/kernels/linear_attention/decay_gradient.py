"""The gradient of linear attention's log decays.

A token's is the sum, over every key before it and every query from it on, of what that pair adds to the loss. It is
taken as that sum, a chunk at a time. The shorter way, a running sum of `q * d_q - k * d_k` over the whole sequence,
cancels, and leaves rounding errors that grow with the length.
"""

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.linear_attention.decays import Decays


@tw.kernel
def decay_gradient(
    q: tw.Tensor, k: tw.Tensor, v: tw.Tensor, log_decay: tw.Tensor, d_out: tw.Tensor, states: tw.Tensor,
    d_states: tw.Tensor, d_log_decay: tw.Tensor, *, n: int, split: tuple[int, int], stages: int,
) -> None:  # fmt: skip
    """`states` has the state before each chunk of `n` tokens, and `d_states` the gradient of the one after it."""
    decays, depths, widths = Decays(n), tw.cdiv(k.shape[3], n), tw.cdiv(v.shape[3], n)
    for place in tw.tasks(log_decay.grid(n), band=1):

        def squares_at(step: tw.Value) -> list[tw.GlobalTile]:
            i, j = divmod(step, widths)
            tokens = [x.tile((n, n), (*place, column)) for x, column in ((q, i), (k, i), (v, j), (d_out, j))]
            return [*tokens, *(x.tile((n, n), (*place, i, j)) for x in (states, d_states))]

        for own in tw.stream(lambda _: log_decay.tile(n, place), 1, stages=2):
            tw.sync()
            decays.fill(own)
        # Pairs with both ends in this chunk, with only the query, with only the key, and with neither.
        inside = tw.zeros((n, n), like=tw.accumulator((n, n), warps=split))
        arriving = leaving = passing = tw.zeros((n, 1), like=inside)
        for query, key, value, d_output, state, d_state in tw.stream(squares_at, depths * widths, stages=stages):
            inside += tw.dot(key, query.T, warps=split) * tw.dot(value, d_output.T, warps=split)
            arriving += _row_products(tw.dot(query, state, warps=split), d_output)
            leaving += _row_products(tw.dot(key, d_state, warps=split), value)
            passing += _row_products(tw.load(state, like=inside).astype(tw.float32), d_state)
        tw.sync()
        from_keys = tw.cumsum(tw.triu(inside * decays.between(inside, True), 1), 1, reverse=True)
        crossing = tw.triu(from_keys + leaving * down(decays.to_end, inside), 1).sum(0)
        from_before = tw.cumsum(arriving * down(decays.from_start, inside), 0, reverse=True)
        total = crossing + tw.convert(from_before.sum(1), like=crossing) + passing.sum() * decays.across()
        tw.store(d_log_decay.tile(n, place), total.astype(d_log_decay.dtype))


def _row_products(tile: tw.Value, other: tw.SharedTile) -> tw.Value:
    return (tile * tw.load(other, like=tile)).sum(1, keepdims=True)
