"""Between the caller's tensors, of any rank, and the four axes that attention's kernels take."""

from dataclasses import replace
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.kernels.attention.checks import Settings, Sizes, checked_sizes, score_inputs_of
from tilewright.kernels.attention.plans import MOST_TOKENS, Attention, plan_backward, plan_forward
from tilewright.kernels.attention.scores import Rules
from tilewright.kernels.attention.varlen import Batch
from tilewright.kernels.common.dropout import dropout_rule
from tilewright.kernels.common.repack import repack
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import as_float, surely
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec
from tilewright.symbols import calculated


def forward_specs(given: dict[str, Any], sizes: Sizes, keeps_statistics: bool) -> list[TensorSpec]:
    """The output; and if they are kept, three statistics for each of its rows, of which the log-sum-exp is first."""
    out = _like(given["q"], sizes.shape("q", given["v"].shape[-1]))
    statistics = TensorSpec((3, *out.shape[:-1]), dtypes.float32, (0, 2, 1) if sizes.is_packed else None)
    return [out, statistics] if keeps_statistics else [out]


def backward_specs(given: dict[str, Any], sizes: Sizes, settings: Settings, with_mask: bool) -> list[TensorSpec]:
    """The gradients, still with those broadcast axes that the kernels do not sum over."""
    specs = [_like(given[name], sizes.shape(name, given[name].shape[-1])) for name in "qkv"]
    if not with_mask:
        return specs
    mask, whole = given["attn_mask"], sizes.scores
    shape = own = (1,) * (len(whole) - len(mask.shape)) + mask.shape
    if settings.deterministic:
        shape = whole  # the kernel's sums are atomic, and so in no fixed order
    elif any(size != 1 for size in own[:-3]):
        shape = (*sizes.batch, *own[-3:])
    return [*specs, TensorSpec(shape, mask.dtype if shape == own else dtypes.float32)]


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


def _four_axes(plan: Plan, tensor: View, sizes: Sizes) -> View:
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
    return _four_axes(plan, copy.broadcast_to(joined.shape), sizes)


def statistics_last(plan: Plan, statistics: View, sizes: Sizes) -> View:
    return views.element_by_element(_four_axes(plan, statistics.permuted(*range(1, len(statistics.shape)), 0), sizes))


def checked_call(plan: Plan, given: dict[str, Any], settings: Settings, sizes: Sizes) -> Attention:
    q, k, v = (
        _four_axes(plan, given[name].broadcast_to(sizes.shape(name, given[name].shape[-1])), sizes) for name in "qkv"
    )
    mask = given["attn_mask"] and _four_axes(plan, given["attn_mask"].broadcast_to(sizes.scores), sizes)
    left, right = (
        None if side is None else calculated(int, min(side, MOST_TOKENS)) for side in settings.window or (None, None)
    )
    rules = (
        q.shape[3] ** -0.5 if settings.scale is None else as_float("scale", settings.scale),
        left,
        0 if settings.is_causal else right,
        settings.align == "bottom_right",
        mask,
        given["seed"] and dropout_rule(given["seed"], as_float("dropout_p", settings.dropout_p)),
        tuple(score_inputs_of(given).values()),
    )
    batch = Batch(given["query_offsets"], given["key_offsets"], given["key_lengths"])
    return Attention(q, k, v, batch, Rules._make(rules), settings.score_function, bool(settings.deterministic))


def plan_attention(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], keeps_statistics: bool) -> None:
    settings = Settings(*constants)
    sizes = checked_sizes(given, settings)
    out, *kept = (plan.result(*spec) for spec in forward_specs(given, sizes, keeps_statistics))
    statistics = statistics_last(plan, kept[0], sizes) if kept else None
    plan_forward(plan, checked_call(plan, given, settings, sizes), _four_axes(plan, out, sizes), statistics)


def plan_attention_gradients(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], with_mask: bool) -> None:
    settings = Settings(*constants)
    sizes = checked_sizes(given, settings)
    results = [plan.result(*spec) for spec in backward_specs(given, sizes, settings, with_mask)]
    d_q, d_k, d_v, *d_mask = (_four_axes(plan, result, sizes) for result in results)
    out, d_out = (_four_axes(plan, given[name], sizes) for name in ("out", "d_out"))
    statistics, d_statistics = (
        given[name] and statistics_last(plan, given[name], sizes) for name in ("statistics", "d_statistics")
    )
    call = checked_call(plan, given, settings, sizes)
    plan_backward(plan, call, out, statistics, d_out, d_statistics, d_q, d_k, d_v, d_mask[0] if d_mask else None)
