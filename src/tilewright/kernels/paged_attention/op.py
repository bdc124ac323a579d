"""`paged_attention`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.errors import InvalidValueError
from tilewright.kernels.attention.calls import MOST_TOKENS
from tilewright.kernels.attention.checks import check_scale, check_sinks, check_window
from tilewright.kernels.attention.score_functions import soft_cap, unchanged
from tilewright.kernels.attention.scores import LEAST_PLAIN_SCALE, Rules
from tilewright.kernels.paged_attention.checks import check_cache, check_tokens
from tilewright.kernels.paged_attention.configs import LARGEST_KEY, LARGEST_VALUE
from tilewright.kernels.paged_attention.plans import Paged, plan_paged, requests_of, scales_of
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import as_float, check_choice, check_tensors, surely, without_data
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes
from tilewright.symbols import calculated

_LEAST_CAP, _LARGEST_CAP = 1e-30, 1e30  # so that it and its reciprocal are ordinary float32s


class Settings(NamedTuple):
    scale: Any = None
    window: Any = None
    softcap: Any = None
    return_lse: Any = False
    batch_invariant: Any = False


def _fake(**given: Any) -> Any:
    settings = Settings(*(given.pop(name) for name in Settings._fields))
    results = fakes(given["q"], _checked_results(without_data(given), settings))
    return results if settings.return_lse else results[0]


def _most_flops(result: Any, q: Any, k_cache: Any, v_cache: Any, block_table: Any, **_: Any) -> Any:
    """As for `attention` with `key_lengths`: every slot that the table has room for."""
    return 2 * q.shape[0] * q.shape[1] * block_table.shape[1] * k_cache.shape[1] * (q.shape[2] + v_cache.shape[3])


@op(autocast={"q": "low"}, fake=_fake, flops=_most_flops)
def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    key_lengths: Any,
    *,
    query_offsets: Any = None,
    scale: float | None = None,
    window: int | Sequence[int | None] | None = None,
    sinks: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    softcap: float | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Causal attention of `q`, `[tokens, heads, size]`, over caches of `[pages, page_size, key_heads, size]`.

    Sequence `s` has `key_lengths[s]` keys, in the pages `block_table[s]`. Its queries are its last tokens: one, or
    those from `query_offsets[s]` to `query_offsets[s + 1]`. Each sees its own key and the `window` before it.
    The caches are multiplied by their scales. `softcap` makes each score `softcap * tanh(score / softcap)`.
    With `batch_invariant`, a token's bits depend only on its own query, keys and values, if all are finite.
    For MLA, `v_cache` is `k_cache[..., :512]`, and is read once. It has no gradient.
    """
    given = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": block_table, "key_lengths": key_lengths,
        "query_offsets": query_offsets, "sinks": sinks, "k_scale": k_scale, "v_scale": v_scale,
    }  # fmt: skip
    settings = scale, tuple(window) if isinstance(window, list) else window, softcap, return_lse, batch_invariant
    results = run_planned("paged_attention", plan_paged_attention, given, settings, _start_together(k_cache, v_cache))
    return tuple(results) if return_lse else results[0]


def _start_together(k: Any, v: Any) -> bool:
    """Of the caller's own caches: a planner does not see addresses."""
    if arrays.is_torch(k) and arrays.is_torch(v):
        return arrays.address_of(k) == arrays.address_of(v)
    are_arrays = all(isinstance(x, np.ndarray) or arrays.is_foreign(x) for x in (k, v))
    return are_arrays and arrays.describe(k, "k_cache").tensor.address == arrays.describe(v, "v_cache").tensor.address


def _window(settings: Settings) -> Any:
    window = settings.window
    return tuple(window) if isinstance(window, tuple | list) else (window, None)


def _checked_results(given: dict[str, Any], settings: Settings) -> list[TensorSpec]:
    check_tokens("q", given["q"])
    check_cache(given, "q")
    (tokens, heads, depth), (_, _, key_heads, width) = given["q"].shape, given["v_cache"].shape
    if surely(heads % key_heads != 0):
        raise InvalidValueError(
            f"The {key_heads} key heads of `k_cache`, {given['k_cache'].shape}, must divide the {heads} heads of `q`.",
            "For a cache with the heads first, pass cache.transpose(1, 2).",
        )
    for name, size, largest in (("q", depth, LARGEST_KEY), ("v_cache", width, LARGEST_VALUE)):
        if not 1 <= size <= largest:
            raise InvalidValueError(f"The head size of `{name}` is {size}, not 1 to {largest}.")
    if given["sinks"] is not None:
        check_tensors(sinks=given["sinks"])
        check_sinks(given["sinks"], heads)
    check_scale(settings.scale)
    check_window(_window(settings))
    if settings.softcap is not None and not _LEAST_CAP <= as_float("softcap", settings.softcap) <= _LARGEST_CAP:
        raise InvalidValueError(f"softcap is a positive number, or None for no cap; it is {settings.softcap}.")
    for name in ("return_lse", "batch_invariant"):
        check_choice(name, getattr(settings, name), (False, True))
    results = [TensorSpec((tokens, heads, width), given["q"].dtype), TensorSpec((tokens, heads), dtypes.float32)]
    return results[: 1 + settings.return_lse]


def plan_paged_attention(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], have_one_start: bool) -> None:
    settings = Settings(*constants)
    out, *others = (plan.result(*spec) for spec in _checked_results(given, settings))
    q, k, v, sinks, left = *(given[name] for name in ("q", "k_cache", "v_cache", "sinks")), _window(settings)[0]
    scale = calculated(pow, q.shape[2], -0.5) if settings.scale is None else as_float("scale", settings.scale)
    rules: Any = Rules(scale, None if left is None else min(calculated(int, left), MOST_TOKENS), 0, True)  # type: ignore[arg-type]
    if sinks:
        rules = rules._replace(
            sinks=views.element_by_element(views.with_axis(sinks, 1).broadcast_to((*q.shape[:2], 1)))
        )
    function: Any = None if scale >= LEAST_PLAIN_SCALE else unchanged
    if settings.softcap is not None:
        function, rules = soft_cap, rules._replace(inputs=(as_float("softcap", settings.softcap),))
    shares_values = have_one_start and v.strides == k.strides and v.shape[3] <= k.shape[3]
    requests = requests_of(plan, given, q.shape[0])
    call = Paged(q, k, v, requests, rules, scales_of(given), function, shares_values, settings.batch_invariant)
    plan_paged(plan, call, out, views.element_by_element(views.with_axis(others[0], 2)) if others else None)
