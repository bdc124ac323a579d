"""Ops as `torch.library` operators, for tracers and dispatch modes.

A schema has no place for a function or a nested tuple. So there is one operator for each op, structure of arguments
and set of constants, and its operands are the tensors and numbers.
"""

from __future__ import annotations

import hashlib
import re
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
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.caches import Lock
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError
from tilewright.language.frontend.objects import contents
from tilewright.runtime.kernel import skips_launch
from tilewright.runtime.op import Op
from tilewright.runtime.places import choosing, chosen
from tilewright.runtime.pytorch import floats, flops
from tilewright.runtime.pytorch.gradients import needs_gradient, recorded, traced_forward
from tilewright.runtime.pytorch.structures import HOLE, emptied, filled, is_function, is_result, leaves, mapped
from tilewright.runtime.pytorch.written_views import as_regions, as_views
from tilewright.runtime.state.frozen import Frozen
from tilewright.runtime.state.snapshot import Snapshot

_HAVE_STABLE_TEXT = (int, float, str, type, Enum, DType, torch.dtype, torch.device, np.dtype, np.generic)
_library = torch.library.Library("tilewright", "FRAGMENT")
_entries: dict[Hashable, Entry] = {}
_names: Counter[str] = Counter()
_lock = Lock()


def registered(op: Op[..., Any], arguments: dict[str, Any]) -> tuple[Entry, tuple[Any, ...]]:
    """The operator for a call, and its operands."""
    arguments = as_regions(arguments, op._mutates)
    template, operands = emptied(arguments, lambda leaf: bool(_schema_type(leaf)))
    form = repr(mapped(lambda leaf: _schema_type(leaf) or _description(leaf), arguments))
    boxes = _floats_to_box(op, template, operands)
    try:
        key = op, form, boxes, traced_forward.get(), *map(_key_of, leaves(template))
    except TypeError as error:
        raise InvalidTypeError(
            f"Besides tensors and numbers, the arguments of {op.__name__} must be hashable ({error})."
        ) from None
    with _lock:
        if key not in _entries:
            _entries[key] = Entry(op, mapped(_kept, template), operands, boxes, _new_name(op, f"{form}{boxes or ''}"))
        entry = _entries[key]
    if op._flops:
        flops.tell_active_counters(entry.operator)
    hints = []
    for number in boxes:
        operands[number], hint = floats.boxed(operands[number])
        hints.append(hint)
    return entry, (*operands, *hints)


def _floats_to_box(op: Op[..., Any], template: dict[str, Any], operands: list[Any]) -> tuple[int, ...]:
    def fake() -> Any:
        with disable_proxy_modes_tracing(), torch.no_grad():
            copies = [_empty_like(each) if isinstance(each, Tensor) else each for each in operands]
            return _without_launches(op, as_views(filled(template, copies), op._mutates))

    if not floats.may_vary(operands, fake):
        return ()
    return tuple(i for i, each in enumerate(operands) if type(each) is torch.SymFloat and each.node.hint is not None)


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _without_launches(op: Op[..., Any], arguments: dict[str, Any]) -> Any:
    context = copy_context()
    context.run(skips_launch.set, lambda arguments: True)
    return context.run(op._fake or op._function, **arguments)


def _key_of(constant: Any) -> Hashable:
    """A function counts by what it reads now. Whatever else is equal must be so exactly: 1 is not 1.0."""
    hash(constant)
    if is_function(constant):
        return Snapshot([constant]).key
    kind: Any = type(constant)
    return constant if kind.__eq__ is object.__eq__ else (constant, Snapshot([constant]).key)


def _kept(constant: Any) -> Any:
    """An operator outlives its first call, and serves every function that reads what this one reads now."""
    return Frozen(constant).lasting() if is_function(constant) else constant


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

    def __init__(
        self, op: Op[..., Any], template: dict[str, Any], operands: list[Any], boxes: tuple[int, ...], name: str
    ) -> None:
        """The operands numbered in `boxes` are floats that come in tensors. An example of each follows the others."""
        self._op, self._template, self._forward, self._choice = op, template, traced_forward.get(), chosen.get()
        # As of the latest run, real or fake: the result's structure, and which of those written each tensor is.
        self._layout: tuple[Any, list[int | None]] = None, []
        owners = [owner for owner, part in template.items() for leaf in leaves(part) if leaf is HOLE]
        self._mutated = [
            i for i, owner in enumerate(owners) if owner in op._mutates and isinstance(operands[i], Tensor)
        ]
        self.boxes: tuple[int, ...] = ()
        self._thaws = any(type(leaf) is Frozen for leaf in leaves(template))
        kinds = ["Tensor" if i in boxes else _schema_type(each) for i, each in enumerate(operands)] + ["float"] * len(
            boxes
        )
        parameters = ", ".join(
            f"{kind}{f'(a{i}!)' if i in self._mutated else ''} operand{i}" for i, kind in enumerate(kinds)
        )
        # torch cannot functionalise an operator that mutates and gives a list.
        returns = f"({', '.join(['Tensor'] * self._count_results(operands))})" if self._mutated else "Tensor[]"
        self.boxes = boxes
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
        _library.define(f"{name}({parameters}) -> {returns}", tags=tags)
        _library.impl(name, self._real, "CompositeExplicitAutograd")
        _library.impl(name, self._with_autograd, "Autograd")
        torch.library.register_fake(f"tilewright::{name}", self._fake, lib=_library)
        self.operator = getattr(torch.ops.tilewright, name).default
        if op._flops:
            flops.register(self.operator, self._flops)

    def result(self, returned: Any, arguments: dict[str, Any]) -> Any:
        new, (template, sources), written = iter(leaves(returned)), self._layout, self._written(arguments)
        return filled(template, [next(new) if source is None else written[source] for source in sources])

    def _written(self, arguments: dict[str, Any]) -> list[Any]:
        return leaves([arguments[name] for name in self._op._mutates])

    def _flops(self, *operands: Any, out_val: Any) -> Any:
        assert self._op._flops
        arguments = self._arguments(operands, are_real=False)
        count = self._op._flops(self.result(out_val, arguments), **arguments)
        if not isinstance(count, int | float | np.number | torch.SymInt):
            raise InvalidTypeError(f"The `flops` of {self._op.__name__} must give a number, not {count!r}.")
        return count if isinstance(count, torch.SymInt) else int(count)

    def _real(self, *operands: Any) -> Any:
        # A compiled backward pass has no context of its own, so it follows its forward pass's latest run.
        self._choice = self._forward._choice if self._forward else chosen.get()
        with choosing(self._choice), torch._C._DisableAutocast():
            arguments = self._arguments(operands, are_real=True)
            return self._returned(self._op._function(**arguments), arguments, operands)

    def _fake(self, *operands: Any) -> Any:
        arguments = self._arguments(operands, are_real=False)
        return self._returned(_without_launches(self._op, arguments), arguments, operands)

    def _arguments(self, operands: Sequence[Any], *, are_real: bool) -> dict[str, Any]:
        values = list(operands[: len(operands) - len(self.boxes)])
        for number, example in zip(self.boxes, operands[len(values) :], strict=True):
            values[number] = values[number].item() if are_real else example
        arguments = as_views(filled(self._template, values), self._op._mutates)
        return (
            mapped(lambda leaf: leaf.thawed() if type(leaf) is Frozen else leaf, arguments)
            if self._thaws
            else arguments
        )

    def _with_autograd(self, *operands: Any) -> Any:
        def below() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.operator(*operands)

        if not needs_gradient([each for each in operands if isinstance(each, Tensor)]):
            return below()
        arguments = self._arguments(operands, are_real=False)
        template, tensors = emptied(arguments)
        traced = self if any(is_fake(tensor) or tensor.is_meta for tensor in tensors) else None
        result = recorded(self._op, arguments, template, tensors, lambda **_: self.result(below(), arguments), traced)
        return emptied(result)[1]

    def _returned(self, result: Any, arguments: dict[str, Any], operands: Sequence[Any]) -> Any:
        template, tensors = emptied(result, is_result)
        written = self._written(arguments)
        sources = [next((i for i, each in enumerate(written) if each is tensor), None) for tensor in tensors]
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
