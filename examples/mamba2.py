"""Mamba-2's scan is linear attention: C is the query, B the key, dt * x the value, and dt * A the log decay.

This checks it and its gradients against the recurrence, and goes on from a prompt's state a token at a time.
With no GPU it runs a small case in the simulator.
"""

from contextlib import nullcontext

import torch

import tilewright as tw
from tilewright import ops


def scan(x, dt, a, b, c, d, state=None):
    """Gives y, and the state after the last token.

    x: [batch, length, heads, size]     dt: [batch, length, heads], after its softplus     a, d: [heads]
    b, c: [batch, length, groups, state size]     state: [batch, heads, size, state size]
    """
    heads, groups = x.shape[2], b.shape[2]
    # With one group, as most models have, the heads share one copy.
    c, b = (each[:, :, :, None].expand(-1, -1, -1, heads // groups, -1).flatten(2, 3) for each in (c, b))
    operands = (each.transpose(1, 2) for each in (c, b, (x * dt[..., None]).to(x.dtype), dt * a))
    y, state = ops.linear_attention(*operands, initial_state=None if state is None else state.mT, return_state=True)
    return y.transpose(1, 2) + (x * d[:, None]).to(x.dtype), state.mT


def recurrence(x, dt, a, b, c, d):
    b, c = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (b, c))
    state, ys = 0, []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = torch.exp(step * a[:, None, None]) * state + step * x[:, t, :, :, None] * b[:, t, :, None, :]
        ys.append((state * c[:, t, :, None, :]).sum(-1) + d[:, None] * x[:, t])
    return torch.stack(ys, 1), state


def check(name, found, exact, dtype):
    error = float((found.detach() - exact.detach()).norm() / exact.detach().norm())
    print(f"  {name}: error {error:.1e}")
    assert error < 3 * torch.finfo(dtype).eps


def main():
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu and torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    batch, length, heads, size, state_size = (2, 257, 24, 64, 128) if on_gpu else (1, 72, 4, 64, 64)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        x, d_y = torch.randn(2, batch, length, heads, size).to(dtype)
        b, c = torch.randn(2, batch, length, 1, state_size).to(dtype)
        dt = torch.nn.functional.softplus(torch.randn(batch, length, heads) - 4)
        a, d = -1 - 15 * torch.rand(heads), torch.ones(heads)
    inputs = [each.requires_grad_() for each in (x, dt, a, b, c, d)]
    doubles = [each.double() for each in inputs]
    exact_y, exact_state = recurrence(*doubles)
    exact_gradients = torch.autograd.grad(exact_y, doubles, d_y.double())

    print(f"{length} tokens and {heads} heads, {'on the GPU' if on_gpu else 'in the simulator'}")
    with nullcontext() if on_gpu else tw.simulate("sm_90"):
        y, state = scan(*inputs)
        check("y", y, exact_y, dtype)
        check("state", state, exact_state, dtype)
        gradients = torch.autograd.grad(y, inputs, d_y)
        for name, found, exact in zip(("x", "dt", "A", "B", "C", "D"), gradients, exact_gradients, strict=True):
            check(f"gradient of {name}", found, exact, dtype)

        state = None
        with torch.no_grad():
            for tokens in (slice(-2), slice(-2, -1), slice(-1, None)):
                y, state = scan(x[:, tokens], dt[:, tokens], a, b[:, tokens], c[:, tokens], d, state)
        check("the last token, decoded", y, exact_y[:, -1:], dtype)


if __name__ == "__main__":
    main()
