"""The launches of `fft_conv` and of its gradients, which are all one sum with its parts in different roles."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.common.repacking import padded_scratch, repacked
from tilewright.kernels.fft_conv.configs import SHORT_ROWS, Config, butterfly_keywords, configs_for, long_row_config, most_pairs
from tilewright.kernels.fft_conv.fourier import Tables, make_tables
from tilewright.kernels.fft_conv.kernels import convolve_blocks, convolve_rows, wrap_around
from tilewright.kernels.fft_conv.long_rows import convolve_spectra, correlate_spectra, invert_blocks, transform_blocks
from tilewright.kernels.fft_conv.short_rows import convolve_directly, correlate_directly
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated

SPECTRA_BYTES = 2**30  # long rows are taken a few channels at a time, to stay within this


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
        operands = x, h.broadcast_to((*x.shape[:2], h.shape[2])), out
        if x.shape[0] > x.shape[1]:  # the threads go along the second axis
            operands = _by_channel(*operands)
        return plan.launch(convolve_directly, *operands, size=_short_size(length), is_adjoint=is_adjoint, warps=2, blocks_per_sm=4)
    config = _config(plan, x.dtype, length, keeps_filter=True)
    if length > config.size:
        return _plan_blocks(plan, x, h, out, causal, is_adjoint)
    is_padded = causal or not h.shape[2] <= length == config.size
    h, origin = _as_filter(plan, h, length, config, wraps=is_padded and not causal, reach=length)
    return plan.launch(
        convolve_rows,
        *(repacked(plan, x, True), h, out, _tables(plan, config, x.dtype, is_padded)),
        calculated(_rows_per_task, x.shape[0], x.shape[1], plan.place.sms * config.blocks_per_sm),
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
        plan.launch(correlate_directly, *_by_channel(gradient, u, out), size=_short_size(length), blocks_per_sm=8)
    else:
        _plan_blocks(plan, gradient, u, out, causal, is_adjoint=True)


def _short_size(length: int) -> int:
    return next(size for size in SHORT_ROWS if size >= length)


def _by_channel(*tensors: View) -> tuple[View, ...]:
    return tuple(replace(x, shape=(x.shape[1], x.shape[0], x.shape[2]), strides=(x.strides[1], x.strides[0], x.strides[2])) for x in tensors)


def _plan_blocks(plan: Plan, x: View, h: View, out: View, causal: bool, is_adjoint: bool) -> None:
    length = x.shape[2]
    config = _config(plan, x.dtype, length, keeps_filter=False)
    of_x, of_h, of_out = (cdiv(each.shape[2], config.size) for each in (x, h, out))
    distances = min(of_h + 1, of_out)
    pairs = distances * of_x - distances * (distances - 1) // 2 if causal else of_x * of_out
    if pairs > most_pairs(plan.place.target, x.dtype) * max(of_x, of_out):
        return _plan_long_rows(plan, x, h, out, causal, is_adjoint)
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


def _plan_long_rows(plan: Plan, x: View, h: View, out: View, causal: bool, is_adjoint: bool) -> None:
    config, (batch, channels, length) = long_row_config(plan.place.target, x.dtype), x.shape
    x, (h, before) = repacked(plan, x, True), _as_filter(plan, h, length, config, wraps=not causal, reach=out.shape[2])
    tables, of_x, of_out = _tables(plan, config, x.dtype, True), cdiv(length, config.size), cdiv(out.shape[2], config.size)
    # A window for each distance from a block of `x` to one of `out`. The farthest back ends in `h`'s second block.
    first = 0 if causal else 1
    origin = before - first
    windows = origin + min(cdiv(h.shape[2], config.size) - before + 1, of_x)
    sums_rows = h.shape[0] > out.shape[0] or of_out != of_x
    shapes = [(batch, of_x), (h.shape[0], windows), *[(1, of_out)] * sums_rows]
    channel_bytes = sum(map(prod, shapes)) * 2 * config.size * dtypes.float32.size
    turns = int(cdiv(channels, max(SPECTRA_BYTES // channel_bytes, 1)))
    step = cdiv(channels, turns)
    scratch = [plan.scratch((rows, step, blocks, 2 * config.size), dtypes.float32) for rows, blocks in shapes]
    keywords = butterfly_keywords(max(of_x, of_out), holds_sums=sums_rows)
    scale, parts = 1 / (config.size * keywords["radices"].points), config.size // keywords["radices"].width

    def as_matrices(spectra: View) -> View:
        return views.merged(views.split(spectra, 3, 2 * config.shape[1]), 2)

    for turn in range(turns):
        start, count = turn * step, min(step, channels - turn * step)
        spectra = [_channels(each, 0, count) for each in scratch]
        for source, target, block, has_before in ((x, spectra[0], 0, False), (h, spectra[1], first, True)):
            operands = _channels(source, start, count), as_matrices(target), tables, block
            plan.launch(transform_blocks, *operands, has_before=has_before, **config.keywords())
        if sums_rows:
            plan.launch(correlate_spectra, *spectra, origin, scale, **keywords)
        else:
            rows = calculated(_rows_per_task, batch, count * parts, plan.place.sms * keywords["blocks_per_sm"])
            plan.launch(convolve_spectra, *spectra, origin, rows, scale, is_adjoint=is_adjoint, **keywords)
        sums = as_matrices(spectra[2 if sums_rows else 0])
        plan.launch(invert_blocks, sums, _channels(out, start, count), tables, **config.keywords())


def _channels(x: View, start: int, count: int) -> View:
    address = x.address + start * x.strides[1] * x.dtype.size
    return replace(x, address=address, shape=(x.shape[0], count, *x.shape[2:]))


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


@lru_cache(maxsize=1024)
def _rows_per_task(batch: int, channels: int, at_once: int) -> int:
    """The quickest, counting the filter's transform as one more row in each task."""
    candidates = {cdiv(batch, groups) for groups in range(1, min(batch, at_once) + 1)}
    return min(candidates, key=lambda rows: (cdiv(channels * cdiv(batch, rows), at_once) * (rows + 1), rows))


def _clear(plan: Plan, out: View) -> None:
    if 0 not in out.shape:
        plan.launch(wrap_around, views.columns(out, 0, 0), out, 1, 0, 0)
