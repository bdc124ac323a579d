"""Attention over sequences whose tokens are shared out among the ranks."""

import sys
from types import SimpleNamespace
from typing import Any

from tilewright import ops
from tilewright.distributed import fallback
from tilewright.distributed.collectives import GATHER_ROWS, SCATTER_ROWS, exchange
from tilewright.distributed.lookup import group_for, name_of, size_of
from tilewright.distributed.ring_plans import Ring, plan_ring, plan_ring_gradients
from tilewright.errors import InvalidValueError
from tilewright.kernels.attention.flops import backward_flops, forward_flops
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import no_second_derivative, without_data
from tilewright.runtime.planning.specs import fakes


def ulysses_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: tuple[int | None, int | None] | None = None,
    deterministic: bool = False,
    group: Any = None,
) -> Any:
    """`ops.attention` for this rank's run of tokens, `[batch, heads, tokens, size]`, over the whole sequences.

    The ranks trade tokens for heads and back, so their number must divide the heads of `q`, `k` and `v`.
    """
    _check_heads(q, k, v, enable_gqa)
    window = tuple(window) if isinstance(window, list) else window
    settings = ("is_causal", is_causal), ("scale", scale), ("window", window)
    ranks, by_heads = name_of(group), ("all_to_all", 1, 2, None, settings)
    q, k, v = exchange(q, by_heads, ranks), exchange(k, by_heads, ranks), exchange(v, by_heads, ranks)
    out = ops.attention(
        q, k, v, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, window=window, deterministic=deterministic
    )
    return exchange(out, ("all_to_all", 2, 1, None), ranks)


def _check_heads(q: Any, k: Any, v: Any, enable_gqa: bool) -> None:
    """Before the trade: a rank that is left with one head would broadcast it."""
    for name, each in (("q", q), ("k", k), ("v", v)):
        if not hasattr(each, "ndim"):
            raise arrays.no_array(name, each)
        if each.ndim != 4:
            raise InvalidValueError(f"`{name}` is [batch, heads, tokens, size], not {tuple(each.shape)}.")
    heads, key_heads = q.shape[1], k.shape[1]
    is_grouped = (enable_gqa or key_heads == 1) and key_heads > 0 and heads % key_heads == 0
    if v.shape[1] != key_heads or not (heads == key_heads or is_grouped):
        raise InvalidValueError(
            f"`q`, `k` and `v` have {heads}, {key_heads} and {v.shape[1]} heads.",
            "`k` and `v` have as many as `q`, or with enable_gqa=True one number that divides those.",
        )


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    striped: bool = False,
    deterministic: bool = False,
    group: Any = None,
) -> Any:
    """`ops.attention` for this rank's tokens, `[batch, heads, tokens, size]`, with keys and values passed round.

    A rank has a run of tokens; or if `striped`, token `i` is on rank `i % ranks`, which evens out causal work.
    """
    if deterministic is False and (torch := sys.modules.get("torch")):
        deterministic = torch.are_deterministic_algorithms_enabled()
    return ring_forward(q, k, v, (is_causal, scale, enable_gqa, striped, deterministic), name_of(group))[0]


def _fake_forward(q: Any, k: Any, v: Any, settings: tuple[Any, ...], group: str | None) -> Any:
    return fakes(q, Ring(without_data({"q": q, "k": k, "v": v}), *settings).forward_specs())


def _fake_backward(q: Any, k: Any, v: Any, settings: tuple[Any, ...], **_: Any) -> Any:
    return fakes(q, Ring(without_data({"q": q, "k": k, "v": v}), *settings).backward_specs())


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, Any]) -> dict[str, Any]:
    (q, k, v), (out, statistics) = saved.inputs, saved.results
    found = ring_backward(q, k, v, out, statistics, gradient[0], saved.settings, saved.group)
    return dict(zip("qkv", found, strict=True))


def _saved(result: Any, q: Any, k: Any, v: Any, settings: Any, group: str | None) -> Any:
    return SimpleNamespace(inputs=(q, k, v), results=result, settings=settings, group=group)


def _gathered(ranks: Any, given: dict[str, Any], settings: tuple[Any, ...], group: str | None) -> dict[str, Any]:
    """Where the ranks cannot pass keys and values on, each first gets all of them."""
    if not ranks.why_no_peers:
        return given | {"all_k": None, "all_v": None}
    fallback.agree(ranks, given["q"], Ring(without_data(given), *settings).described())
    return given | {f"all_{name}": exchange(given[name][None], GATHER_ROWS, group) for name in "kv"}


def _flops(result: Any, q: Any, k: Any, group: str | None, **_: Any) -> Any:
    """Those of this rank's queries."""
    return size_of(group) * forward_flops(q, k, result[0])


def _backward_flops(result: Any, q: Any, k: Any, out: Any, group: str | None, **_: Any) -> Any:
    return size_of(group) * backward_flops(q, k, out)


@op(
    backward=_gradients,
    save=_saved,
    autocast=dict.fromkeys("qkv", "low"),
    fake=_fake_forward,
    flops=_flops,
    name="ring_attention",
)
def ring_forward(q: Any, k: Any, v: Any, settings: tuple[Any, ...], group: str | None) -> tuple[Any, ...]:
    ranks = group_for(group, q)
    given = _gathered(ranks, {"q": q, "k": k, "v": v}, settings, group)
    return tuple(ranks.run("ring_attention", plan_ring, given, settings))


@op(
    backward=no_second_derivative("ring_attention"),
    save=lambda result, **_: None,
    fake=_fake_backward,
    flops=_backward_flops,
    name="ring_attention_backward",
)
def ring_backward(
    q: Any, k: Any, v: Any, out: Any, statistics: Any, d_out: Any, settings: tuple[Any, ...], group: str | None
) -> tuple[Any, ...]:
    ranks = group_for(group, q)
    given = _gathered(ranks, {"q": q, "k": k, "v": v, "d_out": d_out}, settings, group)
    d_q, *others = ranks.run(
        "ring_attention", plan_ring_gradients, given | {"out": out, "statistics": statistics}, settings
    )
    if ranks.why_no_peers:
        others = [exchange(each, SCATTER_ROWS, group)[0].detach() for each in others]
    return d_q, *others
