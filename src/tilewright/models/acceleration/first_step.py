"""Has the kernels of a model's first training step built side by side. The step itself would wait for one at a time.

The ops are called as the model will call them, on tensors that hold nothing. A call that is missing here only costs
time: its kernel is built when the step comes to it.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.cuda import driver
from tilewright.errors import Error
from tilewright.kernels.attention.op import attention
from tilewright.kernels.cross_entropy.op import linear_cross_entropy
from tilewright.kernels.fp8_linear.op import fp8_linear
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.gated_mlp.op import gated_mlp
from tilewright.kernels.moe.router_op import moe_router
from tilewright.kernels.rows.norm_op import rms_norm
from tilewright.kernels.rows.rotary_op import rotary
from tilewright.models.acceleration.attention import Attention
from tilewright.models.acceleration.experts import has_our_gate, run_experts
from tilewright.models.acceleration.layers import Layer
from tilewright.models.acceleration.linears import is_in_fp8, is_plain
from tilewright.models.acceleration.mlps import Mlp
from tilewright.models.acceleration.norms import Norm, ZeroCenteredNorm
from tilewright.models.acceleration.precision import product_type
from tilewright.models.acceleration.replacing import Overlay
from tilewright.models.attention_backend import NAME
from tilewright.models.patterns import Pattern
from tilewright.runtime.builds import background
from tilewright.runtime.places import Rehearsal, choosing, chosen

_started: set[int] = set()  # the ids of configs, since DataParallel makes a new model for every step


@dataclass(frozen=True)
class _Step:
    batch: tuple[int, ...]
    is_padded: bool
    items: Any  # what the loss is divided by
    wide: torch.dtype  # of the weights, and of the residual stream
    low: torch.dtype  # of the products

    def tokens(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(*self.batch, *shape, dtype=dtype or self.low, device="cpu", requires_grad=True)

    def like(self, weight: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(weight.shape, dtype=dtype or self.low, device="cpu", requires_grad=weight.requires_grad)


def _attention(layer: Any, step: _Step) -> Iterator[Any]:
    heads = layer.config.num_attention_heads, *[layer.config.num_key_value_heads] * 2
    q, k, v = (step.tokens(count, layer.head_dim).transpose(1, 2) for count in heads)
    is_token = torch.empty(step.batch, dtype=torch.bool, device="cpu")[:, None, None] if step.is_padded else None
    pattern = Pattern(right=0, is_token=is_token)
    yield attention(q, k, v, enable_gqa=True, scale=layer.scaling, **pattern.band(), **pattern.hiding(q, k))
    table = torch.empty(1, step.batch[1], layer.head_dim, dtype=step.wide, device="cpu")[..., : layer.head_dim // 2]
    yield rotary(q, table, table), rotary(k, table, table)
    if is_in_fp8(layer.o_proj):
        yield fp8_linear(step.tokens(layer.o_proj.in_features), step.like(layer.o_proj.weight))


def _mlp(mlp: Any, step: _Step, adds_residual: bool) -> Iterator[Any]:
    down, activation = mlp.down_proj, mlp.gate_name() or "swiglu"
    if all(map(is_plain, [*mlp.first_linears(), down])):
        weights = [step.like(each) for each in (down.weight.T, down.weight.T, down.weight)]
        x = step.tokens(down.out_features)
        residual = step.tokens(down.out_features, dtype=step.wide) if adds_residual else None
        yield gated_mlp(x, *weights, activation=activation, residual=residual, fp8=is_in_fp8(down))
    else:
        yield gated_activation(*[step.tokens(mlp.config.intermediate_size) for _ in range(2)], activation=activation)


def _experts(experts: Any, step: _Step) -> Iterator[Any]:
    twin, top = Overlay(experts), experts.config.num_experts_per_tok
    for name, weight in experts.named_parameters():
        setattr(twin, name, step.like(weight, step.wide if name.endswith("bias") else step.low))
    numbers, weights = moe_router(step.tokens(experts.num_experts).flatten(0, 1), top)
    yield run_experts(twin, step.tokens(experts.config.hidden_size).flatten(0, 1), numbers.long(), weights)


def _has_our_experts(module: Any) -> bool:
    return hasattr(module, "_apply_gate") and module.config._experts_implementation == NAME and has_our_gate(module)


def _norm(norm: Any, step: _Step) -> Iterator[Any]:
    width = len(norm.weight)
    weight = step.like(norm.weight, torch.float32 if isinstance(norm, ZeroCenteredNorm) else step.wide)
    yield rms_norm(step.tokens(width), width, weight, residual=step.tokens(width, dtype=step.wide))
    yield rms_norm(step.tokens(width, dtype=step.wide), width, weight)


def _loss(model: Any, step: _Step) -> Iterator[Any]:
    weight, labels = step.like(model.lm_head.weight), torch.empty(step.batch, dtype=torch.int64, device="cpu")
    x = step.tokens(weight.shape[1])
    yield linear_cross_entropy(x, weight, labels, softcap=model.softcap(), num_items_in_batch=step.items)


def builds_of_a_step(model: Any, keywords: dict[str, Any], device: driver.Device) -> background.Jobs:
    """Those that are not in the cache. `keywords` are the model's, and have labels."""
    weight, items = model.lm_head.weight, keywords.get("num_items_in_batch")
    step = _Step(
        tuple(torch.atleast_2d(keywords["labels"]).shape[-2:]),
        keywords.get("attention_mask") is not None,
        torch.empty_like(items, device="cpu") if isinstance(items, Tensor) else items,
        weight.dtype,
        product_type(weight),
    )
    modules = [*model.modules()]
    adds_in_mlp = any(isinstance(each, Layer) and each.ends_with_our_mlp() for each in modules)
    calls = [  # for the last module of each kind, and the longest builds first
        *[_attention(each, step) for each in modules if isinstance(each, Attention)][-1:],
        _loss(model, step),
        *[_mlp(each, step, adds_in_mlp) for each in modules if isinstance(each, Mlp)][-1:],
        *[_experts(each, step) for each in modules if _has_our_experts(each)][-1:],
        *[_norm(each, step) for each in modules if isinstance(each, Norm)][-1:],
    ]
    rehearsal = Rehearsal(device, is_for_all_sizes=False)
    # A new thread has none of the caller's autocast, dispatch modes or hooks on saved tensors.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_rehearse, rehearsal, calls).result()
    return rehearsal.builds


def _rehearse(rehearsal: Rehearsal, parts: list[Iterator[Any]]) -> None:
    for calls in parts:
        with choosing(rehearsal), suppress(Error):  # if the model does make that call, it meets the error itself
            for results in calls:
                outputs = results if isinstance(results, tuple) else (results,)
                torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


def start_builds(model: Any, keywords: dict[str, Any]) -> None:
    """Once for each model."""
    weight = model.lm_head.weight
    if weight.is_cuda and id(model.config) not in _started and chosen.get() is None and background.most_jobs():
        _started.add(id(model.config))
        background.submit(builds_of_a_step(model, keywords, driver.device(weight.device.index)))
