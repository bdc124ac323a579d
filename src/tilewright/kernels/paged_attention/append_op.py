"""`append_paged_kv`."""

from typing import Any

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.attention.checks import REALS
from tilewright.kernels.paged_attention.append_kernel import Move, append_tokens
from tilewright.kernels.paged_attention.checks import check_cache, check_tokens
from tilewright.kernels.paged_attention.plans import requests_of, scales_of
from tilewright.kernels.rows.rotary_kernels import Parts
from tilewright.kernels.rows.rotary_op import parts_of
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_choice,
    check_tensors,
    differ,
    listed,
    surely,
    without_data,
)
from tilewright.runtime.planning.outputs import apart_from, check_output, may_overlap
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned


def _fake(interleaved: Any, **given: Any) -> Any:
    _check(without_data(given), interleaved)
    return None if given["q"] is None else given["q"].new_empty(given["q"].shape)


@op(mutates=("k_cache", "v_cache"), fake=_fake)
def append_paged_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    key_lengths: Any,
    *,
    query_offsets: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cos: Any = None,
    sin: Any = None,
    interleaved: bool = False,
    q: Any = None,
) -> Any:
    """Writes `k` and `v`, `[tokens, key_heads, size]`, to the last slots of their sequences, divided by the scales.

    The other arguments are those of the `paged_attention` that follows, so `key_lengths` counts the new tokens.
    With `cos` and `sin`, `[positions, r/2]`, keys are first turned as by `rotary`. So is `q`, which is returned.
    """
    given = {"k": k, "v": v, "q": q, "cos": cos, "sin": sin}
    given = apart_from(v_cache, "v_cache", apart_from(k_cache, "k_cache", given)) | {
        "k_cache": k_cache, "v_cache": v_cache, "block_table": block_table, "key_lengths": key_lengths,
        "query_offsets": query_offsets, "k_scale": k_scale, "v_scale": v_scale,
    }  # fmt: skip
    results = run_planned(
        "append_paged_kv", plan_append, given, interleaved, may_overlap(k_cache=k_cache, v_cache=v_cache)
    )
    return results[0] if results else None


def _check(given: dict[str, Any], interleaved: Any) -> None:
    k, v, q, cos, sin = (given[name] for name in ("k", "v", "q", "cos", "sin"))
    for name in "kv" if q is None else "kvq":
        check_tokens(name, given[name])
        if given[name].dtype is not k.dtype:
            raise InvalidTypeError(f"`k` is {k.dtype}, and `{name}` {given[name].dtype}.")
    check_cache(given, "k")
    for name in "kv":
        cache = given[f"{name}_cache"]
        check_output(f"{name}_cache", cache, cache.shape)
        if differ(given[name].shape, (k.shape[0], *cache.shape[2:])):
            raise InvalidValueError(f"`k` has shape {k.shape} and `v` {v.shape}, and `{name}_cache` {cache.shape}.")
        if isinstance(scale := given[f"{name}_scale"], REALS) and scale == 0:
            raise InvalidValueError(f"`{name}` is divided by `{name}_scale`, which is 0.")
    check_choice("interleaved", interleaved, (False, True))
    if cos is None and sin is None:
        if q is not None or interleaved:
            raise InvalidValueError("`q` and interleaved are for the rotary embedding, which needs `cos` and `sin`.")
        return
    check_tensors(cos=cos, sin=sin)
    if cos.dtype not in NARROW_RESULTS or sin.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"`cos` and `sin` are {listed(NARROW_RESULTS)}, not {cos.dtype} and {sin.dtype}.")
    if len(cos.shape) != 2 or differ(cos.shape, sin.shape) or not 0 < 2 * cos.shape[1] <= k.shape[2]:
        raise InvalidValueError(
            f"`cos` and `sin` are [positions, r/2], with r from 2 to {k.shape[2]}, not {cos.shape} and {sin.shape}."
        )
    if q is not None and (surely(q.shape[0] != k.shape[0]) or surely(q.shape[2] != k.shape[2])):
        raise InvalidValueError(f"`q` has the tokens and the head size of `k`, {k.shape}, not shape {q.shape}.")


def plan_append(plan: Plan, given: dict[str, Any], interleaved: bool, overlap: bool) -> None:
    _check(given, interleaved)
    k, q, cos, cache = (given[name] for name in ("k", "q", "cos", "k_cache"))
    if overlap:
        raise InvalidValueError(
            "`k_cache` and `v_cache` overlap, so both would be written to the same place.",
            "For MLA, the rotary part is `k`, with cache[..., 512:], and the latent part `v`, with cache[..., :512].",
        )
    turned_q = q and plan.result(q.shape, q.dtype)
    if k.shape[0] == 0:
        return

    def move(source: View, destination: View, turns: bool) -> Any:
        sides = (parts_of(x, cos.shape[1], interleaved) if turns else (None, None, x) for x in (source, destination))
        return Move._make(map(Parts._make, sides))

    moves = move(k, cache, bool(cos)), move(given["v"], given["v_cache"], False), q and move(q, turned_q, True)
    tables, requests = (cos, given["sin"]) if cos else (), requests_of(plan, given, k.shape[0])
    plan.launch(append_tokens, *moves, tables, requests, scales_of(given), *cache.shape[:2])
