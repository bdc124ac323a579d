"""`attention`, and the two operators behind it."""

import sys
from collections.abc import Sequence
from typing import Any

from tilewright.errors import InvalidTypeError, UnsupportedError
from tilewright.kernels.attention import block_masks
from tilewright.kernels.attention.block_lists import MaskFunction
from tilewright.kernels.attention.block_masks import BlockMask
from tilewright.kernels.attention.checks import LISTS, REALS, SCALES, Settings, checked_sizes
from tilewright.kernels.attention.flops import backward_flops, forward_flops
from tilewright.kernels.attention.scores import ScoreFunction
from tilewright.kernels.attention.shapes import (
    backward_specs,
    forward_specs,
    plan_attention,
    plan_attention_gradients,
)
from tilewright.kernels.common.dropout import new_seed
from tilewright.kernels.gemm.gradients import summed_to
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import differ, no_second_derivative, refuse_gradients, without_data
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import fakes
from tilewright.runtime.planning.user_functions import numbered

Extras = tuple[Any, ...]  # key lengths, both offsets and the seed; then, if any is given, _RARE and the score inputs
NO_EXTRAS = (None,) * 4
_RARE = ("sinks", *LISTS, *SCALES)


def attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: tuple[int | None, int | None] | None = None,
    key_lengths: Any = None,
    query_offsets: Any = None,
    key_offsets: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    score_function: ScoreFunction | None = None,
    score_inputs: Sequence[Any] = (),
    mask_function: MaskFunction | None = None,
    block_mask: BlockMask | None = None,
    sinks: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out_dtype: object = None,
) -> Any:
    """torch's `scaled_dot_product_attention`, on `[..., heads, length, size]`.

    `align="bottom_right"` gives the last query the last key's position, for `is_causal` and `window`. A query at
    position p sees the keys from `p - window[0]` to `p + window[1]`. `key_lengths` says how much of each sequence's
    cache is filled. With `query_offsets` and `key_offsets`, sequences lie end to end in `[tokens, heads, size]`.
    `return_lse` also gives each row's log-sum-exp. `deterministic` makes gradients repeat bit for bit.
    `score_function(scores, batch, head, query_index, key_index, *score_inputs)` changes the scaled scores.
    `mask_function(batch, head, query_index, key_index, *score_inputs)` is true where a key is seen. A `block_mask`
    spares the call from classifying its mask. `sinks` has one more score for each head's rows, with no value.
    e4m3 operands are multiplied by their scales, and give `out_dtype`, by default bfloat16; they have no gradient.
    """
    torch, keeps_statistics = sys.modules.get("torch"), return_lse is not False
    seed = new_seed(q) if isinstance(dropout_p, REALS) and dropout_p > 0 else None
    # Plain tuples, since a call with a named one takes the slow way through `op`.
    extras: Extras = key_lengths, query_offsets, key_offsets, seed
    learnt: tuple[Any, ...] = q, k, v
    if not (
        attn_mask is sinks is q_scale is k_scale is v_scale is mask_function is None
        and block_mask is None
        and type(score_inputs) is tuple
        and not score_inputs
    ):
        numbered("score_inputs", score_inputs)
        if block_mask is None and query_offsets is None and (attn_mask is not None or mask_function is not None):
            block_mask = block_masks.classified(
                q, k, v, attn_mask, mask_function, () if mask_function is None else score_inputs
            )
        elif block_mask is not None and not isinstance(block_mask, BlockMask):
            raise InvalidTypeError(f"block_mask is what ops.block_mask gives, not {type(block_mask).__name__}.")
        extras += sinks, *(block_mask or (None, None)), q_scale, k_scale, v_scale, *score_inputs
        learnt += attn_mask, sinks, q_scale, k_scale, v_scale, *score_inputs
    if torch is not None:
        if deterministic is False:
            deterministic = torch.are_deterministic_algorithms_enabled()
        if torch.is_grad_enabled():
            for tensor in learnt:
                if getattr(tensor, "requires_grad", False):
                    keeps_statistics = True
                    if getattr(q, "itemsize", 0) == 1:
                        refuse_gradients("attention in fp8", named(q, k, v, attn_mask, extras))
                    break
    if window is not None and isinstance(window, list):
        window = tuple(window)
    settings = (
        dropout_p, is_causal, scale, enable_gqa, align, window, return_lse, deterministic,
        score_function, mask_function, out_dtype,
    )  # fmt: skip
    results = attention_forward(q, k, v, attn_mask, extras, settings, keeps_statistics)
    return (results[0], results[1][0]) if return_lse else results[0]


def named(q: Any, k: Any, v: Any, attn_mask: Any = None, extras: Extras = NO_EXTRAS) -> dict[str, Any]:
    """As the planners take them."""
    given = {
        "q": q, "k": k, "v": v, "attn_mask": attn_mask,
        "key_lengths": extras[0], "query_offsets": extras[1], "key_offsets": extras[2], "seed": extras[3],
    }  # fmt: skip
    return (
        given
        if len(extras) == 4
        else given | dict(zip(_RARE, extras[4:], strict=False)) | numbered("score_inputs", extras[4 + len(_RARE) :])
    )


def _fake_forward(q: Any, k: Any, v: Any, attn_mask: Any, extras: Extras, settings: Any, keeps_statistics: bool) -> Any:
    given = without_data(named(q, k, v, attn_mask, extras))
    sizes = checked_sizes(given, settings := Settings(*settings))
    return fakes(q, forward_specs(given, sizes, settings, keeps_statistics))


def _fake_backward(inputs: tuple[Any, ...], settings: Any, others: tuple[str, ...], **_: Any) -> Any:
    given, settings = without_data(named(*inputs)), Settings(*settings)
    sizes = checked_sizes(given, settings)
    return fakes(inputs[0], backward_specs(given, sizes, settings, others))


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    inputs, settings, results = (saved.q, saved.k, saved.v, saved.attn_mask, saved.extras), saved.settings, saved.result
    if len(results) == 1:
        raise UnsupportedError("This attention was traced with nothing requiring a gradient, so it kept no statistics.")
    (out, statistics), (d_out, d_statistics) = results, gradient
    d_out = out.new_zeros(()).expand(out.shape) if d_out is None else d_out
    is_wanted = named(wanted.q, wanted.k, wanted.v, wanted.attn_mask, wanted.extras)
    others = tuple(name for name, each in list(is_wanted.items())[3:] if each)
    found = attention_backward(inputs, out, statistics, d_out, d_statistics, settings, others)
    given = named(*inputs)
    by_name = {
        name: summed_to(given[name], whole) if differ(whole.shape, given[name].shape) else whole
        for name, whole in zip((*"qkv", *others), found, strict=True)
        if is_wanted[name]
    }
    return {"extras": [by_name.pop(name, None) for name in list(given)[4:]]} | by_name


@op(
    backward=_gradients,
    save="all",
    autocast=dict.fromkeys("qkv", "low"),
    fake=_fake_forward,
    flops=lambda result, q, k, extras, **_: forward_flops(q, k, result[0], *extras[1:3]),
    name="attention",
)
def attention_forward(
    q: Any, k: Any, v: Any, attn_mask: Any, extras: Extras, settings: tuple[Any, ...], keeps_statistics: bool
) -> tuple[Any, ...]:
    given = named(q, k, v, attn_mask, extras)
    return tuple(run_planned("attention", plan_attention, given, settings, keeps_statistics))


@op(
    backward=no_second_derivative("attention"),
    save=lambda result, **_: None,
    fake=_fake_backward,
    flops=lambda result, inputs, out, **_: backward_flops(inputs[0], inputs[1], out, *inputs[4][1:3]),
)
def attention_backward(
    inputs: tuple[Any, ...],
    out: Any,
    statistics: Any,
    d_out: Any,
    d_statistics: Any,
    settings: tuple[Any, ...],
    others: tuple[str, ...],
) -> tuple[Any, ...]:
    given = named(*inputs) | {"out": out, "statistics": statistics, "d_out": d_out, "d_statistics": d_statistics}
    return tuple(run_planned("attention", plan_attention_gradients, given, settings, others))
