"""Seeing the tensors of a norm or a softmax as rows."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tilewright.kernels.common.repacking import repacked, with_merged
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import arrays
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View

_FEWEST_CONTIGUOUS_ROWS = 8


def as_rows(plan: Plan, tensors: Sequence[View | None], axes: range, *, flat: bool = False) -> list[Any]:
    """Each as `[..., rows, width]`, where the width is `axes`. The first is contiguous, and sets the tiles' order.

    With `flat` they are matrices, so a row's index does not depend on anything's strides.
    """
    axes = range(axes.start + 1, axes.stop + 1)
    groups = (axes, range(axes.start)) if flat else (axes,)
    found = [with_merged(plan, views.with_axis(each, 0), *groups) for each in tensors if each]
    found = found if flat else [_moved_last(each, axes.start) for each in found]
    for axis in reversed(range(len(found[0].shape) - 2)):
        fits = prod(found[0].shape[axis : axis + 2]) <= arrays.LONGEST_AXIS
        if fits and all(views.can_merge(each, axis) for each in found):
            found = [views.merged(each, axis) for each in found]
    if not runs_down(found[0]):
        sizes = found[0].shape[:-1]
        found = [views.transposed(_moved_last(each, sizes.index(max(sizes)))) for each in found]
    remaining = (_coalesced(plan, each, found[0]) for each in found)
    return [each and next(remaining) for each in tensors]


def like_dense_rows(plan: Plan, inputs: Sequence[View | None]) -> list[Any]:
    """For what `as_rows` gave. Copies those that would be cut into other tiles than a new array of their shape.

    The tiles, which fix the order of a row's sums, then depend only on its width and types.
    """

    def settled(rows: View) -> View:
        may_be_aligned = rows.shape[-1] * rows.dtype.size % CHUNK == 0
        return repacked(plan, rows, needs_rows=True) if may_be_aligned or rows.strides[-1] != 1 else rows

    return [each and settled(each) for each in inputs]


def _moved_last(tensor: View, axis: int) -> View:
    return tensor.permuted(*range(axis), *range(axis + 1, len(tensor.shape)), axis)


def runs_down(rows: View) -> bool:
    """Whether it is neighbouring rows that lie together, as for a softmax along a leading axis."""
    return rows.strides[-2] == 1 and rows.shape[-1] > 1 and rows.shape[-2] >= _FEWEST_CONTIGUOUS_ROWS


def _coalesced(plan: Plan, rows: View, model: View) -> View:
    if runs_down(model):
        return views.transposed(_coalesced(plan, views.transposed(rows), views.transposed(model)))
    is_crosswise = model.strides[-1] == 1 and rows.shape[-1] > 1 and abs(rows.strides[-1]) > 1
    return repacked(plan, rows, needs_rows=True) if is_crosswise else rows
