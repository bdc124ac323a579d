"""Cutting a tensor that may be broadcast."""

from typing import Any


def unless_broadcast(tensor: Any, axis: int) -> int | None:
    """`axis` counts from the end. Where the tensor lacks it, or has one element along it, each rank needs it whole."""
    shape = getattr(tensor, "shape", ())
    return axis if len(shape) >= -axis and shape[axis] != 1 else None


def cut_along(axis: int, **tensors: Any) -> dict[str, int]:
    return {name: axis for name, tensor in tensors.items() if unless_broadcast(tensor, axis) is not None}
