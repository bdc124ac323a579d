"""Both passes of an op that stands for a model's layer, on torch tensors, in the simulator or on the GPU."""

from functools import partial

import torch
from building import launched

import tilewright as tw
from tilewright.harness.both_passes import both_passes


def random(*shape, dtype=torch.bfloat16, scale=1.0, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))) * scale).to(dtype)


def _on_gpu(x):
    """With its strides and its offset."""
    whole = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    return whole.cuda().as_strided(x.shape, x.stride(), x.storage_offset())


def passes_on(machine, layer, *tensors, **settings):
    def run():
        given = map(_on_gpu, tensors) if machine.is_gpu else tensors
        found.extend(each.cpu() for each in both_passes(partial(layer, **settings), *given))

    found = []
    machine(run)
    return found


def exact_passes(layer, *tensors, **settings):
    return both_passes(partial(layer, **settings), *(x.double() if x.is_floating_point() else x for x in tensors))


def assert_near(found, expected, tolerance):
    for ours, right in zip(found, expected, strict=True):
        assert ours.shape == right.shape
        assert (ours.double() - right).norm() <= tolerance * right.norm()


def assert_equal(found, expected):
    for ours, right in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, right, rtol=0, atol=0, equal_nan=True)


def unaligned(x):
    """The same values, one element into their storage and with an odd pitch, among NaNs."""
    padded = torch.full((*x.shape[:-1], x.shape[-1] // 2 * 2 + 3), torch.nan, dtype=x.dtype)
    return padded[..., 1 : 1 + x.shape[-1]].copy_(x)


def kept_by(layer, *tensors, **settings):
    """The bytes of what is kept for the backward pass, besides the arguments."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        layer(*tensors, **settings)
    return sum(x.nbytes for x in kept if not any(x is each for each in tensors))


def products_in(call):
    """How many GEMMs it launches."""
    with launched() as programs, tw.simulate("sm_80"):
        call()
    return sum(program.name == "gemm" for program in programs)
