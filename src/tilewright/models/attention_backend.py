"""`attention` as one of the attention implementations of Hugging Face's transformers."""

import importlib
import sys
from typing import Any

from tilewright.errors import MissingPackageError, UnsupportedError
from tilewright.kernels.attention.op import attention
from tilewright.kernels.attention.score_functions import soft_cap

NAME = "tilewright"
# Models pass on keywords of every kind, so only those that would change the result can be refused.
_REFUSED = {
    "head_mask": "masks on the weights",
    "cache": "paged caches",
    "block_table": "paged caches",
}


def register_with_transformers() -> None:
    """Offers `attention` to Hugging Face's transformers: a model then takes `attn_implementation="tilewright"`."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise MissingPackageError("transformers is not installed.", "Run: pip install 'transformers>=5'") from error
    from tilewright.models.masks import transformers_mask
    from tilewright.models.support import watch_models

    watch_models(transformers.PreTrainedModel, NAME)
    transformers.AttentionInterface.register(NAME, transformers_attention)
    # Without a mask function of that name, a model would drop its padding mask.
    transformers.AttentionMaskInterface.register(NAME, transformers_mask)


def transformers_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    s_aux: Any = None,
    indices: Any = None,
    block_indices: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    """Takes `[batch, heads, length, size]`, and gives `[batch, length, heads, size]` and no weights."""
    _refuse_others(others)
    # Some layers pass their dropout in evaluation too, and leave it to the eager function to ignore.
    dropout = dropout if getattr(module, "training", True) else 0.0
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "scale": scaling,
        "enable_gqa": True,
        "sinks": s_aux if s_aux is None else s_aux.flatten(),
    }
    is_packed, pattern = cu_seq_lens_q is not None or cu_seq_lens_k is not None, None
    is_combined = indices is not None or block_indices is not None or position_bias is not None
    if attention_mask is None:  # else it holds the causal mask and the window too
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options |= _band(query.shape[2], key.shape[2], bool(is_causal), sliding_window)
    elif hasattr(attention_mask, "built"):  # an UnbuiltMask, whose class cannot be imported without torch
        if attention_mask.built is not None or (is_combined and attention_mask.pattern.documents is not None):
            attention_mask = attention_mask.build()
        else:
            pattern = attention_mask.pattern
            attention_mask = pattern.is_token if pattern.is_token is None else pattern.is_token.to(query.device)
            options |= pattern.band()
    if indices is not None or block_indices is not None:
        attention_mask = _masked(attention_mask, _chosen_keys(module, query, key, indices, block_indices))
    if is_packed and (query.shape[0] != 1 or cu_seq_lens_q is None or cu_seq_lens_k is None):
        raise UnsupportedError("`cu_seq_lens_q` and `cu_seq_lens_k` go together, with a batch of one row.")
    if is_packed and attention_mask is None and position_bias is None:
        tokens = [x[0].transpose(0, 1) for x in (query, key, value)]
        options |= {"query_offsets": cu_seq_lens_q, "key_offsets": cu_seq_lens_k, "align": "bottom_right"}
        return attention(*tokens, **_capped(options, softcap))[None].contiguous(), None
    if is_packed:
        attention_mask = _masked(attention_mask, _same_sequence(query, key, cu_seq_lens_q, cu_seq_lens_k))
    options["attn_mask"] = attention_mask if position_bias is None else _biased(attention_mask, position_bias)
    if pattern is not None and not (is_combined or is_packed):
        options |= pattern.hiding(query, key)
    return attention(query, key, value, **_capped(options, softcap)).transpose(1, 2).contiguous(), None


def _capped(options: dict[str, Any], softcap: float | None) -> dict[str, Any]:
    if softcap is None:
        return options
    return options | {"score_function": soft_cap, "score_inputs": (*options.get("score_inputs", ()), float(softcap))}


def _refuse_others(others: dict[str, Any]) -> None:
    hint = 'Use attn_implementation="eager".'
    if others.get("output_attentions"):
        raise UnsupportedError("`output_attentions` needs the weights, which this attention never stores.", hint)
    for name, what in _REFUSED.items():
        if others.get(name) is not None:
            raise UnsupportedError(f"The model passes `{name}`, and this attention has no {what}.", hint)


def _band(queries: int, keys: int, is_causal: bool, sliding_window: int | None) -> dict[str, Any]:
    """What no mask means: a lone query is the newest token, and several begin a cache that may have room to spare."""
    band: dict[str, Any] = {}
    if queries == 1:
        band["align"] = "bottom_right"
    elif is_causal:
        band["is_causal"] = True
    if sliding_window is not None and keys > sliding_window:
        band["window"] = sliding_window - 1, sliding_window - 1  # theirs counts the query's own token
    return band


def _same_sequence(query: Any, key: Any, query_offsets: Any, key_offsets: Any) -> Any:
    torch = sys.modules["torch"]
    rows, columns = (
        torch.bucketize(torch.arange(x.shape[2], device=x.device), offsets, right=True)
        for x, offsets in ((query, query_offsets), (key, key_offsets))
    )
    return rows[:, None] == columns


def _chosen_keys(module: Any, query: Any, key: Any, indices: Any, block_indices: Any) -> Any:
    """The mask of a sparse model, which lists keys or blocks of keys for each query. A negative entry is unused."""
    torch, keys = sys.modules["torch"], key.shape[2]
    if indices is not None:
        name, chosen, block = "indices", indices[:, None], 1
    else:
        name, chosen = "block_indices", block_indices
        block = getattr(getattr(module, "indexer", None), "block_size", 0)
    if chosen.ndim != 4 or not block:
        raise UnsupportedError(f"The model passes `{name}` in an unknown form.", 'Use attn_implementation="eager".')
    blocks = -(-keys // block)
    seen = chosen.new_zeros((*chosen.shape[:3], blocks + 1), dtype=torch.bool)
    seen = seen.scatter(-1, chosen.long().where(chosen >= 0, blocks), True)
    seen = seen[..., torch.arange(keys, device=key.device) // block]
    return seen if seen.shape[1] == 1 else seen.repeat_interleave(query.shape[1] // seen.shape[1], 1)


def _biased(mask: Any, bias: Any) -> Any:
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else _masked(bias, mask)


def _masked(mask: Any, seen: Any) -> Any:
    if mask is None:
        return seen
    return mask.where(seen, -float("inf")) if mask.is_floating_point() else mask & seen
