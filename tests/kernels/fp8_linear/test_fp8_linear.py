"""`fp8_linear` against float64 products of operands that torch has rounded alike."""

from contextlib import nullcontext

import pytest
import torch
from layers import (
    assert_equal,
    assert_near,
    both_passes,
    exact_passes,
    kept_by,
    passes_on,
    products_in,
    random,
    unaligned,
)
from machines import on
from products import slow
from torch.nn.functional import linear

import tilewright as tw
from tilewright import ops
from tilewright.kernels.fp8_linear.op import linear_forward


def layer(tokens=140, depth=72, width=136, dtype=torch.bfloat16):
    return random(tokens, depth, dtype=dtype), random(width, depth, dtype=dtype, scale=0.1), random(width, dtype=dtype)


def rounded(x, rows=128):
    def of_block(block):
        scale = block.abs().max() / 448
        return (block * (1 / scale)).to(torch.float8_e4m3fn).double() * scale

    return torch.cat([torch.cat([*map(of_block, band.split(128, 1))], 1) for band in x.float().split(rows)])


def check(machine, x, weight, bias):
    found = passes_on(machine, ops.fp8_linear, x, weight, bias)
    d_out = both_passes(torch.clone, found[0])[1]
    (a, b, c), tolerance = map(rounded, (x, weight, d_out)), max(torch.finfo(x.dtype).eps / 2, 5e-4)
    assert_near(found, [rounded(x, 1) @ b.T + bias, c @ b, c.T @ a, d_out.double().sum(0)], tolerance)


@on("sm_90")
def test_all_three_products_are_of_the_rounded_operands(machine):
    x, weight, bias = layer()
    x[128:] *= 2.0**-20
    weight[128:] *= 300
    check(machine, x, weight, bias)


@slow
@pytest.mark.filterwarnings("ignore:(?s).*has no ")
@on("sm_61", "sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_target_and_type(machine, dtype):
    check(machine, *layer(dtype=dtype))


@slow
@on("sm_90")
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 261, 129), (700, 264, 400)], ids=str)
def test_sizes_off_the_blocks_and_any_strides(machine, shape):
    x, weight, bias = layer(*shape)
    x[:, 128:256] *= 64
    check(machine, unaligned(x), weight.T.contiguous().T, bias.float())


@on("sm_90")
@pytest.mark.parametrize("shape", [(0, 8, 8), (4, 0, 8), (4, 8, 0)], ids=str)
def test_empty_sizes(machine, shape):
    found = passes_on(machine, ops.fp8_linear, *layer(*shape))
    assert_near(found, exact_passes(linear, *layer(*shape)), 2**-8)


@slow
@on("sm_90")
def test_a_token_does_not_depend_on_its_neighbours(machine):
    x, weight, _ = layer()
    before = passes_on(machine, ops.fp8_linear, x, weight)[0]
    x[0] *= 1e9
    x[1, 0], x[2, 0], x[128:] = torch.inf, torch.nan, 0
    after = passes_on(machine, ops.fp8_linear, x, weight)[0]
    assert_equal([after[3:128], after[128:]], [before[3:128], 0 * before[128:]])
    assert after[1:3].isnan().all()


def test_only_the_wanted_products_run_and_x_is_kept_in_fp8():
    x, weight, _ = layer(128, 128, 128)
    assert products_in(lambda: ops.fp8_linear(x.requires_grad_(), weight).sum().backward()) == 2
    x, weight = x.to("meta"), weight.to("meta")
    assert kept_by(ops.fp8_linear, x, weight) == 0
    assert kept_by(ops.fp8_linear, x, weight.requires_grad_()) == x.numel() + 4


@slow
@pytest.mark.parametrize("how", ["compiled", "autocast"])
def test_in_training(how):
    def function(x, weight, bias):
        with torch.autocast("cpu", torch.bfloat16) if how == "autocast" else nullcontext():
            return ops.fp8_linear(x[None], weight, bias)[0]

    torch.compiler.reset()
    run = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True) if how == "compiled" else function
    for tokens in (20, 140):
        given = layer(tokens, dtype=torch.float32)
        with tw.simulate("sm_80"):
            assert_near(both_passes(run, *given), exact_passes(linear, *given), 0.045)


@slow
def test_opcheck():
    operator = linear_forward.as_torch_op(*(each.requires_grad_() for each in layer()), True)
    with tw.simulate("sm_80"):
        torch.library.opcheck(*operator, test_utils=("test_faketensor", "test_autograd_registration"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": random(72)}, r"`bias` has shape \(72,\)"),
        ({"bias": torch.arange(136)}, "`bias` is float16, bfloat16 or float32"),
        ({"weight": random(136, 72).to(torch.float8_e4m3fn)}, "they must have one type"),
        ({"x": random()}, r"`x` must be \[..., hidden\]"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.fp8_linear(**dict(zip(("x", "weight", "bias"), layer(), strict=True)) | changes)
