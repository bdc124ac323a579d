"""Attention and the recurrent layers: each rank takes some of the heads, or of the batch."""

from typing import Any

from tilewright.kernels.attention.block_masks import _lists
from tilewright.kernels.attention.checks import LISTS, Settings
from tilewright.kernels.attention.op import attention_forward, named
from tilewright.kernels.attention.score_functions import same_document, soft_cap
from tilewright.kernels.delta_rule.op import gated_delta_rule_forward
from tilewright.kernels.linear_attention.op import linear_attention_forward
from tilewright.kernels.sharding.broadcasting import cut_along, unless_broadcast
from tilewright.kernels.sharding.rows import refuse_dropout
from tilewright.runtime.op import Splits

# A user's function may go by the number of the head or of the sequence, which a rank would count from 0.
_IGNORE_THE_HEAD = None, soft_cap, same_document
_IGNORE_THE_SEQUENCE = None, soft_cap


def _of_attention(q: Any, k: Any, v: Any, attn_mask: Any, extras: tuple[Any, ...], settings: Any, **_: Any) -> Splits:
    given, how = named(q, k, v, attn_mask, extras), Settings(*settings)
    refuse_dropout(given["seed"])
    is_packed, functions = given["query_offsets"] is not None, {how.score_function, how.mask_function}
    if q.itemsize == 1 or not q.ndim == k.ndim == v.ndim == (3 if is_packed else 4):
        return

    def along(axis: int, **of_extras: int | None) -> dict[str, Any]:
        of_extras |= {name: unless_broadcast(given.get(name), axis - 1) for name in LISTS}  # which have five axes
        return cut_along(axis, attn_mask=attn_mask) | {"extras": tuple(of_extras.get(name) for name in list(given)[4:])}

    if functions.issubset(_IGNORE_THE_HEAD) and q.shape[1] > 1:
        heads = cut_along(1 - q.ndim, q=q, k=k, v=v) | along(-3, sinks=unless_broadcast(given.get("sinks"), -1))
        yield heads, (1, 2)  # the statistics have one more axis in front
    if functions.issubset(_IGNORE_THE_SEQUENCE) and not is_packed and q.shape[0] > 1:
        yield cut_along(-4, q=q, k=k, v=v) | along(-4, key_lengths=0), (0, 1)


def _of_block_mask(given: tuple[Any, ...], function: Any) -> Splits:
    """It reads only the shapes of q, k and v, and these splits spare gathering them."""
    q, k, v, mask, *inputs = given
    if q.ndim == k.ndim == v.ndim == 4:
        for axis, indifferent in ((-3, _IGNORE_THE_HEAD), (-4, _IGNORE_THE_SEQUENCE)):
            if function in indifferent and q.shape[axis] > 1 and unless_broadcast(mask, axis) is None:
                axes = [unless_broadcast(each, axis) for each in (q, k, v)]
                yield {"given": (*axes, None, *[None] * len(inputs))}, None


def _of_recurrence(q: Any, offsets: Any = None, **others: Any) -> Splits:
    names = "v", "q", "k", *{"log_decay", "beta", "initial_state"}.intersection(others)
    for axis in (1, 0) if offsets is None else (1,):
        yield dict.fromkeys(names, axis), (axis, axis)


attention_forward.register_splits(_of_attention)
_lists.register_splits(_of_block_mask)
gated_delta_rule_forward.register_splits(_of_recurrence)
linear_attention_forward.register_splits(_of_recurrence)
