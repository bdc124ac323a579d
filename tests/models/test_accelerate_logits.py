"""The loss of an accelerated model, and the logits that it does without until they are read."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from attentions import QUIET
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.utils.checkpoint import checkpoint

pytest.importorskip("transformers")

from accelerated import assert_near, assert_same_gradients, assert_same_step, batch, ops_in, pair, simulated

import tilewright as tw
from tilewright.models.acceleration.logits import unbuilt_logits
from tilewright.models.acceleration.traced_logits import traced_logits

pytestmark = QUIET


def unbuilt_and_exact(softcap=None):
    torch.manual_seed(0)
    leaves = hidden, weight = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    exact = hidden @ weight.T if softcap is None else softcap * torch.tanh(hidden @ weight.T / softcap)
    return unbuilt_logits(hidden, weight, torch.float32, softcap), exact, leaves


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def assert_same_with_gradients(found, exact, leaves):
    assert_near(found, exact)
    gradient = torch.randn_like(exact)
    for ours, theirs in zip(*(torch.autograd.grad(each, leaves, gradient) for each in (found, exact)), strict=True):
        assert_near(ours, theirs)


def halved_in_place(logits):
    logits /= 2
    logits[0] = 0
    return logits


def from_cpp(logits):
    with torch._C.DisableTorchFunctionSubclass():
        return logits.exp()


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits,
        lambda logits: logits[:, :-1].log_softmax(-1),
        lambda logits: torch.cat([logits, logits]),
        lambda logits: logits.to(torch.float64).float().sin(),
        Squared.apply,
        lambda logits: logits.clone().mul_(2) + logits,
        halved_in_place,
        from_cpp,
    ],
)
def test_they_are_like_any_tensor(use, softcap):
    logits, exact, leaves = unbuilt_and_exact(softcap)
    assert_same_with_gradients(use(logits), use(exact), leaves)


def compiled(function, graphs=None, fullgraph=True):
    """`graphs` gets the forward and the backward one."""

    def keep(graph, _):
        ([] if graphs is None else graphs).append(graph)
        return make_boxed_func(graph)

    torch.compiler.reset()
    return torch.compile(function, backend=aot_autograd(fw_compiler=keep), fullgraph=fullgraph)


def head(hidden, weight):
    return traced_logits(hidden * 1, weight, torch.float32, 2.0)


def changed_and_returned(logits):
    logits.mul_(2)
    return logits


def first_without_a_gradient(logits):
    with torch.no_grad():
        largest = logits.amax()
    return logits - largest


def after_a_graph_break(logits):
    torch._dynamo.graph_break()
    return logits.float().logsumexp(-1)


@pytest.mark.parametrize(
    ("use", "is_one_graph"),
    [
        (lambda logits: logits, True),
        (lambda logits: torch.cat([logits, logits.float()]).log_softmax(-1) * logits.shape[-1], True),
        (changed_and_returned, True),
        (after_a_graph_break, False),
        (first_without_a_gradient, False),
        (lambda logits: checkpoint(torch.sin, logits, use_reentrant=False), False),
        (lambda logits: Reversed.apply(logits), False),
    ],
)
def test_compiled_code_can_use_them_or_return_them(use, is_one_graph):
    _, exact, leaves = unbuilt_and_exact(2.0)
    found = compiled(lambda *leaves: use(head(*leaves)), fullgraph=is_one_graph)(*leaves)
    assert_same_with_gradients(Squared.apply(found), Squared.apply(use(exact)), leaves)


def test_a_compiled_model_gives_them_with_their_gradient():
    ours, stock = pair("gemma2", num_hidden_layers=0)
    with simulated():
        found, exact = compiled(ours)(**batch()), stock(**batch())
        assert "logits" in found and found.logits.elements is None
        for output in (found, exact):
            (output.loss + output.logits.logsumexp(-1).square().mean()).backward()
    assert_near(found.logits, exact.logits)
    assert_same_gradients(ours, stock)


def test_compiled_code_makes_nothing_of_their_size():
    def step(hidden, weight):
        logits = head(hidden, weight)
        return hidden.sum() + weight.sum(), logits.to(torch.half) if logits.dtype == torch.float32 else None

    (_, exact, leaves), graphs = unbuilt_and_exact(2.0), []
    loss, logits = compiled(step, graphs)(*leaves)
    loss.backward()
    nodes = [node for graph in graphs for node in graph.graph.nodes]
    large = [node for node in nodes if getattr(node.meta.get("val"), "shape", None) == exact.shape]
    assert len(graphs) == 2 and [node for node in large if any(node.meta["val"].stride()[:-1])] == []
    assert logits.elements is None and logits.dtype == torch.half
    assert all((each.grad == 1).all() for each in leaves)
    assert_near(logits, exact, 1e-3)


def test_a_graph_that_also_changes_the_weight_gives_no_wrong_ones():
    def step(hidden, weight):
        logits = head(hidden, weight)
        with torch.no_grad():
            weight += 1
        return logits

    logits = compiled(step)(*unbuilt_and_exact()[2])
    with pytest.raises(tw.Error, match="output_logits=True"):
        logits.argmax(-1)


def test_they_can_leave_torch():
    logits, exact, _ = unbuilt_and_exact()
    for taken in (logits.tolist(), logits.detach().numpy(), pickle.loads(pickle.dumps(logits))):
        assert_near(torch.as_tensor(taken), exact)
    assert "tensor(" in repr(logits)


def test_questions_and_conversions_build_nothing():
    logits, _, _ = unbuilt_and_exact()
    converted = logits.to(torch.bfloat16).float()
    converted.register_hook(print)
    assert (converted.shape, converted.dtype, converted.requires_grad) == ((2, 3, 5), torch.float32, True)
    assert logits.elements is None and converted.elements is None


def test_ddp_passes_them_on_unbuilt(one_rank):
    """With `find_unused_parameters`, all outputs go through one node, so the backward pass comes to theirs."""
    logits, _, (hidden, weight) = unbuilt_and_exact()
    with torch.no_grad():
        weight += 1  # now to build them is an error
    model = torch.nn.Linear(1, 1)
    model.forward = lambda: (hidden.sum() + model.bias.sum(), logits.float())
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    wrapped.register_comm_hook(None, noop_hook)  # that group's reductions give nothing back
    wrapped()[0].backward()
    assert (hidden.grad == 1).all() and weight.grad is None


@pytest.mark.parametrize("how", ["optimizer", "fused optimizer", "freed"])
def test_they_are_never_built_from_another_weight(how):
    logits, _, (_, weight) = unbuilt_and_exact()
    if how == "freed":
        weight.untyped_storage().resize_(0)
    else:
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], fused=how == "fused optimizer").step()
    with pytest.raises(tw.Error, match="output_logits=True"):
        logits.argmax(-1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 11},
        {"num_items_in_batch": torch.tensor(11)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"labels": batch()["input_ids"], "ignore_index": int(batch()["input_ids"][0, 3])},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, 4:]},
        {"output_hidden_states": True},
    ],
)
def test_the_keywords_of_the_stock_loss(extra):
    ours, stock = pair()
    with simulated():
        found, exact = assert_same_step(ours, stock, batch() | extra)
    assert "linear_cross_entropy" in ops_in(found.loss)
    assert type(found) is type(exact) and list(found) == list(exact)
    for ours, theirs in zip(*([each.logits, *(each.hidden_states or ())] for each in (found, exact)), strict=True):
        assert_near(ours, theirs)


@pytest.mark.exhaustive
def test_a_batch_with_every_label_ignored():
    with simulated():
        for model in pair():
            loss = model(**batch() | {"labels": torch.full((1, 8), -100)}).loss
            loss.backward()
            assert loss.isnan() and not any(each.grad.any() for each in model.parameters())


@pytest.mark.exhaustive
def test_a_loss_that_also_uses_the_logits_in_a_tuple():
    ours, stock = pair("gemma2")
    with simulated():
        for model in (ours, stock):
            loss, logits = model(**batch(), return_dict=False)
            loss *= 2
            (loss + logits.logsumexp(-1).square().mean()).backward()
    assert_same_gradients(ours, stock)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["no labels", "no gradient", "output_logits", "own loss", "hook"])
def test_where_they_are_computed_at_once(how):
    (ours, stock), inputs, seen = pair(), batch(), []
    for model in (ours, stock):
        if how == "own loss":
            model.loss_function = lambda logits, labels, **_: logits.square().mean()
        if how == "hook":
            model.lm_head.register_forward_hook(lambda head, inputs, logits: seen.append(logits) or 2 * logits)
    inputs = {"input_ids": inputs["input_ids"]} if how == "no labels" else inputs
    with simulated(), torch.set_grad_enabled(how != "no gradient"):
        found, exact = ours(**inputs, output_logits=how == "output_logits"), stock(**inputs)
    assert type(found.logits) is torch.Tensor and len(seen) == 2 * (how == "hook")
    for name in exact:
        assert_near(found[name], exact[name])


@pytest.mark.exhaustive
def test_nothing_waits_for_the_garbage_collector():
    ours = copy.deepcopy(pair()[0])
    with simulated():
        ours(**batch(3, 32))  # tracing kernels does leave cycles
        gc.collect()
        gc.disable()
        try:
            output = ours(**batch(3, 32))
            output.logits.sum()
            held = [weakref.ref(each) for each in (ours, output.logits.recipe.hidden, output.logits.elements)]
            del ours, output
            assert [each() for each in held] == [None] * 3
        finally:
            gc.enable()
