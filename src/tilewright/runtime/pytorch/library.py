"""Ops as `torch.library` operators, for tracers and dispatch modes.

A schema has no place for a function or a nested tuple. So there is one operator for each op, structure of arguments
and set of constants, and its operands are the tensors and numbers.
"""

from __future__ import annotations

import hashlib
import re
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from contextvars import copy_context
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError
from tilewright.language.watch import contents
from tilewright.runtime.kernel import skips_launch
from tilewright.runtime.op import Op
from tilewright.runtime.places import choosing, chosen
from tilewright.runtime.pytorch.gradients import needs_gradient, recorded, traced_forward
from tilewright.runtime.pytorch.structures import HOLE, emptied, filled, is_result, leaves, mapped

_HAVE_STABLE_TEXT = (int, float, str, type, Enum, DType, torch.dtype, torch.device, np.dtype, np.generic)
_library = torch.library.Library("tilewright", "FRAGMENT")
_entries: dict[Hashable, Entry] = {}
_names: Counter[str] = Counter()
_lock = threading.RLock()


def registered(op: Op[..., Any], arguments: dict[str, Any]) -> tuple[Entry, tuple[Any, ...]]:
    """The operator for a call, and its operands."""
    template, operands = emptied(arguments, lambda leaf: bool(_schema_type(leaf)))
    form = repr(mapped(lambda leaf: _schema_type(leaf) or _description(leaf), arguments))
    key = op, form, traced_forward.get(), *leaves(template)
    try:
        hash(key)
    except TypeError as error:
        raise InvalidTypeError(
            f"Besides tensors and numbers, the arguments of {op.__name__} must be hashable ({error})."
        ) from None
    with _lock:
        if key not in _entries:
            _entries[key] = Entry(op, template, operands, _new_name(op, form))
        return _entries[key], tuple(operands)


def _schema_type(leaf: Any) -> str | None:
    if isinstance(leaf, Tensor):
        return "Tensor"
    if isinstance(leaf, torch.SymInt) or (type(leaf) is int and -(2**62) < leaf < 2**63):
        return "SymInt"
    return "float" if type(leaf) in (float, torch.SymFloat) else None


def _description(thing: Any, depth: int = 3) -> str:
    """The same in every process, and different once the code has been edited."""
    if isinstance(thing, FunctionType) and depth:
        captured = map(contents, thing.__closure__ or ())
        return repr([_description(part, depth - 1) for part in (thing.__code__, thing.__defaults__, *captured)])
    if isinstance(thing, CodeType):
        return repr((thing.co_code, thing.co_names, [_description(constant) for constant in thing.co_consts]))
    if isinstance(thing, tuple) and depth:
        return repr([_description(part, depth - 1) for part in thing])
    return repr(thing) if isinstance(thing, _HAVE_STABLE_TEXT) else type(thing).__name__


def _new_name(op: Op[..., Any], form: str) -> str:
    """Inductor's cache on disk holds only this name, which each process binds to its own functions as it traces."""
    described = repr((form, _description(op._function), _description(op._fake)))
    stem = re.sub(r"\W", "_", op.__name__, flags=re.ASCII).strip("_") or "op"
    name = f"{stem}_{hashlib.sha256(described.encode()).hexdigest()[:8]}"
    _names[name] += 1
    return name if _names[name] == 1 else f"{name}_{_names[name]}"


class Entry:
    """One operator. It gives only new tensors; `result` puts back the mutated arguments that the function returns."""

    def __init__(self, op: Op[..., Any], template: dict[str, Any], operands: list[Any], name: str) -> None:
        self._op, self._template, self._forward, self._choice = op, template, traced_forward.get(), chosen.get()
        # As of the latest run, real or fake: the result's structure, and which operand each of its tensors is.
        self._layout: tuple[Any, list[int | None]] = None, []
        owners = [owner for owner, part in template.items() for leaf in leaves(part) if leaf is HOLE]
        self._mutated = [
            i for i, owner in enumerate(owners) if owner in op._mutates and isinstance(operands[i], Tensor)
        ]
        parameters = ", ".join(
            f"{_schema_type(operand)}{f'(a{i}!)' if i in self._mutated else ''} operand{i}"
            for i, operand in enumerate(operands)
        )
        # torch cannot functionalise an operator that mutates and gives a list.
        returns = f"({', '.join(['Tensor'] * self._count_results(operands))})" if self._mutated else "Tensor[]"
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
        _library.define(f"{name}({parameters}) -> {returns}", tags=tags)
        _library.impl(name, self._real, "CompositeExplicitAutograd")
        _library.impl(name, self._with_autograd, "Autograd")
        torch.library.register_fake(f"tilewright::{name}", self._fake, lib=_library)
        self.operator = getattr(torch.ops.tilewright, name).default

    def result(self, returned: Any, operands: Sequence[Any]) -> Any:
        new, (template, sources) = iter(leaves(returned)), self._layout
        return filled(template, [next(new) if source is None else operands[source] for source in sources])

    def _real(self, *operands: Any) -> Any:
        # A compiled backward pass has no context of its own, so it follows its forward pass's latest run.
        self._choice = self._forward._choice if self._forward else chosen.get()
        with choosing(self._choice), torch._C._DisableAutocast():
            return self._returned(self._op._function(**filled(self._template, operands)), operands)

    def _fake(self, *operands: Any) -> Any:
        context = copy_context()
        context.run(skips_launch.set, lambda arguments: True)
        result = context.run(self._op._fake or self._op._function, **filled(self._template, operands))
        return self._returned(result, operands)

    def _with_autograd(self, *operands: Any) -> Any:
        def below() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.operator(*operands)

        arguments = filled(self._template, operands)
        template, tensors = emptied(arguments)
        if not needs_gradient(tensors):
            return below()
        traced = self if any(is_fake(tensor) or tensor.is_meta for tensor in tensors) else None
        result = recorded(self._op, arguments, template, tensors, lambda: self.result(below(), operands), traced)
        return emptied(result)[1]

    def _returned(self, result: Any, operands: Sequence[Any]) -> Any:
        template, tensors = emptied(result, is_result)
        sources = [next((i for i in self._mutated if operands[i] is tensor), None) for tensor in tensors]
        self._layout = template, sources
        # An operator's results may share memory neither with its operands nor with each other.
        taken = {operand.untyped_storage()._cdata for operand in operands if isinstance(operand, Tensor)}
        new = []
        for tensor in (tensor for tensor, source in zip(tensors, sources, strict=True) if source is None):
            storage = tensor.untyped_storage()._cdata
            new.append(tensor.clone() if storage in taken else tensor)
            taken.add(storage)
        if not self._mutated:
            return new
        return tuple(new) if len(new) > 1 else next(iter(new), None)

    def _count_results(self, operands: list[Any]) -> int:
        """By a run on fake tensors that no tracer sees."""

        def example(thing: Any) -> Any:
            if isinstance(thing, Tensor):
                shape, strides = mapped(example, (thing.shape, thing.stride()))
                return torch.empty_strided(shape, strides, dtype=thing.dtype, device=thing.device)
            if isinstance(thing, torch.SymInt | torch.SymFloat):
                return 16 if thing.node.hint is None else thing.node.hint  # a size that depends on data has no hint
            return thing

        with _disable_current_modes(), FakeTensorMode(allow_non_fake_inputs=True):
            self._fake(*map(example, operands))
        return self._layout[1].count(None)
