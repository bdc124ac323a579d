"""`attention`, and the two operators behind it."""

import sys
from collections.abc import Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.kernels.attention.checks import REALS, Settings, checked_sizes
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
from tilewright.runtime.planning.plans import run_planned
from tilewright.runtime.planning.specs import fakes
from tilewright.runtime.planning.user_functions import numbered

Extras = tuple[Any, ...]  # the tensors that have no gradient: key lengths, both offsets, seed, then score inputs
NO_EXTRAS = (None,) * 4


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
) -> Any:
    """torch's `scaled_dot_product_attention`, on float16 or bfloat16 `[..., heads, length, size]`.

    `align="bottom_right"` gives the last query the last key's position, for `is_causal` and `window`. A query at
    position p sees the keys from `p - window[0]` to `p + window[1]`. `key_lengths` says how much of each sequence's
    cache is filled. With `query_offsets` and `key_offsets`, sequences lie end to end in `[tokens, heads, size]`.
    `return_lse` also gives each row's log-sum-exp. `deterministic` makes gradients repeat bit for bit.
    `score_function(scores, batch, head, query_index, key_index, *score_inputs)` changes the scaled scores.
    """
    inputs = numbered("score_inputs", score_inputs) if type(score_inputs) is not tuple or score_inputs else None
    torch, keeps_statistics = sys.modules.get("torch"), return_lse is not False
    if torch is not None:
        if deterministic is False:
            deterministic = torch.are_deterministic_algorithms_enabled()
        if torch.is_grad_enabled():
            for tensor in (q, k, v, attn_mask):
                if tensor is not None and getattr(tensor, "requires_grad", False):
                    keeps_statistics = True
                    break
            if inputs:
                refuse_gradients("a score function's input", inputs)
    seed = new_seed(q) if isinstance(dropout_p, REALS) and dropout_p > 0 else None
    if window is not None and isinstance(window, list):
        window = tuple(window)
    # Plain tuples, since a call with a named one takes the slow way through `op`.
    extras: Extras = key_lengths, query_offsets, key_offsets, seed
    if inputs:
        extras += tuple(score_inputs)
    settings = dropout_p, is_causal, scale, enable_gqa, align, window, return_lse, deterministic, score_function
    results = attention_forward(q, k, v, attn_mask, extras, settings, keeps_statistics)
    return (results[0], results[1][0]) if return_lse else results[0]


def named(q: Any, k: Any, v: Any, attn_mask: Any = None, extras: Extras = NO_EXTRAS) -> dict[str, Any]:
    """As the planners take them."""
    given = {
        "q": q, "k": k, "v": v, "attn_mask": attn_mask,
        "key_lengths": extras[0], "query_offsets": extras[1], "key_offsets": extras[2], "seed": extras[3],
    }  # fmt: skip
    return given | numbered("score_inputs", extras[4:]) if len(extras) > 4 else given


def _fake_forward(q: Any, k: Any, v: Any, attn_mask: Any, extras: Extras, settings: Any, keeps_statistics: bool) -> Any:
    given = without_data(named(q, k, v, attn_mask, extras))
    sizes = checked_sizes(given, Settings(*settings))
    return fakes(q, forward_specs(given, sizes, keeps_statistics))


def _fake_backward(inputs: tuple[Any, ...], settings: Any, with_mask: bool, **_: Any) -> Any:
    given, settings = without_data(named(*inputs)), Settings(*settings)
    sizes = checked_sizes(given, settings)
    return fakes(inputs[0], backward_specs(given, sizes, settings, with_mask))


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    inputs, settings, results = (saved.q, saved.k, saved.v, saved.attn_mask, saved.extras), saved.settings, saved.result
    if len(results) == 1:
        raise UnsupportedError("This attention was traced with nothing requiring a gradient, so it kept no statistics.")
    (out, statistics), (d_out, d_statistics) = results, gradient
    d_out = out.new_zeros(()).expand(out.shape) if d_out is None else d_out
    found = attention_backward(inputs, out, statistics, d_out, d_statistics, settings, wanted.attn_mask)
    return {
        name: summed_to(like, whole) if differ(whole.shape, like.shape) else whole
        for name, like, whole in zip(("q", "k", "v", "attn_mask"), inputs, found, strict=False)
        if getattr(wanted, name)
    }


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
    with_mask: bool,
) -> tuple[Any, ...]:
    given = named(*inputs) | {"out": out, "statistics": statistics, "d_out": d_out, "d_statistics": d_statistics}
    return tuple(run_planned("attention", plan_attention_gradients, given, settings, with_mask))
