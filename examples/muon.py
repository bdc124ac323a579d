"""The Muon optimiser's Newton-Schulz steps, which make a matrix nearly orthogonal.

Two of a step's three products are symmetric, so `syrk` does half their work. On a GPU this checks and times that
against torch; without one it checks a small matrix in the simulator.
"""

from contextlib import nullcontext

import torch
from timing import print_times

import tilewright as tw
from tilewright import ops

A, B, C = 3.4445, -4.7750, 2.0315  # each step maps a singular value s to A s + B s^3 + C s^5


def step_in_torch(x):
    gram = x @ x.T
    return torch.addmm(x, torch.addmm(gram, gram, gram, beta=B, alpha=C), x, beta=A)


def add_multiple(product, x, factor):
    return product + factor * x


def step(x):
    gram = ops.syrk(x)
    ops.syrk(gram, gram, alpha=C, beta=B)  # being symmetric, its square is gram @ gram.T
    return ops.matmul(gram, x, epilogue=add_multiple, epilogue_inputs=(x, A))


def orthogonalised(gradient, step, steps=5):
    is_tall = gradient.shape[0] > gradient.shape[1]
    x = gradient.T if is_tall else gradient
    x = x / (x.norm() + 1e-7)
    for _ in range(steps):
        x = step(x)
    return x.T if is_tall else x


def main():
    on_gpu = torch.cuda.is_available()
    dtype = torch.float16 if on_gpu and torch.cuda.get_device_capability() < (8, 0) else torch.bfloat16
    torch.manual_seed(0)
    for shape in [(4096, 4096), (14336, 4096)] if on_gpu else [(48, 32)]:
        gradient = torch.randn(shape, dtype=dtype, device="cuda" if on_gpu else "cpu")
        exact = orthogonalised(gradient.double(), step_in_torch)
        rivals = [lambda: orthogonalised(gradient, step), lambda: orthogonalised(gradient, step_in_torch)]
        with nullcontext() if on_gpu else tw.simulate("sm_90"):
            error, torch_error = ((rival() - exact).norm() / exact.norm() for rival in rivals)
        where = "on the GPU" if on_gpu else "in the simulator"
        print(f"{shape[0]} x {shape[1]} {where}: error {error:.1e}, and torch's {torch_error:.1e}")
        assert error < 1.5 * torch_error
        if on_gpu:
            print_times(*rivals)


if __name__ == "__main__":
    main()
