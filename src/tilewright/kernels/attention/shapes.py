"""Between the caller's tensors, of any rank, and the four axes that attention's kernels take."""

from dataclasses import replace
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.errors import UnsupportedError
from tilewright.kernels.attention.backward_plans import Wanted, plan_backward
from tilewright.kernels.attention.block_lists import Blocks
from tilewright.kernels.attention.calls import MOST_TOKENS, Attention
from tilewright.kernels.attention.checks import (
    LISTS,
    SCALES,
    Settings,
    Sizes,
    block_growth,
    checked_sizes,
    result_type,
    score_inputs_of,
)
from tilewright.kernels.attention.forward_plans import plan_forward
from tilewright.kernels.attention.fp8 import Scales
from tilewright.kernels.attention.scores import Rules
from tilewright.kernels.attention.varlen import Batch
from tilewright.kernels.common.dropout import dropout_rule
from tilewright.kernels.common.repack import repack
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import as_float, surely
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec
from tilewright.symbols import calculated


def forward_specs(given: dict[str, Any], sizes: Sizes, settings: Settings, keeps_statistics: bool) -> list[TensorSpec]:
    """The output; and if they are kept, three statistics for each of its rows, of which the log-sum-exp is first."""
    out = _like(given["q"], sizes.shape("q", given["v"].shape[-1]))._replace(dtype=result_type(given["q"], settings))
    statistics = TensorSpec((3, *out.shape[:-1]), dtypes.float32, (0, 2, 1) if sizes.is_packed else None)
    return [out, statistics] if keeps_statistics else [out]


def backward_specs(
    given: dict[str, Any], sizes: Sizes, settings: Settings, others: tuple[str, ...]
) -> list[TensorSpec]:
    """The gradients of q, k, v and the `others`, still with those broadcast axes that the kernels do not sum over."""
    if settings.deterministic and (learnt := [name for name in others if name.startswith("score_inputs")]):
        raise UnsupportedError(
            f"The gradient of `{learnt[0]}` is summed in no fixed order, so it cannot be deterministic."
        )
    return [_like(given[name], sizes.shape(name, given[name].shape[-1])) for name in "qkv"] + [
        _mask_gradient(given, sizes, settings)
        if name == "attn_mask"
        else TensorSpec(given[name].shape, given[name].dtype)
        for name in others
    ]


def _mask_gradient(given: dict[str, Any], sizes: Sizes, settings: Settings) -> TensorSpec:
    mask, whole = given["attn_mask"], sizes.scores
    shape = own = (1,) * (len(whole) - len(mask.shape)) + mask.shape
    if settings.deterministic:
        shape = whole  # the kernel's sums are atomic, and so in no fixed order
    elif any(size != 1 for size in own[:-3]):
        shape = (*sizes.batch, *own[-3:])
    return TensorSpec(shape, mask.dtype if shape == own else dtypes.float32)


def _like(tensor: View, shape: tuple[int, ...]) -> TensorSpec:
    """With its axes in the same order in memory, as long as the batch axes can then be walked as one."""
    axes = enumerate(zip(tensor.shape, tensor.strides, strict=True), len(shape) - len(tensor.shape))
    strides = {axis: abs(stride) for axis, (size, stride) in axes if not surely(size == 1)}
    movable = [axis for axis, stride in strides.items() if not surely(stride == 0)]
    outer_first = sorted(movable, key=lambda axis: sum(_is_within(strides[axis], strides[other]) for other in movable))
    moved = dict(zip(movable, outer_first, strict=True))
    order = tuple(moved.get(axis, axis) for axis in range(len(shape)))
    scatters_batch = len(shape) > 4 and order[:-3] != tuple(range(len(shape) - 3))
    return TensorSpec(shape, tensor.dtype, None if scatters_batch else order)


def _is_within(stride: int, other: int) -> bool:
    """A stride that has a size which depends on data as its factor is the longer one."""
    return surely(stride < other) or (not surely(stride >= other) and surely(other % stride == 0))


def four_axes(plan: Plan, tensor: View, sizes: Sizes) -> View:
    """`[batch, heads, tokens, size]`. Batch axes that no one stride walks are copied, which a result never needs."""
    joined = tensor.permuted(1, 0, 2) if sizes.is_packed else tensor
    while len(joined.shape) < 4:
        joined = views.with_axis(joined, 0)
    if 0 in joined.shape:
        return replace(joined, shape=(prod(joined.shape[:-3]), *joined.shape[-3:]), strides=joined.strides[-4:])
    while len(joined.shape) > 4 and views.can_merge(joined, 0):
        joined = views.merged(joined, 0)
    if len(joined.shape) == 4:
        return joined
    distinct = views.without_repeats(joined, (-3, -2, -1))
    copy = plan.scratch(distinct.shape, distinct.dtype)
    plan.launch(repack, distinct, copy)
    return four_axes(plan, copy.broadcast_to(joined.shape), sizes)


def statistics_last(plan: Plan, statistics: View, sizes: Sizes) -> View:
    return views.element_by_element(four_axes(plan, statistics.permuted(*range(1, len(statistics.shape)), 0), sizes))


def checked_call(plan: Plan, given: dict[str, Any], settings: Settings, sizes: Sizes) -> Attention:
    q, k, v = (
        four_axes(plan, given[name].broadcast_to(sizes.shape(name, given[name].shape[-1])), sizes) for name in "qkv"
    )
    mask = given["attn_mask"] and four_axes(plan, given["attn_mask"].broadcast_to(sizes.scores), sizes)
    left, right = (
        None if side is None else calculated(int, min(side, MOST_TOKENS)) for side in settings.window or (None, None)
    )
    sinks, (by_queries, by_keys) = given.get("sinks"), (_blocks(given.get(name), q) for name in LISTS)
    rules = (
        q.shape[3] ** -0.5 if settings.scale is None else as_float("scale", settings.scale),
        left,
        0 if settings.is_causal else right,
        settings.align == "bottom_right",
        mask,
        given["seed"] and dropout_rule(given["seed"], as_float("dropout_p", settings.dropout_p)),
        tuple(score_inputs_of(given).values()),
        by_queries,
        sinks
        and views.element_by_element(views.with_axis(views.with_axis(sinks, 1), 2).broadcast_to((*q.shape[:3], 1))),
    )
    batch = Batch(given["query_offsets"], given["key_offsets"], given["key_lengths"])
    call = Attention(q, k, v, batch, Rules._make(rules), settings.score_function, bool(settings.deterministic))
    if q.dtype in dtypes.FP8:
        pairs = zip(SCALES, (q, k, v), strict=True)
        call = replace(
            call, scales=Scales._make(_scale(given.get(name), (call.sequences, x.shape[1])) for name, x in pairs)
        )
    return replace(call, mask_function=settings.mask_function, blocks_by_keys=by_keys)


def _blocks(lists: View | None, q: View) -> Blocks | None:
    if not lists:
        return None
    return Blocks._make(
        (views.element_by_element(lists.broadcast_to((*q.shape[:2], *lists.shape[2:]))), block_growth(q.shape[2]))
    )


def _scale(given: Any, shape: tuple[int, int]) -> Any:
    return (
        given.broadcast_to(shape) if isinstance(given, View) else 1.0 if given is None else as_float("A scale", given)
    )


def plan_attention(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], keeps_statistics: bool) -> None:
    settings = Settings(*constants)
    sizes = checked_sizes(given, settings)
    out, *kept = (plan.result(*spec) for spec in forward_specs(given, sizes, settings, keeps_statistics))
    statistics = statistics_last(plan, kept[0], sizes) if kept else None
    plan_forward(plan, checked_call(plan, given, settings, sizes), four_axes(plan, out, sizes), statistics)


def plan_attention_gradients(
    plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], others: tuple[str, ...]
) -> None:
    settings = Settings(*constants)
    sizes = checked_sizes(given, settings)
    specs = backward_specs(given, sizes, settings, others)
    results = {name: plan.result(*spec) for name, spec in zip((*"qkv", *others), specs, strict=True)}
    of_heads = [four_axes(plan, results[name], sizes) if name in results else None for name in (*"qkv", "attn_mask")]
    wanted = Wanted._make((*of_heads, results.get("sinks"), tuple(map(results.get, score_inputs_of(given)))))
    out, d_out = (four_axes(plan, given[name], sizes) for name in ("out", "d_out"))
    statistics, d_statistics = (
        given[name] and statistics_last(plan, given[name], sizes) for name in ("statistics", "d_statistics")
    )
    call = checked_call(plan, given, settings, sizes)
    plan_backward(plan, call, out, statistics, d_out, d_statistics, wanted)
