"""The masks that a transformers model gets. This module imports torch, so it is loaded on first need.

A model may hand its mask to our attention, change it first, or use it in attention code of its own. So each gets a mask
that says everything, in a form that its code can read, and no layer's `is_causal` flag has to be true to it.
"""

from __future__ import annotations

import importlib
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tilewright.models.patterns import Pattern, pattern_of

_theirs = importlib.import_module("transformers.masking_utils")
# By the class of a config, since that is all that a mask function learns of its model.
READS_BOOLEANS: dict[type, bool] = {}
HAS_CAUSAL_LAYERS: set[type] = set()
# What models and torch.compile ask of a tensor without reading its elements.
QUESTIONS = {
    each if callable(each) else getattr(each, "__get__", each)
    for name, each in inspect.getmembers(torch.Tensor)
    if name.startswith(("is_", "_is_"))
    or name in ("shape", "size", "ndim", "dim", "numel", "stride", "storage_offset", "untyped_storage", "layout")
    or name
    in ("dtype", "element_size", "device", "get_device", "requires_grad", "grad", "grad_fn", "_base", "_version")
}


class UnbuiltMask(torch.Tensor):
    """A mask of a known pattern. It is one element, until some torch function needs the rest."""

    pattern: Pattern
    built: torch.Tensor | None

    @staticmethod
    def like(element: torch.Tensor, shape: tuple[int, ...], pattern: Pattern) -> UnbuiltMask:
        mask = element.expand(shape).as_subclass(UnbuiltMask)
        mask.pattern, mask.built = pattern, None
        return mask

    def build(self) -> torch.Tensor:
        if self.built is None:  # else the model may have changed it in place
            self.built = _in_type(self.pattern.seen(self.shape[-2], self.shape[-1], self.device), self.dtype).expand(
                self.shape
            )
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # Checkpointing detaches a layer's inputs, and a model on several GPUs moves them.
        if func in (torch.Tensor.to, torch.Tensor.detach) and isinstance(mask := args[0], cls) and mask.built is None:
            with torch._C.DisableTorchFunctionSubclass():
                element = func(mask.new_zeros(()), *args[1:], **kwargs)
            if element.dtype == mask.dtype:
                return cls.like(element, mask.shape, mask.pattern)
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs))
        return func(*args, **kwargs)


def _in_type(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return seen
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)


def transformers_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    allow_is_causal_skip: bool = True,
    **others: Any,
) -> torch.Tensor | None:
    """Boolean for a model that says it supports sdpa, and additive, as with eager attention, for any other."""
    dtype = torch.bool if READS_BOOLEANS.get(type(config), False) else dtype
    allow_is_causal_skip = allow_is_causal_skip and not others.get("allow_is_bidirectional_skip")
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    element, shape = torch.zeros((), dtype=dtype, device=device), (batch_size, 1, q_length, kv_length)
    if pattern := _known_pattern(q_length, kv_length, **others):
        others["mask_function"] = _every_key  # so theirs gives only the padding, and only one row of it
    seen = _theirs.sdpa_mask(**sizes, config=config, device=device, allow_is_causal_skip=allow_is_causal_skip, **others)
    if seen is not None and pattern:
        is_token = None if others.get("attention_mask") is None else seen[:, :, :1]
        return UnbuiltMask.like(element, shape, replace(pattern, is_token=is_token))
    if seen is not None:
        return _in_type(seen, dtype)
    if not allow_is_causal_skip and type(config) not in HAS_CAUSAL_LAYERS:
        return None  # as with eager attention, and no layer could take it for a causal one
    # A lone query is the newest token, and several begin a cache that may have room to spare.
    return UnbuiltMask.like(element, shape, Pattern(right=0 if allow_is_causal_skip and q_length > 1 else None))


def _every_key(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    return key >= 0


def _known_pattern(
    queries: int, keys: int, q_offset: Any = 0, kv_offset: Any = 0, use_vmap: bool = False,
    mask_function: Any = _theirs.causal_mask_function, **_: Any,
) -> Pattern | None:  # fmt: skip
    """A lone query's mask is small as it is. A static cache keeps its offset on the GPU, where it cannot be read."""
    if torch.compiler.is_compiling() or use_vmap or queries == 1 or not type(q_offset) is type(kv_offset) is int:
        return None
    align = {keys - queries: "bottom_right", 0: "top_left"}.get(q_offset - kv_offset)
    pattern = pattern_of(mask_function, Pattern(align=align)) if align else None
    return None if pattern and pattern.documents is not None and (q_offset or kv_offset) else pattern
