"""`attention` as one of the attention implementations of Hugging Face's transformers."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from tilewright.errors import MissingPackageError, UnsupportedError
from tilewright.kernels.score_functions import soft_cap
from tilewright.ops.attention_op import attention

NAME = "tilewright"
# Models pass on keywords of every kind, so only those that would change the result can be refused.
_REFUSED = {
    "s_aux": "attention sinks",
    "head_mask": "masks on the weights",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "paged caches",
    "block_table": "paged caches",
}


def register_with_transformers() -> None:
    """Offers `attention` to Hugging Face's transformers: a model then takes `attn_implementation="tilewright"`."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise MissingPackageError("transformers is not installed.", "Run: pip install 'transformers>=5'") from error
    transformers.AttentionInterface.register(NAME, transformers_attention)
    # Without a mask function of that name, a model would drop its padding mask.
    transformers.AttentionMaskInterface.register(NAME, transformers.AttentionMaskInterface()["sdpa"])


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
    **others: Any,
) -> tuple[Any, None]:
    """Takes `[batch, heads, length, size]`, and gives `[batch, length, heads, size]` and no weights."""
    _refuse_others(others)
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "enable_gqa": True}
    if softcap is not None:
        options |= {"score_function": soft_cap, "score_inputs": (float(softcap),)}
    if attention_mask is None:  # else it holds the causal mask and the window too
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options |= _band(query.shape[2], key.shape[2], bool(is_causal), sliding_window)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if query.shape[0] != 1 or cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise UnsupportedError("`cu_seq_lens_q` and `cu_seq_lens_k` go together, with a batch of one row.")
        if attention_mask is None and position_bias is None:
            tokens = [x[0].transpose(0, 1) for x in (query, key, value)]
            options |= {"query_offsets": cu_seq_lens_q, "key_offsets": cu_seq_lens_k, "align": "bottom_right"}
            return attention(*tokens, **options)[None].contiguous(), None
        attention_mask = _masked(attention_mask, _same_sequence(query, key, cu_seq_lens_q, cu_seq_lens_k))
    if position_bias is not None:
        if attention_mask is not None and attention_mask.is_floating_point():
            raise UnsupportedError("Beside `position_bias`, `attention_mask` must be boolean, not additive.")
        attention_mask = position_bias if attention_mask is None else _masked(position_bias, attention_mask)
    return attention(query, key, value, attention_mask, **options).transpose(1, 2).contiguous(), None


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


def _masked(mask: Any, seen: Any) -> Any:
    if mask is None:
        return seen
    return mask.where(seen, -float("inf")) if mask.is_floating_point() else mask & seen
