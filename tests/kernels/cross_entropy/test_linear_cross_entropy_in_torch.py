"""`linear_cross_entropy` as a torch operator: the work that it does, and what it keeps."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from layers import assert_equal, assert_near, both_passes, exact_passes, kept_by, products_in, random
from products import slow
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright import ops
from tilewright.kernels.cross_entropy.op import loss_and_sums
from tilewright.kernels.cross_entropy.reference import exact_loss


def batch(tokens=12, dtype=torch.bfloat16):
    x, weight = random(tokens, 16, dtype=dtype), random(40, 16, dtype=dtype, scale=0.3)
    return x.requires_grad_(), weight.requires_grad_(), torch.arange(tokens)


@pytest.mark.parametrize(
    ("frozen", "products"), [pytest.param((), 3, marks=slow), pytest.param((0,), 2, marks=slow), ((1,), 2), ((0, 1), 1)]
)
def test_only_the_wanted_products_run(frozen, products):
    given = [each.detach() if number in frozen else each for number, each in enumerate(batch())]
    assert products_in(lambda: (loss := ops.linear_cross_entropy(*given)).requires_grad and loss.backward()) == products
    with torch.no_grad():
        assert products_in(lambda: ops.linear_cross_entropy(*given)) == 1
    with FlopCounterMode(display=False) as counter:
        ops.linear_cross_entropy(*(each.to("meta") for each in given))
    assert counter.get_total_flops() == products * 2 * 12 * 16 * 40


def test_what_is_kept_leaves_room_for_the_gradients():
    x, weight = (torch.empty(n, 2048, device="meta").bfloat16().requires_grad_() for n in (16384, 128256))
    labels = torch.empty(16384, device="meta", dtype=torch.int64)
    assert kept_by(ops.linear_cross_entropy, x, weight, labels) + x.nbytes + weight.nbytes < 1.6e9
    assert kept_by(ops.linear_cross_entropy, x, weight, labels, reduction="none") == 0


@pytest.mark.gpu
def test_llamas_shape_in_its_memory_and_in_a_graph():
    x, weight = (torch.randn(n, 2048, device="cuda").bfloat16() * scale for n, scale in ((16384, 1), (128256, 0.05)))
    labels = torch.randint(128256, (16384,), device="cuda")

    def step():
        loss = ops.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), labels)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    torch.cuda.reset_peak_memory_stats()
    before, eager = torch.cuda.memory_allocated(), step()
    assert torch.cuda.max_memory_allocated() - before <= 1.6e9
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    graph.replay()
    assert_equal(replayed, eager)
    last = x[-64:].detach().double().requires_grad_()
    exact_loss(last, weight.detach(), labels[-64:], num_items_in_batch=len(x)).backward()
    assert_near([eager[1][-64:]], [last.grad], 4e-3)


@slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("how", ["compiled", "checkpointed", "autocast"])
def test_in_training(how, reduction):
    def loss(x, weight, labels):
        with torch.autocast("cpu", torch.bfloat16) if how == "autocast" else nullcontext():
            items = (labels >= 0).sum() if reduction == "mean" else None
            return ops.linear_cross_entropy(x[None], weight, labels[None], num_items_in_batch=items, **settings)

    torch.compiler.reset()
    settings, run = {"reduction": reduction, "softcap": 5.0}, loss
    if how == "compiled":
        run = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    elif how == "checkpointed":
        run = partial(checkpoint, loss, use_reentrant=False)
    for tokens in (12, 20):
        x, weight, labels = batch(tokens)
        given = (x.float(), weight.float(), labels) if how == "autocast" else (x, weight, labels)
        with tw.simulate("sm_80"):
            found = both_passes(run, *given)
        assert found[2].dtype == given[1].dtype
        assert_near(
            found, exact_passes(lambda x, w, labels: exact_loss(x[None], w, labels[None], **settings), *given), 5e-3
        )


@slow
def test_a_retained_graph_gives_its_gradients_again_and_has_no_second_derivative():
    x, weight, labels = batch()
    with tw.simulate("sm_80"):
        loss = ops.linear_cross_entropy(x, weight, labels)
        first, second = (torch.autograd.grad(loss * by, (x, weight), retain_graph=True) for by in (2, 4))
        assert_equal([2 * each for each in first], second)
        with pytest.raises(tw.Error, match="linear_cross_entropy has no second derivative"):
            torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()


@slow
@pytest.mark.parametrize(("reduction", "wanted"), [("mean", ("x", "weight")), ("none", ())])
def test_opcheck(reduction, wanted):
    operator = loss_and_sums.as_torch_op(*batch(), None, (-100, reduction, 0.0, None, 0.0), wanted)
    with tw.simulate("sm_80"):
        torch.library.opcheck(*operator, test_utils=("test_schema", "test_faketensor", "test_autograd_registration"))
