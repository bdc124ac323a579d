"""Turns pairs of elements of `[batch, heads, length, size]` by the angles of tables, and gives their gradients."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.layouts import ThreadLayout


class Parts(NamedTuple):
    """A tensor, cut along its last axis. Without `second`, pairs are neighbours in `first`."""

    first: tw.Tensor
    second: tw.Tensor | None
    rest: tw.Tensor | None = None  # passes through


def _working(x: Parts) -> tw.DType:
    return tw.float64 if x.first.dtype is tw.float64 else tw.float32


def load_pairs(x: Parts, place: tuple[Index, ...], layout: ThreadLayout) -> tuple[tw.Value, ...]:
    halves = [tw.load(half.tile(layout.shape, place), like=layout) for half in x[:2] if half]
    return tuple(half.astype(_working(x)) for half in (halves if x.second else tw.deinterleave(halves[0])))


def turned(out: Parts, a: tw.Value, b: tw.Value, cos: tw.Value, sin: tw.Value) -> list[tuple[tw.Tensor, tw.Value]]:
    """What each part of `out` gets."""
    first, second = a * cos - b * sin, a * sin + b * cos
    return [(out.first, first), (out.second, second)] if out.second else [(out.first, tw.interleave(first, second))]


@tw.kernel
def rotate(
    x: Parts, out: Parts, cos: tw.Tensor, sin: tw.Tensor, *, layouts: tuple[ThreadLayout, ...], heads: int, back: bool
) -> None:
    """`layouts` are those of a tile of `first` and of `rest`. A task has `heads` heads, which share their angles."""
    layout, shape = layouts[0], layouts[0].shape
    batches, all_heads, bands, columns = x.first.grid(*shape)
    if x.rest:
        columns = tw.maximum(columns, x.rest.grid(*layouts[1].shape)[-1])
    for batch, group, i, j in tw.tasks((batches, all_heads // heads, bands, columns), band=1):
        places = [(batch, group * heads + head, i, j) for head in range(heads)]
        pairs = [load_pairs(x, place, layout) for place in places]
        rests = [tw.load(x.rest.tile(layouts[1].shape, place), like=layouts[1]) for place in places] if x.rest else []
        like = pairs[0][0]
        c, s = [tw.load(table.tile(like.shape, places[0]), like=like).astype(like.dtype) for table in (cos, sin)]
        s = -s if back else s
        for place, (a, b) in zip(places, pairs, strict=True):
            for part, values in turned(out, a, b, c, s):
                tw.store(part.tile(shape, place), values.astype(part.dtype))
        for place, values in zip(places, rests, strict=False):
            assert out.rest
            tw.store(out.rest.tile(values.shape, place), values)


@tw.kernel
def rotate_backward(
    x: Parts, d_out: Parts, d_cos: tw.Tensor, d_sin: tw.Tensor, *, layout: ThreadLayout, back: bool
) -> None:
    """The tables' gradients are `[batch or 1, length, pairs]`."""
    batches, heads, bands, columns = x.first.grid(*layout.shape)
    for table, i, j in tw.tasks((d_cos.shape[0], bands, columns), band=1):
        zeros = tw.zeros(layout.shape, _working(x), like=layout)
        along = across = zeros if x.second else tw.deinterleave(zeros)[0]
        for batch in range(table, batches, d_cos.shape[0]):
            for head in range(heads):
                (a, b), (d_a, d_b) = [load_pairs(each, (batch, head, i, j), layout) for each in (x, d_out)]
                along, across = along + (d_a * a + d_b * b), across + (d_b * a - d_a * b)
        for out, found in ((d_cos, along), (d_sin, -across if back else across)):
            tw.store(out.tile(found.shape, (table, i, j)), found.astype(out.dtype))
