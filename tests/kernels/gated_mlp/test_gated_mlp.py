"""`gated_mlp` and `gated_activation` against torch's own ops in float64."""

from contextlib import nullcontext
from functools import partial
from itertools import combinations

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
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright import ops
from tilewright.kernels.gated_mlp.op import NAMES, mlp_forward
from tilewright.kernels.gated_mlp.reference import FP8_ERROR, plain_activation, plain_mlp

TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 6e-4, torch.float32: 2e-6}
in_both_precisions = pytest.mark.parametrize("fp8", [False, True], ids=["16 bits", "fp8"])


def layer(tokens=20, hidden=40, inner=72, dtype=torch.bfloat16):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    weights = (random(*shape, dtype=dtype, scale=max(shape[1], 1) ** -0.5, seed=i) for i, shape in enumerate(shapes, 1))
    return random(tokens, hidden, dtype=dtype), *weights


def check(machine, *tensors, fp8=False, **settings):
    found = passes_on(machine, ops.gated_mlp, *tensors, fp8=fp8, **settings)
    assert {each.dtype for each in found} == {tensors[0].dtype}
    assert_near(
        found, exact_passes(plain_mlp, *tensors, **settings), FP8_ERROR if fp8 else TOLERANCES[tensors[0].dtype]
    )
    return found


@on("sm_90")
@in_both_precisions
def test_both_passes(machine, fp8):
    check(machine, *layer(), fp8=fp8)


@slow
@pytest.mark.filterwarnings("ignore:(?s).*has no ")
@on("sm_61", "sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
@pytest.mark.parametrize(
    ("dtype", "activation", "fp8"),
    [
        (torch.bfloat16, "swiglu", False),
        (torch.float16, "geglu_tanh", False),
        (torch.float32, "geglu_tanh", False),
        (torch.float16, "geglu_tanh", True),
    ],
    ids=str,
)
def test_every_target_and_type(machine, dtype, activation, fp8):
    check(machine, *layer(140, 72, 136, dtype), activation=activation, fp8=fp8)


@on("sm_90")
@pytest.mark.parametrize(
    ("fp8", "dtype"), [(False, torch.float32), pytest.param(True, torch.bfloat16, marks=slow)], ids=str
)
def test_a_residual_is_added_and_gives_the_result_its_type(machine, fp8, dtype):
    given = *layer(), random(20, 40, dtype=dtype, seed=9)
    found = passes_on(machine, lambda *x: ops.gated_mlp(*x[:4], residual=x[4], fp8=fp8), *given)
    assert [each.dtype for each in found] == [dtype, *(each.dtype for each in given)]
    assert_near(found, exact_passes(lambda *x: plain_mlp(*x[:4]) + x[4], *given), FP8_ERROR if fp8 else 5e-3)


@slow
@on("sm_90")
@in_both_precisions
@pytest.mark.parametrize("shape", [(1, 64, 64), (193, 61, 37), (400, 136, 520)], ids=str)
def test_sizes_off_the_tiles(machine, shape, fp8):
    found = check(machine, *layer(*shape), fp8=fp8)
    assert_equal(passes_on(machine, ops.gated_mlp, *layer(*shape), fp8=fp8), found)


@slow
@on("sm_80", "sm_90")
@in_both_precisions
def test_any_strides_and_leading_axes(machine, fp8):
    x, *weights = layer()
    check(machine, *map(unaligned, layer()), fp8=fp8)
    check(machine, *(each.T.contiguous().T for each in layer()), fp8=fp8)
    check(machine, x.view(2, 10, -1)[:, 1:], *torch.cat(weights[:2]).chunk(2), weights[2], fp8=fp8)


@on("sm_90")
@in_both_precisions
@pytest.mark.parametrize("shape", [(0, 40, 72), (20, 0, 72), (20, 40, 0)], ids=str)
def test_empty_sizes_give_zeros(machine, shape, fp8):
    found = passes_on(machine, ops.gated_mlp, *layer(*shape), fp8=fp8)
    assert_equal([each.double() for each in found], exact_passes(plain_mlp, *layer(*shape)))


@slow
@in_both_precisions
@pytest.mark.parametrize("wanted", [each for count in (1, 2, 3) for each in combinations(range(4), count)], ids=str)
def test_any_gradients_may_be_left_out(wanted, fp8):
    given = [each.requires_grad_(number in wanted) for number, each in enumerate(layer())]
    exact = [each.detach().double().requires_grad_() for each in given]
    with tw.simulate("sm_80"):
        ops.gated_mlp(*given, fp8=fp8).sum().backward()
    plain_mlp(*exact).sum().backward()
    assert_near(*([each[i].grad for i in wanted] for each in (given, exact)), FP8_ERROR if fp8 else 5e-3)


@slow
def test_frozen_weights_spare_their_products_and_the_counts_are_torchs():
    x, *weights = layer()
    assert products_in(lambda: ops.gated_mlp(x.requires_grad_(), *weights).sum().backward()) == 2 + 3
    for wanted in [NAMES, ("x",), ("w_up",), ("w_down",)]:
        counts = []
        for function in (ops.gated_mlp, plain_mlp):
            given = [each.to("meta").requires_grad_(name in wanted) for name, each in zip(NAMES, layer(), strict=True)]
            with FlopCounterMode(display=False) as counter:
                function(*given).sum().backward()
            counts.append(counter.get_total_flops())
        assert counts[0] == counts[1]


def test_less_is_kept_than_gate_up_and_their_activation():
    given, one = [each.to("meta").requires_grad_() for each in layer(256, 128, 512)], 256 * 512 * 2
    assert kept_by(ops.gated_mlp, *given) == 2 * one
    assert kept_by(ops.gated_mlp, *given, fp8=True) < 3 * one
    assert kept_by(ops.gated_mlp, *(each.detach() for each in given[:3]), given[3]) == one


@slow
@in_both_precisions
@pytest.mark.parametrize("how", ["compiled", "checkpointed", "autocast"])
def test_in_training(how, fp8):
    ours = partial(ops.gated_mlp, fp8=fp8)

    def both_ops(x, *weights, mlp=ours, activation=ops.gated_activation):
        with torch.autocast("cpu", torch.bfloat16) if how == "autocast" else nullcontext():
            out = mlp(x[None], *weights)
            return out + activation(out, out.flip(-1)) / 4

    torch.compiler.reset()
    run = {
        "compiled": torch.compile(both_ops, fullgraph=True, backend="aot_eager", dynamic=True),
        "checkpointed": partial(checkpoint, both_ops, use_reentrant=False),
    }.get(how, both_ops)
    for tokens in (12, 20):
        given = [each.float() if how == "autocast" else each for each in layer(tokens)]
        with tw.simulate("sm_80"):
            found = both_passes(run, *given)
        assert (found[0].dtype, found[2].dtype) == (torch.bfloat16, given[1].dtype)
        assert_near(
            found,
            exact_passes(both_ops, *given, mlp=plain_mlp, activation=plain_activation),
            FP8_ERROR if fp8 else 0.01,
        )


@slow
@in_both_precisions
def test_opcheck(fp8):
    given = [each.requires_grad_() for each in layer(128, 128, 128)]
    checks = "test_faketensor", "test_autograd_registration", *["test_schema"] * (not fp8)  # which cannot compare fp8
    with tw.simulate("sm_80"):
        torch.library.opcheck(*mlp_forward.as_torch_op(*given, "swiglu", fp8, NAMES), test_utils=checks)
        torch.library.opcheck(*ops.gated_activation.as_torch_op(*given[1:3]))


@on("sm_80")
@pytest.mark.parametrize("activation", ["swiglu", "geglu_tanh"])
@pytest.mark.parametrize("shape", [(2, 9, 300), (7,), (), (0, 4)], ids=str)
def test_the_activation_alone(machine, activation, shape):
    given = random(*shape, dtype=torch.float32, scale=4), random(*shape, dtype=torch.float32, seed=1)
    found = passes_on(machine, ops.gated_activation, *given, activation=activation)
    assert_near(found, exact_passes(plain_activation, *given, activation=activation), 2e-6)


@on("sm_90")
@pytest.mark.parametrize("activation", ["swiglu", "geglu_tanh"])
def test_the_activation_of_two_halves_with_extreme_gates(machine, activation):
    gate, up = random(2, 5, 16).chunk(2, -1)
    gate[0, 0, :5] = torch.tensor([-6e4, -100, 0, 100, 6e4])
    found = passes_on(machine, ops.gated_activation, gate, up, activation=activation)
    for ours, right in zip(found, exact_passes(plain_activation, gate, up, activation=activation), strict=True):
        torch.testing.assert_close(ours.double(), right, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "relu"}, "activation is 'swiglu' or 'geglu_tanh'"),
        ({"fp8": "yes"}, "fp8 is False or True"),
        ({"x": random(20, 41)}, r"`w_gate` has shape \(72, 40\)"),
        ({"w_up": random(71, 40)}, r"`w_up` has shape \(71, 40\)"),
        ({"w_down": random(72, 40)}, r"it must have \(40, 72\)"),
        ({"w_down": random(40, 72).float()}, "`w_down` is float32"),
        ({"residual": random(2, 10, 40)}, r"`residual` has shape \(2, 10, 40\)"),
        ({"residual": random(20, 40).half()}, "`residual` is float16"),
        ({"w_up": None}, "`w_up`"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.gated_mlp(**dict(zip(NAMES, layer(), strict=True)) | changes)


def test_gate_and_up_must_be_alike():
    with tw.simulate("sm_90"):
        for up, message in ((random(3), "have one shape"), (random(4).float(), "have one type")):
            with pytest.raises(tw.Error, match=message):
                ops.gated_activation(random(4), up)
