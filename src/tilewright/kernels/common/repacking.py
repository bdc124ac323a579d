"""Copies of operands whose strides do not suit a kernel."""

from dataclasses import replace

from tilewright.dtypes import DType
from tilewright.errors import InvalidValueError
from tilewright.kernels.common.repack import convert_rows, repack
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime import arrays
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View

LINE_BYTES = 128


def in_whole_lines(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """Padded so that each row starts on a cache line, and so loads fastest."""
    unit = LINE_BYTES // dtype.size
    return *shape[:-1], cdiv(shape[-1], unit) * unit


def padded_scratch(plan: Plan, shape: tuple[int, ...], dtype: DType) -> View:
    return replace(plan.scratch(in_whole_lines(shape, dtype), dtype), shape=shape)


def repacked(plan: Plan, operand: View, needs_rows: bool) -> View:
    """`operand` itself if it can be loaded 16 bytes at a time; with `needs_rows`, along its last axis."""
    kind, last = arrays.type_of(operand), len(operand.shape) - 1
    if kind.aligned and (kind.unit_axis == last or (kind.unit_axis == last - 1 and not needs_rows)):
        return operand
    if kind.unit_axis == last - 1 and not needs_rows:
        return views.transposed(repacked(plan, views.transposed(operand), True))
    distinct = views.without_repeats(operand, range(last - 1))
    copy = padded_scratch(plan, distinct.shape, operand.dtype)
    plan.launch(repack, distinct, copy)
    return copy.broadcast_to(operand.shape)


def with_merged(plan: Plan, tensor: View, *groups: range) -> View:
    """With each run of axes as one, the last run first. It is copied if its strides do not allow that."""
    result = tensor
    for axis in (axis for group in groups for axis in group[-2::-1]):
        if not views.can_merge(result, axis):
            copy = plan.scratch(tensor.shape, tensor.dtype)
            plan.launch(repack, tensor, copy)
            return with_merged(plan, copy, *groups)
        result = views.merged(result, axis)
    if max(result.shape) > arrays.LONGEST_AXIS:
        raise InvalidValueError(
            f"Shape {tensor.shape} is taken as {result.shape}, and an axis may have {arrays.LONGEST_AXIS:,} elements."
        )
    return result


def fill(plan: Plan, result: View | None, source: View | None = None) -> None:
    """With `source` in the result's type, or with zeros."""
    if result and 0 not in result.shape:
        plan.launch(convert_rows, source, result)
