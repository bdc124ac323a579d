"""Layer norm and RMS norm along the last axis, after an optional dropout and residual; and their gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Dropout, Index
from tilewright.kernels.rows.bands import Band, Figures, Tiling, band_numbers


class Statistics(NamedTuple):
    mean: tw.Tensor | None = None
    gain: tw.Tensor | None = None  # one over the deviation


class Inputs(NamedTuple):
    """Of the forward pass; or their gradients, of which the weight's and the bias's have a row for each block."""

    x: tw.Tensor | None
    residual: tw.Tensor | None = None
    weight: tw.Tensor | None = None
    bias: tw.Tensor | None = None


def _dropped(values: tw.Value, dropout: Dropout | None, band: Band, part: Index) -> tw.Value:
    if not dropout:
        return values
    (row, column), (rows, columns) = tw.indices(values), values.shape
    bits = tw.random_bits(dropout.seed[0], band.number * rows + row, part * columns + column)
    return values * tw.where(bits >= dropout.threshold, dropout.gain, 0)


def _along(vector: tw.Tensor, index: Index, like: tw.Value) -> tw.Value:
    return tw.load(vector.tile(like.shape[1], index), like=like).astype(like.dtype)


def _pooled(found: Sequence[Figures]) -> Figures:
    """From the count, mean and sum of squared deviations of each part of a row, those of all the parts."""
    count, start = sum(n for n, _, _ in found), found[0][1]
    mean = start + sum(n * (own - start) for n, own, _ in found[1:]) * tw.reciprocal(count, fast=True)
    return count, mean, sum(squares + n * (own - mean) * (own - mean) for n, own, squares in found)


def _moments(band: Band, read: Callable[[Index], tw.Value]) -> Figures:
    """The count, mean and sum of squared deviations of a block's share of each row."""
    tiling, columns = band.tiling, band.tiling.layout.shape[1]

    def measure(part: Index) -> Figures:
        values, count = read(part), band.columns_in(part).astype(tiling.working)
        mean = values.sum(1, keepdims=True) / tw.maximum(count, 1)
        return count, mean, (band.masked(values - mean, part, 0) ** 2).sum(1, keepdims=True)

    if tiling.parked < 2:
        return band.in_block(measure, _pooled)
    # The first of n parts has a mean within √n deviations of theirs, so little cancels in sums around it.
    pivot = read(band.first).sum(1, keepdims=True) / band.columns_in(band.first).astype(tiling.working)

    def powers(part: Index) -> list[tw.Value]:
        deviations = band.masked(read(part) - pivot, part, 0)
        return [deviations, deviations**2]

    sums, squares = band.block_sums(powers)
    count = tw.minimum(band.x.shape[-1] - band.first * columns, tiling.parked * columns).astype(tiling.working)
    offset = sums * tw.reciprocal(count, fast=True)
    return count, pivot + offset, squares - sums * offset


@tw.kernel
def norm_forward(
    inputs: Inputs,
    out: tw.Tensor,
    total: tw.Tensor | None,
    statistics: Statistics,
    eps: tw.Value,
    dropout: Dropout | None,
    *,
    tiling: Tiling,
    centres: bool,
    pieces: int = 1,
) -> None:
    """`total` gets what is normalised, if that is more than `x`. Only one of `pieces` has its weights in registers."""
    (x, residual, weight, bias), (rows, columns) = inputs, tiling.layout.shape
    assert x
    for number in band_numbers(x, tiling):
        band = Band(x, tiling, number).parking(x, residual)

        def summed(part: Index) -> tw.Value:
            values, *others = [band.load(each, part).astype(tiling.working) for each in (x, residual) if each]
            values = sum(others, _dropped(values, dropout, band, part))
            return values.astype(total.dtype).astype(tiling.working) if total else values

        read = band.kept(summed)
        if centres:
            _, mean, squares = band.in_cluster(_moments(band, read), _pooled)
        else:
            mean, (squares,) = None, band.row_sums(lambda part: [read(part) ** 2])
        gain = tw.rsqrt(band.averaged(squares) + eps)
        for part in band.parts():
            values = read(part)
            if total:
                band.store(total, part, values)
            normalised = (values - mean if centres else values) * gain
            for piece in range(pieces):
                result, index = normalised.tile((rows, columns // pieces), (0, piece)), part * pieces + piece
                result = result * _along(weight, index, result) if weight else result
                band.store(out, index, result + _along(bias, index, result) if bias else result)
        for tensor, column in zip(statistics, (mean, gain), strict=True):
            if tensor and tw.block_index(0) == 0:
                tw.store(band.tile(tensor, 1, 0), column)


@tw.kernel
def norm_backward(
    total: tw.Tensor,
    weight: tw.Tensor | None,
    statistics: Statistics,
    d_out: tw.Tensor,
    d_total: tw.Tensor | None,
    d: Inputs,
    dropout: Dropout | None,
    *,
    tiling: Tiling,
) -> None:
    d_weight = d_bias = tw.zeros(tiling.layout.shape, tiling.working, like=tiling.layout)
    for number in band_numbers(total, tiling):
        band = Band(total, tiling, number).parking(total, d_out, d_total)
        mean, gain = [tw.load(band.tile(each, 1, 0), like=tiling.layout) if each else None for each in statistics]
        assert gain is not None

        def terms(part: Index) -> tuple[tw.Value, tw.Value, tw.Value]:
            values, slopes = [band.load(each, part).astype(tiling.working) for each in (total, d_out)]
            normalised = (values if mean is None else values - mean) * gain
            return normalised, slopes, slopes * _along(weight, part, slopes) if weight else slopes

        def products(part: Index) -> list[tw.Value]:
            normalised, _, weighted = read(part)
            return [weighted * normalised] if mean is None else [weighted * normalised, weighted]

        read = band.kept(terms)
        if d.weight or d.bias:
            normalised, slopes, _ = read(tw.block_index(0))
            d_weight, d_bias = d_weight + slopes * normalised, d_bias + slopes
        if d.x or d.residual:
            arriving = band.kept(lambda part: [band.load(d_total, part)] if d_total else [])
            along, *level = [band.averaged(each) for each in band.row_sums(products)]
            for part in band.parts():
                normalised, _, weighted = read(part)
                found = (weighted - sum(level, normalised * along)) * gain
                found = sum((each.astype(tiling.working) for each in arriving(part)), found)
                if d.residual:
                    band.store(d.residual, part, found)
                if d.x:
                    band.store(d.x, part, _dropped(found, dropout, band, part))
    for sums, own in ((d.weight, d_weight), (d.bias, d_bias)):
        if sums:
            tw.store(sums.tile(own.shape[1], (tw.block_index(1), tw.block_index(0))), own.sum(0))


@tw.kernel(warps=8)
def add_rows(parts: tuple[tw.Tensor, ...], sums: tuple[tw.Tensor, ...], *, shape: tuple[int, int]) -> None:
    """In a fixed order, so that the weights' gradients repeat bit for bit."""
    steps, columns = parts[0].grid(*shape)
    for j in tw.tasks(columns):
        found = [tw.load(each.tile(shape, (0, j))) for each in parts]
        for i in range(1, steps):
            found = [so_far + tw.load(each.tile(shape, (i, j))) for so_far, each in zip(found, parts, strict=True)]
        for out, terms in zip(sums, found, strict=True):
            tw.store(out.tile(shape[1], j), terms.sum(0).astype(out.dtype))
