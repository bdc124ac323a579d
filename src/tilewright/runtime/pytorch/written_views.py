"""A view that an op writes to reaches its compiled operator as the base, with the view's place in that.

torch can rebuild such a view itself, but 2.13 then writes elsewhere: for a slice of an input that does not start its
storage, and under Inductor for an offset that is a symbol. So the offset is fixed here, and a new one compiles again.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

from tilewright.runtime.pytorch.structures import CONTAINERS, mapped, sequence


class _Region(NamedTuple):
    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def as_regions(arguments: dict[str, Any], written: Collection[str]) -> dict[str, Any]:
    return arguments | {name: mapped(_as_region, arguments[name]) for name in written}


def as_views(arguments: dict[str, Any], written: Collection[str]) -> dict[str, Any]:
    return arguments | {name: _as_view(arguments[name]) for name in written}


def _as_region(leaf: Any) -> Any:
    base: Any = get_base(leaf) if isinstance(leaf, FunctionalTensor) else None
    if base is None or base.dtype is not leaf.dtype:
        return leaf
    return _Region(base, tuple(leaf.shape), leaf.stride(), int(leaf.storage_offset() - base.storage_offset()))


def _as_view(value: Any) -> Any:
    if isinstance(value, _Region):
        return value.base.as_strided(value.shape, value.strides, value.base.storage_offset() + value.offset)
    if isinstance(value, tuple | list):
        return sequence(type(value), [_as_view(part) for part in value])
    if isinstance(value, dict):
        return {name: _as_view(part) for name, part in value.items()}
    return type(value)(**_as_view(vars(value))) if isinstance(value, CONTAINERS) else value
