"""The way that one call of an op takes: straight to its function, or through autocast, autograd and torch.library."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _DisableAutocast,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import forward_ad, profiler

from tilewright.errors import Error, UnsupportedError
from tilewright.runtime.pytorch.gradients import are_ordinary, needs_gradient, recorded, recorded_plainly
from tilewright.runtime.pytorch.library import registered
from tilewright.runtime.pytorch.structures import (
    CONTAINERS,
    NEVER_TENSORS,
    ORDINARY,
    emptied,
    emptied_parts,
    leaves,
    mapped,
)

if TYPE_CHECKING:
    from tilewright.runtime.op import Op

_MAY_HOLD_TENSORS = (Tensor, *CONTAINERS)
_CAST_TYPES = frozenset((torch.float16, torch.bfloat16, torch.float32))


def call(op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every call pays for this, so the two usual ways come first, and work on the arguments as they were given."""
    if _is_any_autocast_enabled():
        args, kwargs = _cast(op, args, kwargs)
        # A compiled graph runs the function without autocast, so it never sees it.
        with _DisableAutocast():
            return call(op, args, kwargs)
    if not (
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    ):
        if not _are_plain((*args, *kwargs.values()) if kwargs else args):
            if (result := recorded_plainly(op, args, kwargs)) is not NotImplemented:
                return result
        else:
            try:
                return op._function(*args, **kwargs)
            except Error:
                # Kernels refuse meta tensors. Looking for them beforehand would slow every call.
                if not any(tensor.is_meta for tensor in emptied((args, kwargs))[1]):
                    raise
    return _call_by_name(op, op._bound(args, kwargs))


def _are_plain(values: Iterable[Any]) -> bool:
    """Whether torch has no part in a call with these."""
    for value in values:
        kind = type(value)
        if kind in NEVER_TENSORS:
            continue
        if kind in ORDINARY:
            if value.requires_grad and is_grad_enabled():
                return False
        elif kind is tuple:
            if not (NEVER_TENSORS.issuperset(map(type, value)) or _are_plain(value)):
                return False
        elif isinstance(value, _MAY_HOLD_TENSORS):
            return False
    return True


def _call_by_name(op: Op[..., Any], arguments: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    template = dict(zip(arguments, emptied_parts(arguments.values(), tensors, []), strict=True))
    if not tensors and any(isinstance(leaf, np.ndarray) for leaf in leaves(arguments)):
        return op._function(**arguments)
    _refuse_transforms(op, tensors)
    is_ordinary = are_ordinary(tensors)
    if not is_ordinary and _any_distributed(tensors):
        from tilewright.runtime.pytorch.sharded import call_on_shards

        return call_on_shards(op, arguments, call)
    if op._decompose and needs_gradient(tensors) and (result := op._decompose(**arguments)) is not NotImplemented:
        return result
    if _len_torch_dispatch_stack() or _is_tracing() or not is_ordinary:
        entry, operands = registered(op, arguments)

        def compute(**_: Any) -> Any:
            return entry.result(entry.operator(*operands), arguments)

        if entry.boxes and needs_gradient(tensors):  # the backward pass needs the floats, and the operator has boxes
            return recorded(op, arguments, template, tensors, compute, entry)
        return compute()
    function = partial(_in_profile, op, tensors) if profiler._is_profiler_enabled else op._function
    return recorded(op, arguments, template, tensors, function) if needs_gradient(tensors) else function(**arguments)


def _in_profile(op: Op[..., Any], tensors: list[Tensor], /, **arguments: Any) -> Any:
    """As an operator, to which torch.profiler gives the tensors' shapes, and the kernels that it launches."""
    with _RecordFunctionFast(f"tilewright::{op.__name__}", tensors):
        return op._function(**arguments)


def _refuse_transforms(op: Op[..., Any], tensors: list[Tensor]) -> None:
    if _are_functorch_transforms_active():
        raise UnsupportedError(
            f"{op.__name__} cannot run under torch.vmap or torch.func's other transforms.",
            "Pass it the whole batch, and take gradients with torch.autograd.",
        )
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise UnsupportedError(f"{op.__name__} has no forward-mode derivative.")


def _any_distributed(tensors: list[Tensor]) -> bool:
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return any(isinstance(tensor, distributed) for tensor in tensors)


def _cast(op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As in torch, a call that writes to an argument is left alone, and so is float64. So is fp8."""
    if not op._has_plain_defaults:
        args, kwargs = (), op._bound(args, kwargs)
    count = len(args)
    for place, name in op._places_mutated:
        value = args[place] if place < count else kwargs.get(name)
        if value is not None and emptied(value)[1]:
            return args, kwargs
    for place, name, precision in op._places_cast:
        value = args[place] if place < count else kwargs.get(name)
        if type(value) in NEVER_TENSORS:
            continue
        cast = (
            _cast_leaf(precision, value) if type(value) in ORDINARY else mapped(partial(_cast_leaf, precision), value)
        )
        if cast is not value and place < count:
            args = *args[:place], cast, *args[place + 1 :]
        elif cast is not value:
            kwargs = kwargs | {name: cast}
    return args, kwargs


def _cast_leaf(precision: str, leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or leaf.dtype not in _CAST_TYPES:
        return leaf
    device = "cuda" if leaf.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if precision == "low" else torch.float32
    return leaf if leaf.dtype is dtype or leaf.is_meta or not torch.is_autocast_enabled(device) else leaf.to(dtype)
