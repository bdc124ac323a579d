"""Arguments and results that hold their tensors in tuples, lists, dicts and namespaces.

torch's pytrees do the same, but take several times as long as a launch.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import InvalidTypeError

HOLE = object()
CONTAINERS = (tuple, list, dict, SimpleNamespace)
NEVER_TENSORS = frozenset((NoneType, bool, int, float, str, torch.dtype, FunctionType))
ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_CONSTANTS = NEVER_TENSORS - {FunctionType}
_NEVER_FUNCTIONS = _CONSTANTS | {object}


def sequence(kind: Any, parts: list[Any]) -> Any:
    if hasattr(kind, "_fields"):
        return kind._make(parts)
    return parts if issubclass(kind, list) else tuple(parts)


def mapped(change: Callable[[Any], Any], value: Any, kept: Container[type] = ()) -> Any:
    """The same structure, with each leaf changed. It may pass over leaves of the types in `kept`."""
    if not isinstance(value, CONTAINERS):
        return change(value)
    if isinstance(value, dict):
        return {name: part if type(part) in kept else mapped(change, part, kept) for name, part in value.items()}
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**mapped(change, vars(value), kept))
    return sequence(type(value), [mapped(change, part, kept) for part in value]) if value else value


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def is_function(leaf: Any) -> bool:
    return callable(leaf) and not isinstance(leaf, type)


def functions_in(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value, _NEVER_FUNCTIONS)
    return list(filter(is_function, found))


def emptied(value: Any, is_taken: Callable[[Any], bool] | None = None) -> tuple[Any, list[Any]]:
    """The structure with holes in place of its tensors, or of the leaves that `is_taken` picks; and those."""
    taken = []

    def take(leaf: Any) -> Any:
        if not (is_taken(leaf) if is_taken else isinstance(leaf, Tensor)):
            return leaf
        taken.append(leaf)
        return HOLE

    return mapped(take, value, () if is_taken else NEVER_TENSORS), taken


def emptied_parts(parts: Iterable[Any], tensors: list[Tensor], unusual: list[Any]) -> tuple[Any, ...]:
    """`emptied` for each, but quicker. All but constants, tuples and tensors with data are noted in `unusual`."""
    template = []
    for part in parts:
        kind = type(part)
        if kind in _CONSTANTS:
            template.append(part)
        elif kind in ORDINARY and not part.is_meta:
            template.append(HOLE)
            tensors.append(part)
        elif kind is tuple:
            template.append(part if _CONSTANTS.issuperset(map(type, part)) else emptied_parts(part, tensors, unusual))
        else:
            unusual.append(part)
            holes, taken = emptied(part)
            template.append(holes)
            tensors += taken
    return tuple(template)


def filled(template: Any, values: Iterable[Any]) -> Any:
    return _filled(template, iter(values))


def _filled(template: Any, remaining: Iterator[Any]) -> Any:
    if template is HOLE:
        return next(remaining)
    if type(template) is tuple:
        return tuple([part if type(part) in NEVER_TENSORS else _filled(part, remaining) for part in template])
    return mapped(lambda leaf: next(remaining) if leaf is HOLE else leaf, template, NEVER_TENSORS)


def is_result(leaf: Any) -> bool:
    """Whether a part of an op's result is a tensor, as opposed to None."""
    if leaf is not None and not isinstance(leaf, Tensor):
        raise InvalidTypeError(f"An op gives tensors or None, or tuples or dicts of them, not {type(leaf).__name__}.")
    return leaf is not None
