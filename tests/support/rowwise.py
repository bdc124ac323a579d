"""Runs the norms, softmax and rotary with their gradients, beside torch in float64."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional

from tilewright import ops
from tilewright.harness.subjects import _moved
from tilewright.kernels.rows import configs as row_configs, plans as row_plans
from tilewright.runtime.planning import running

SLOW = pytest.mark.exhaustive
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def randn(*shape, dtype=F32, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def with_gradients(function, tensors, needs=None):
    """The results, then the gradients of a fixed random weighting of them."""
    needs = needs or [True] * len(tensors)
    leaves = [tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs, strict=True)]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    slopes = [(randn(*each.shape, seed=7 + i) * 8).round().div(8).to(each) for i, each in enumerate(results)]
    gradients = torch.autograd.grad(results, [leaf for leaf in leaves if leaf.requires_grad], slopes)
    return [each.detach() for each in (*results, *gradients)]


def on_machine(machine, function, *tensors):
    """As `machine(...)`, for CPU torch tensors and a list of results."""
    moved = [_moved(tensor, "cuda" if machine.is_gpu else "cpu") for tensor in tensors]
    found = []
    machine(lambda: found.extend(function(*moved)))
    for tensor, used in zip(tensors, moved, strict=True):
        torch.testing.assert_close(used.cpu(), tensor, rtol=0, atol=0, equal_nan=True)
    return [each.cpu() for each in found]


def assert_near(found, exact, roundings=4, dtype=None):
    assert found.shape == exact.shape
    if exact.numel():
        allowed = roundings * torch.finfo(dtype or found.dtype).eps * float(exact.nan_to_num().abs().max())
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=allowed, equal_nan=True)


def check(machine, ours, theirs, *tensors, needs=None, roundings=4):
    found = on_machine(machine, lambda *given: with_gradients(ours, given, needs), *tensors)
    exact = with_gradients(theirs, [tensor.double() for tensor in tensors], needs)
    coarsest = max((each.dtype for each in found), key=lambda dtype: torch.finfo(dtype).eps)
    for result, expected in zip(found, exact, strict=True):
        assert_near(result, expected, roundings, coarsest)
    return found


def check_op(machine, name, x, shape=None, **options):
    """With a weight and a bias where the op has them."""
    shape = shape or x.shape[-1:]
    vectors = [randn(*shape, dtype=x.dtype, seed=i) for i in range({"layer_norm": 2, "rms_norm": 1}.get(name, 0))]
    arguments = (options.pop("dim", -1),) if name == "softmax" else (shape,)
    eps = {} if name == "softmax" else {"eps": 1e-5}
    ours, theirs = (lambda x, *more, of=of: getattr(of, name)(x, *arguments, *more, **eps) for of in (ops, functional))
    return check(machine, ours, theirs, x, *vectors, **options)


@contextmanager
def small_tiles(*, parks=False):
    """Rows of a few thousand elements then need clusters and loops, as far wider ones do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "_plans", {})
        patch.setattr(row_plans, "_LEAST_PARKED_BYTES_OF_WORDS", 1024)
        for name, config in row_configs.CONFIGS.items():
            aligned, unaligned = (
                each._replace(least_bytes=1024, block_bytes=1024, elements=8, registers=1024)
                if each and parks
                else None
                for each in (config.aligned, config.unaligned)
            )
            small = config._replace(elements=8, registers=1024, warps=1, most_warps=1)
            patch.setitem(row_configs.CONFIGS, name, small._replace(aligned=aligned, unaligned=unaligned))
        yield
