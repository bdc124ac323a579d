"""The models that are timed, and each way of speeding one up."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from tilewright import models
from tilewright.cuda import driver
from tilewright.runtime.builds import background

OURS, IN_FP8, LIGER, COMPILED, STOCK = "`accelerate`", "`accelerate`, fp8", "Liger", "torch.compile", "stock"
LLAMA = {
    "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
    "num_key_value_heads": 8, "num_hidden_layers": 16, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip
_QWEN = {"hidden_size": 2048, "head_dim": 128, "vocab_size": 151936}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": LLAMA,
    "8 layers of Qwen3-1.7B": _QWEN | {
        "model_type": "qwen3", "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8,
        "num_hidden_layers": 8, "tie_word_embeddings": True,
    },
    "4 layers of Qwen3-30B-A3B": _QWEN | {
        "model_type": "qwen3_moe", "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True, "num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 4,
    },
}  # fmt: skip


class Contender(NamedTuple):
    model: Any
    surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext

    def step(self, batch: dict[str, Any]) -> Any:
        self.model.zero_grad()
        with self.surroundings():
            loss = self.model(**batch, use_cache=False).loss
            loss.backward()
        return loss.detach()


def has_liger() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def stock_model(torch: Any, shape: dict[str, Any], dtype: Any, attention: str = "sdpa") -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**shape, max_position_embeddings=2**14)
    torch.manual_seed(0)
    with torch.empty(0, device="cuda").device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).train()


def contender(torch: Any, name: str, stock: Any) -> Contender:
    """It has the stock model's very parameters, so that memory holds them once."""
    model = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    if name in (OURS, IN_FP8):
        models.accelerate(model, fp8=name == IN_FP8, verbose=False)
    elif name == COMPILED:
        for module in (*model.model.layers, model.model.norm):
            module.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return _with_liger(model) if name == LIGER else Contender(model)


def _with_liger(model: Any) -> Contender:
    """Liger patches transformers' module too, which must not reach the other contenders.

    Its experts tune themselves for minutes, so those stay transformers' grouped products.
    """
    names, family = vars(sys.modules[type(model).__module__]), model.config.model_type
    apply = getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{family}")
    before = dict(names)
    apply(model=model, swiglu=not hasattr(model.config, "num_experts_per_tok"))
    patches = {name: value for name, value in names.items() if value is not before.get(name)}
    names.update(before)
    return Contender(model, partial(mock.patch.dict, names, patches))


def build_kernels(torch: Any, accelerated: list[Any], batches: list[dict[str, Any]]) -> None:
    """On all cores. Under `tilewright bench`, a step starts no builds in other processes."""
    builds_of_a_step = importlib.import_module("tilewright.models.acceleration.first_step").builds_of_a_step
    device, jobs = driver.device(torch.cuda.current_device()), dict[Any, Any]()
    for model in accelerated:
        for batch in batches:
            jobs |= builds_of_a_step(model, batch, device)
    background.run_all(jobs, lambda ended: None)
