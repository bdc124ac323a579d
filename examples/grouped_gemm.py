"""The product of a mixture of experts: each group of rows by its own weights, in one launch.

The groups' sizes stay on the device, so the host never waits for them. On a GPU this checks and times that against a
loop in torch; without one it checks small groups in the simulator.
"""

from contextlib import nullcontext
from itertools import accumulate

import torch
from timing import print_times

import tilewright as tw


@tw.kernel(warps=8)
def multiply_groups(x, weights, offsets, out, *, m=128, n=256, k=64):
    def row_tiles(group):
        return tw.cdiv(offsets[group + 1] - offsets[group], m)

    count = 0
    for group in range(weights.shape[0]):
        count += row_tiles(group)
    for i, j in tw.tasks((count, tw.cdiv(out.shape[1], n))):
        group = 0
        while i >= row_tiles(group):
            i, group = i - row_tiles(group), group + 1
        start, stop = offsets[group], offsets[group + 1]

        # A group's last tile runs on into the next group, so that TMA can load it. The store leaves those rows out.
        def operands(step):
            return x.tile((m, k), at=(start + i * m, step * k)), weights[group].tile((n, k), (j, step))

        total = tw.accumulator((m, n))
        for a, b in tw.stream(operands, tw.cdiv(x.shape[1], k)):
            tw.mma(total, a, b.T)
        tw.store(out[start:stop].tile((m, n), (i, j)), total.astype(out.dtype))


def grouped_gemm(x, weights, offsets):
    """Rows `offsets[g]` to `offsets[g + 1]` of `x`, times `weights[g].T`. The offsets rise from 0 to `len(x)`."""
    out = x.new_empty(len(x), weights.shape[1])
    multiply_groups(x, weights, offsets, out)
    return out


def in_torch(x, weights, sizes):
    out = x.new_empty(len(x), weights.shape[1])
    for rows, weight, result in zip(x.split(sizes), weights, out.split(sizes), strict=True):
        torch.mm(rows, weight.T, out=result)
    return out


def check(device, sizes, width, depth):
    """Gives the error, and the two calls to time."""
    x = torch.randn(sum(sizes), depth, dtype=torch.float16, device=device)
    weights = torch.randn(len(sizes), width, depth, dtype=torch.float16, device=device)
    offsets = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
    exact = in_torch(x.double(), weights.double(), sizes)
    error = ((grouped_gemm(x, weights, offsets) - exact).norm() / exact.norm()).item()
    assert error < torch.finfo(torch.float16).eps, error
    return error, (lambda: grouped_gemm(x, weights, offsets), lambda: in_torch(x, weights, sizes))


def main():
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    if on_gpu:
        sizes, width, depth = [0, *torch.randint(1, 2048, (30,)).tolist(), 0], 2048, 4096
    else:
        sizes, width, depth = [0, 150, 0, 1, 37, 0], 40, 72
    with nullcontext() if on_gpu else tw.simulate("sm_90"):
        error, rivals = check("cuda" if on_gpu else "cpu", sizes, width, depth)
    where = "on the GPU" if on_gpu else "in the simulator"
    print(f"{sum(sizes)} x {width} x {depth} in {len(sizes)} groups {where}: error {error:.1e}")
    if on_gpu:
        print_times(*rivals)


if __name__ == "__main__":
    main()
