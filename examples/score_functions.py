"""Soft-capping and ALiBi as score functions, which are traced into attention's kernels and differentiated for you.

Runs on the GPU if there is one, and otherwise in the simulator.
"""

from contextlib import nullcontext

import torch

import tilewright as tw
from tilewright import ops


def soft_cap(scores, batch, head, query_index, key_index, cap):
    return cap * tw.tanh(scores / cap)


def alibi(scores, batch, head, query_index, key_index, slopes):
    return scores - slopes[head] * (query_index - key_index)


def both(scores, batch, head, query_index, key_index, cap, slopes):
    place = batch, head, query_index, key_index
    return alibi(soft_cap(scores, *place, cap), *place, slopes)


def in_torch(q, k, v, cap, slopes):
    index = torch.arange(q.shape[2], device=q.device)
    behind = index[:, None] - index
    scores = cap * torch.tanh(q @ k.mT / q.shape[3] ** 0.5 / cap) - slopes[:, None, None] * behind
    return scores.masked_fill(behind < 0, -torch.inf).softmax(-1) @ v


def main():
    on_gpu = torch.cuda.is_available()
    device, heads, length = ("cuda", 8, 1024) if on_gpu else ("cpu", 2, 50)
    q, k, v, d_out = (torch.randn(1, heads, length, 64, dtype=torch.float16, device=device) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    cap, slopes = 5.0, 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads)
    with nullcontext() if on_gpu else tw.simulate("sm_90"):
        out = ops.attention(q, k, v, is_causal=True, score_function=both, score_inputs=(cap, slopes))
    wide = [x.double() for x in inputs]
    exact = in_torch(*wide, cap, slopes)
    found = out, *torch.autograd.grad(out, inputs, d_out)
    expected = exact, *torch.autograd.grad(exact, wide, d_out.double())
    print(f"{heads} heads of {length} tokens {'on the GPU' if on_gpu else 'in the simulator'}")
    for name, x, y in zip(("output", "q's gradient", "k's gradient", "v's gradient"), found, expected, strict=True):
        error = ((x - y).norm() / y.norm()).item()
        print(f"{name}: error {error:.1e}")
        assert error < torch.finfo(torch.float16).eps


if __name__ == "__main__":
    main()
