"""`moe` as a torch operator, and in place of transformers' layers."""

from contextlib import nullcontext

import pytest
import torch
from machines import on
from products import slow
from torch.utils.checkpoint import checkpoint
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import tilewright as tw
from tilewright import ops
from tilewright.kernels.moe.op import moe_forward, settings_of

SIZES = {"hidden_size": 32, "num_experts_per_tok": 2, "experts_implementation": "eager"}


def qwen3(block, x):
    choices = ops.moe_router(torch.nn.functional.linear(x, block.gate.weight), 2, normalize=block.gate.norm_topk_prob)
    return ops.moe(x, block.experts.gate_up_proj, block.experts.down_proj, *choices)


def gpt_oss(block, x):
    own, choices = block.experts, ops.moe_router(torch.nn.functional.linear(x, *block.router.parameters()), 2)
    biases = {"bias_up": own.gate_up_proj_bias, "bias_down": own.down_proj_bias}
    matrices = own.gate_up_proj.mT, own.down_proj.mT
    return ops.moe(x, *matrices, *choices, activation="clamped_swiglu", interleaved=True, **biases)


def qwen3_block(**settings):
    return Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(num_experts=6, moe_intermediate_size=24, **SIZES, **settings))


LAYERS = {
    "Qwen3-MoE": (qwen3, lambda: qwen3_block(norm_topk_prob=True)),
    "Qwen3-MoE, not normalised": (qwen3, lambda: qwen3_block(norm_topk_prob=False)),
    "gpt-oss": (gpt_oss, lambda: GptOssMLP(GptOssConfig(num_local_experts=6, intermediate_size=24, **SIZES))),
}


def tiny(name, device="cpu"):
    """With weights so large that gpt-oss's limit is often passed."""
    torch.manual_seed(0)
    block = LAYERS[name][1]()
    for key, parameter in block.named_parameters():
        torch.nn.init.normal_(parameter, std=1 if key.startswith("experts") else 0.2)
    return LAYERS[name][0], block.to(device), torch.randn(11, 32, device=device, requires_grad=True)


def assert_same_passes(found, expected, leaves, tolerance):
    d_out = torch.randn_like(expected)
    results = [(out.float(), *torch.autograd.grad(out, leaves, d_out)) for out in (found, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def check_layer(machine, name):
    machine(lambda: None)  # which skips a target that the GPU lacks
    ours, block, x = tiny(name, "cuda" if machine.is_gpu else "cpu")
    with tw.target(machine.target) if machine.is_gpu else tw.simulate(machine.target):
        found, expected = ours(block, x), block(x[None])
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert_same_passes(found, expected[0], [x, *block.parameters()], 1e-5)


@slow
@on("sm_75", "sm_80", "sm_90", "sm_100")
@pytest.mark.parametrize("name", LAYERS)
def test_transformers_layers_give_the_same_outputs_and_gradients(machine, name):
    check_layer(machine, name)


@on("sm_80")
@pytest.mark.exhaustive
def test_gpt_oss(machine):
    check_layer(machine, "gpt-oss")


@slow
@pytest.mark.parametrize("how", ["compiled", "checkpointed", "autocast", "frozen experts"])
def test_in_training(how):
    ours, block, x = tiny("Qwen3-MoE")
    block.experts.requires_grad_(how != "frozen experts")
    run = {
        "compiled": torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True),
        "checkpointed": lambda *given: checkpoint(ours, *given, use_reentrant=False),
    }.get(how, ours)
    leaves = [each for each in (x, *block.parameters()) if each.requires_grad]
    with tw.simulate("sm_80"):
        with torch.autocast("cpu", torch.float16) if how == "autocast" else nullcontext():
            found = run(block, x)
        assert found.dtype == (torch.float16 if how == "autocast" else torch.float32)
        assert_same_passes(found, block(x[None])[0], leaves, 5e-3 if how == "autocast" else 1e-5)


def meta_layer():
    shapes = (64, 32), (4, 48, 32), (4, 32, 24), (64, 2)
    x, w_up, w_down, weights = (torch.empty(shape, device="meta", requires_grad=True) for shape in shapes)
    return x, w_up, w_down, torch.empty(64, 2, dtype=torch.int32, device="meta"), weights


def test_only_the_arguments_and_the_first_product_are_kept():
    given, kept = meta_layer(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ops.moe(*given)
    assert [x.numel() for x in kept if not any(x is each for each in given)] == [64 * 2 * 48]


@slow
def test_opcheck():
    _, block, x = tiny("Qwen3-MoE")
    logits = torch.randn(11, 6, requires_grad=True)
    choices = logits.topk(2).indices, torch.rand(11, 2, requires_grad=True)
    settings = settings_of("swiglu", False, None, None)
    with tw.simulate("sm_80"):
        # torch's check of compiled gradients adds floats into the first result, and here that holds integers.
        torch.library.opcheck(*ops.moe_router.as_torch_op(logits, 2), test_utils=("test_schema", "test_faketensor"))
        torch.library.opcheck(
            *moe_forward.as_torch_op(x, *block.experts.parameters(), *choices, None, None, settings, True)
        )
