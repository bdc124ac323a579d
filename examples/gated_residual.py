"""A user's epilogue: `residual + sigmoid(gate) * (x @ w.T + bias)` in one kernel.

Runs on the GPU if there is one, and otherwise in the simulator.
"""

from contextlib import nullcontext

import torch

import tilewright as tw
from tilewright import ops


def gated_residual(product, gate, residual):
    """Each argument is a float32 tile in registers. `gate` is one row, and broadcasts."""
    return residual + product / (1 + tw.exp(-gate))


def layer(x, w, bias, gate, residual):
    return ops.matmul(x, w.T, bias=bias, epilogue=gated_residual, epilogue_inputs=(gate, residual))


def main():
    on_gpu = torch.cuda.is_available()
    tokens, width, depth = (8192, 4096, 1024) if on_gpu else (100, 72, 64)
    shapes = (tokens, depth), (width, depth), (width,), (width,), (tokens, width)
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda" if on_gpu else "cpu") for shape in shapes]
    with nullcontext() if on_gpu else tw.simulate("sm_90"):
        result = layer(*inputs)
    x, w, bias, gate, residual = (each.double() for each in inputs)
    exact = residual + gate.sigmoid() * (x @ w.T + bias)
    error = (result - exact).norm() / exact.norm()
    print(f"{tokens} x {width} x {depth} {'on the GPU' if on_gpu else 'in the simulator'}: error {error:.1e}")
    assert error < torch.finfo(torch.float16).eps


if __name__ == "__main__":
    main()
