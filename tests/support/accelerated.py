"""Tiny models of the families that `accelerate` knows, each beside its stock self."""

import copy
from contextlib import contextmanager

import torch
import transformers
from attentions import running_on
from torch_paths import on_torch_paths

import tilewright as tw
from tilewright import models

VOCABULARY = 40
TOLERANCE = 5e-4  # in float32
# The same sizes for all, so that they share their kernels. Large weights make every part matter.
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "use_cache": False,
}  # fmt: skip
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}
_GEMMA = {"query_pre_attn_scalar": 20, "final_logit_softcapping": 1.5, "attn_logit_softcapping": None}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen2": {},
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3": {},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": _QWEN_EXPERTS | {
        "shared_expert_intermediate_size": 32, "num_hidden_layers": 2, "mlp_only_layers": [1],
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    },
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4},
}  # fmt: skip


def stock_model(family="llama", maker="AutoModelForCausalLM", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    implementations = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return shaken(on_torch_paths(getattr(transformers, maker).from_config(config, **implementations)))


def shaken(model):
    """Norms' weights and biases start at 1 or 0, where leaving them out would not show."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias") or "lora_B" in name:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.train()


def pair(family="llama", *, fp8=False, **settings):
    stock = stock_model(family, **settings)
    return models.accelerate(copy.deepcopy(stock), fp8=fp8, verbose=False), stock


def batch(rows=1, length=8, seed=0):
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens.where(tokens % 5 != 0, -100)}


@contextmanager
def simulated():
    """The ops' own tests look for races."""
    with tw.simulate("sm_90", check=False, schedules=1):
        yield


@contextmanager
def running(machine, model):
    if not machine.is_gpu:
        with simulated():
            yield
    else:
        with running_on(machine), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            model.cuda()
            yield


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().double().cpu()


def assert_near(found, exact, tolerance=TOLERANCE, what=""):
    found, exact = whole(found), whole(exact)
    assert found.shape == exact.shape, what
    assert (found - exact).norm() <= tolerance * exact.norm(), (what, float((found - exact).norm() / exact.norm()))


def assert_same_gradients(ours, stock, tolerance=TOLERANCE):
    for (name, found), exact in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (found.grad is None) == (exact.grad is None), name
        if exact.grad is not None:
            assert_near(found.grad, exact.grad, tolerance, name)


def step(model, inputs):
    device = next(model.parameters()).device
    output = model(**{name: each.to(device) if torch.is_tensor(each) else each for name, each in inputs.items()})
    output.loss.backward()
    return output


def assert_same_step(ours, stock, inputs=None, tolerance=TOLERANCE):
    found, exact = (step(model, inputs or batch()) for model in (ours, stock))
    assert_near(found.loss, exact.loss, tolerance, "loss")
    assert_same_gradients(ours, stock, tolerance)
    return found, exact


def ops_in(loss):
    """The names of the nodes in its graph, without "Backward"."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {type(node).__name__.partition("Backward")[0] for node in seen}
