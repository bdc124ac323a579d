"""The launches of `fft_conv` and of its gradients, which are all one sum with its parts in different roles."""

from dataclasses import replace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.common.repacking import padded_scratch, repacked
from tilewright.kernels.fft_conv.configs import (
    SHORT_ROWS,
    Config,
    configs_for,
    long_row_config,
    most_pairs,
    rows_per_task,
)
from tilewright.kernels.fft_conv.fourier import Tables, make_tables
from tilewright.kernels.fft_conv.kernels import convolve_blocks, convolve_rows, wrap_around
from tilewright.kernels.fft_conv.long_row_plans import plan_long_rows
from tilewright.kernels.fft_conv.short_rows import convolve_directly, correlate_directly
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated


def plan_convolution(plan: Plan, given: dict[str, Any], causal: bool, is_adjoint: bool = False) -> None:
    """The adjoint gives the gradient of the input, from that of the result."""
    x, kernel = given.values()
    out, length = plan.result(x.shape, x.dtype), x.shape[2]
    if 0 in x.shape:
        return None
    h = views.with_axis(views.columns(kernel, 0, length) if causal else kernel, 0)
    if not h.shape[2]:
        return _clear(plan, out)
    if causal and length <= SHORT_ROWS[-1]:
        operands = [x, h.broadcast_to((*x.shape[:2], h.shape[2])), out]
        if x.shape[0] > x.shape[1]:  # the threads go along the second axis
            operands = [_by_channel(each) for each in operands]
        return plan.launch(convolve_directly, *operands, size=_short_size(length), is_adjoint=is_adjoint)
    config = _config(plan, x.dtype, length, keeps_filter=True)
    if length > config.size:
        return _plan_blocks(plan, x, h, out, causal, is_adjoint)
    is_padded = causal or not h.shape[2] <= length == config.size
    h, origin = _as_filter(plan, h, length, config, wraps=is_padded and not causal, reach=length)
    return plan.launch(
        convolve_rows,
        *(repacked(plan, x, True), h, out, _tables(plan, config, x.dtype, is_padded)),
        calculated(rows_per_task, x.shape[0], x.shape[1], plan.place.sms * config.blocks_per_sm),
        origin=origin,
        is_adjoint=is_adjoint,
        **config.keywords(),
    )


def plan_kernel_gradient(plan: Plan, given: dict[str, Any], taps: int, causal: bool) -> None:
    """The adjoint again, with each row of the input as a filter, and summed over the batch."""
    gradient, u = given.values()
    out = views.with_axis(plan.result((u.shape[1], taps), u.dtype), 0)
    used = 0 if 0 in u.shape else min(taps, u.shape[2]) if causal else taps
    _clear(plan, views.columns(out, used, taps))
    if not used:
        return
    out, (batch, _, length) = views.columns(out, 0, used), u.shape
    if causal and length <= min(SHORT_ROWS[-1], 8 * batch):  # a small batch would leave most of a warp idle
        plan.launch(correlate_directly, *map(_by_channel, (gradient, u, out)), size=_short_size(length))
    else:
        _plan_blocks(plan, gradient, u, out, causal, is_adjoint=True)


def _short_size(length: int) -> int:
    return next(size for size in SHORT_ROWS if size >= length)


def _by_channel(x: View) -> View:
    (batch, channels, length), (down, across, along) = x.shape, x.strides
    return replace(x, shape=(channels, batch, length), strides=(across, down, along))


def _plan_blocks(plan: Plan, x: View, h: View, out: View, causal: bool, is_adjoint: bool) -> None:
    length = x.shape[2]
    config = _config(plan, x.dtype, length, keeps_filter=False)
    if _has_many_pairs(plan, x, h, out, config, causal):
        config = long_row_config(plan.place.target, x.dtype)
        h, origin = _as_filter(plan, h, length, config, wraps=not causal, reach=out.shape[2])
        tables = _tables(plan, config, x.dtype, is_padded=True)
        return plan_long_rows(plan, repacked(plan, x, True), h, out, tables, config, origin, is_adjoint)
    is_padded = causal or not max(h.shape[2], out.shape[2]) <= length == config.size
    h, origin = _as_filter(plan, h, length, config, wraps=is_padded and not causal, reach=out.shape[2])
    return plan.launch(
        convolve_blocks,
        *(repacked(plan, x, True), h.broadcast_to((*x.shape[:2], h.shape[2])), out),
        *(_tables(plan, config, x.dtype, is_padded), origin, x.shape[0] // out.shape[0]),
        has_before=origin > 0 or length > config.size,
        is_adjoint=is_adjoint,
        **config.keywords(),
    )


def _has_many_pairs(plan: Plan, x: View, h: View, out: View, config: Config, causal: bool) -> bool:
    """Of blocks that reach each other. The batch has no say, so that a row's bits do not depend on it."""
    x_blocks, h_blocks, out_blocks = (cdiv(each.shape[2], config.size) for each in (x, h, out))
    distances = min(h_blocks + 1, out_blocks)
    pairs = distances * x_blocks - distances * (distances - 1) // 2 if causal else x_blocks * out_blocks
    return pairs > most_pairs(plan.place.target, x.dtype) * max(x_blocks, out_blocks)


def _config(plan: Plan, dtype: DType, length: int, *, keeps_filter: bool) -> Config:
    configs = configs_for(plan.place.target, dtype, keeps_filter=keeps_filter)
    return next((config for config in configs if config.size >= length), configs[-1])


def _as_filter(plan: Plan, h: View, period: int, config: Config, *, wraps: bool, reach: int) -> tuple[View, int]:
    """With the number of its blocks that lie before zero. A circle is unrolled, as far back as `reach`."""
    if not wraps:
        return repacked(plan, h, True), 0
    origin = cdiv(reach, config.size)
    unrolled = padded_scratch(plan, (*h.shape[:2], origin * config.size + period), h.dtype)
    plan.launch(wrap_around, h, unrolled, period, origin * config.size, reach)
    return unrolled, origin


def _tables(plan: Plan, config: Config, dtype: DType, is_padded: bool) -> Tables:
    rows, columns = config.shape
    shapes = ((rows, rows), dtype), ((rows, columns), dtypes.float32), ((columns, columns), dtype)
    made: list[Any] = [plan.scratch((2, *shape), element) for shape, element in shapes]
    plan.launch(make_tables, Tables(*made), is_padded=is_padded)
    return Tables(*made)


def _clear(plan: Plan, out: View) -> None:
    if 0 not in out.shape:
        plan.launch(wrap_around, views.columns(out, 0, 0), out, 1, 0, 0)
