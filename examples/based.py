"""Based: linear attention whose weights are exp's Taylor series, 1 + s + s^2 / 2, beside a sliding window of softmax.

That series is a dot product of features: 1, the elements of a query or key, and their products in pairs. The kernel
makes them from the 16 elements as it goes, so they never reach global memory. It has no backward pass. On a GPU this
checks and times it against the masked square of weights in torch; without one it checks a small case in the simulator.
"""

import torch
from running_sums import RunningSums
from timing import check_and_time
from torch.nn import functional

import tilewright as tw
from tilewright import ops

SIZE, FEATURES, CHUNK = 16, 192, 64


def taylor_features(x):
    """Of a shared tile. Each pair of elements lies at most 8 apart round the circle, so 9 shifts give all products."""
    row, column = tw.indices(tw.accumulator(x.shape))
    shifted = [x[row, (column + shift) % SIZE].astype(tw.float32) * SIZE**-0.25 for shift in range(SIZE // 2 + 1)]
    # s^2 / 2 has each square half a time, and the last shift has each of its pairs twice.
    pairs = [shifted[0] * each * (1 if shift % (SIZE // 2) else 0.5**0.5) for shift, each in enumerate(shifted)]
    constant = tw.full(x.shape, (2 * SIZE) ** -0.5, tw.float32, like=shifted[0])  # the 1, spread to fill 192 columns
    return tw.concatenate([part.astype(x.dtype) for part in (constant, constant, shifted[0], *pairs)], 1)


@tw.kernel(warps=4)
def attend(q, k, v, out, *, width):
    sums = RunningSums(CHUNK, FEATURES, width, v.dtype)
    for *head, j in tw.tasks((*v.shape[:2], tw.cdiv(v.shape[3], width))):

        def tokens(step):
            return *(x.tile((CHUNK, SIZE), (*head, step, 0)) for x in (q, k)), v.tile((CHUNK, width), (*head, step, j))

        sums.clear()
        for step, (query, key, value) in enumerate(tw.stream(tokens, tw.cdiv(v.shape[2], CHUNK))):
            sums.begin_step(taylor_features(key))
            total, weight = sums.read(taylor_features(query))
            s = tw.dot(query, key.T) * SIZE**-0.5  # within the chunk, the series itself is less work
            weights = tw.tril(1 + s + s * s / 2)
            sums.add(value)
            tw.mma(total, weights.astype(v.dtype), value)
            total *= 1 / (weight + weights.sum(1, keepdims=True))
            tw.store(out.tile(total.shape, (*head, step, j)), total.astype(out.dtype))


def taylor_attention(q, k, v, width=64):
    """`q` and `k` are [batch, heads, length, 16]. A block has `width` columns of a head's values; Turing fits 32."""
    if not q.shape == k.shape == (*v.shape[:3], SIZE):
        raise ValueError(f"Beside values of {v.shape}, queries and keys have size {SIZE}; got {q.shape} and {k.shape}.")
    out = torch.empty_like(v)
    attend(q, k, v, out, width=width)
    return out


def based(q, k, v, near_q, near_k, window, width=64):
    """The window counts the token itself. The model gives each attention its own layers; here they are added."""
    return taylor_attention(q, k, v, width) + ops.attention(near_q, near_k, v, is_causal=True, window=(window - 1, 0))


def in_torch(q, k, v, near_q, near_k, window):
    s = q @ k.mT * SIZE**-0.5
    weights = (1 + s + s * s / 2).tril()
    seen = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).tril().triu(1 - window)
    near = functional.scaled_dot_product_attention(near_q, near_k, v, seen)
    return weights @ v / weights.sum(-1, keepdim=True) + near


def check(device, dtype, batch, heads, length, size, window=64, width=64):
    """Gives the error of the last sequence, and the two calls to time."""
    sizes = SIZE, SIZE, size, size, size
    inputs = [torch.randn(batch, heads, length, each, device=device).to(dtype) for each in sizes]
    exact = in_torch(*(each[-1:].double() for each in inputs), window)
    error = ((based(*inputs, window, width)[-1:] - exact).norm() / exact.norm()).item()
    assert error < torch.finfo(dtype).eps, error
    return error, (lambda: based(*inputs, window, width), lambda: in_torch(*inputs, window))


def main():
    check_and_time(check, simulated_length=150)


if __name__ == "__main__":
    main()
