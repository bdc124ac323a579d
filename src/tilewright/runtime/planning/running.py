"""Runs an op's call by its plan.

The planner runs on symbols (`tilewright.symbols`), so one run serves all later calls for which it would decide alike.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.caches import BoundedCache
from tilewright.cuda.driver import context_key
from tilewright.errors import InvalidTypeError
from tilewright.isa.resources import TensorArgument
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import arrays
from tilewright.runtime.calls import NUMBERS, with_sizes_from
from tilewright.runtime.dlpack import Borrowed
from tilewright.runtime.kernel import REMEMBERED_SHAPES
from tilewright.runtime.places import Place, Rehearsal, chosen, place_for
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.readers import Reader, reader_for
from tilewright.runtime.replays import Call, Exit, Replays, Script
from tilewright.runtime.state.snapshot import Snapshot
from tilewright.runtime.symmetric import Symmetric
from tilewright.simulator.run import Run


def _place_of(op: str, given: dict[str, Any]) -> tuple[Place, dict[str, TensorArgument]]:
    """Checks that a call's arrays go together, and describes them."""
    if not given:
        raise InvalidTypeError(f"{op} takes arrays, and was given none.")
    if symmetric := [name for name, array in given.items() if isinstance(array, Symmetric)]:
        raise InvalidTypeError(
            f"{op} takes ordinary tensors, and `{symmetric[0]}` has a copy on each rank.", "Pass its .local."
        )
    described = {name: arrays.describe(array, name) for name, array in given.items()}
    arrays.check_one_library(op, given.values())
    first, device = next(iter(given.values())), next(iter(described.values())).device
    stream = first.stream if isinstance(first, Borrowed) else arrays.current_stream(device)
    place = place_for({name: each.device for name, each in described.items()}, stream)
    return place, {name: each.tensor for name, each in described.items()}


def _record(
    op: str,
    planner: Callable[..., None],
    given: dict[str, Any],
    constants: Any,
    held: Sequence[Any],
    script: Script,
) -> None:
    names = [name for name, each in given.items() if not (each is None or isinstance(each, NUMBERS))]
    place, tensors = _place_of(op, dict(zip(names, held, strict=True)))
    left, numbers = iter(script.inputs), {}
    for name, each in given.items():
        if name in tensors:
            tensors[name] = with_sizes_from(tensors[name], left)
            arrays.check_limits(tensors[name].shape, name)
        elif each is not None:
            numbers[name] = next(left)

    plan = Plan(place, tensors, script)
    planner(plan, given | numbers | plan.views, *_with_numbers_from(constants, left))
    plan.finish(script, held[0])


def _is_input(constant: object) -> bool:
    return type(constant) in (int, float) or isinstance(constant, np.number)


def _with_numbers_from(constant: Any, numbers: Iterator[Any]) -> Any:
    if type(constant) is tuple:
        return tuple(_with_numbers_from(part, numbers) for part in constant)
    return next(numbers) if _is_input(constant) else constant


def _kind_of(constant: Any, numbers: list[Any], functions: list[Any]) -> Any:
    """Its numbers are inputs. A user's function counts by what it reads now, and a key must not keep it alive."""
    if (kind := type(constant)) is tuple:
        return tuple([_kind_of(part, numbers, functions) for part in constant])
    if _is_input(constant):
        numbers.append(constant)
        return kind
    if callable(constant) and not isinstance(constant, type) and not (state := Snapshot([constant])).is_fixed:
        functions.append(constant)
        return state.key
    return kind, constant


class _Calls:
    """Those of one planner whose constants differ only in their numbers."""

    def __init__(self) -> None:
        self.by_kinds: BoundedCache[tuple[Replays, Reader | None]] = BoundedCache(_MOST_KINDS)
        self.readers: tuple[Reader, ...] = ()


_MOST_KINDS, _MOST_READERS = 256, 16
_choice = chosen.get
_plans: BoundedCache[tuple[_Calls, list[Any]]] = BoundedCache(REMEMBERED_SHAPES)  # with the constants' numbers


def _calls_like(key: tuple[Any, ...]) -> tuple[_Calls, list[Any]]:
    (*others, constants), numbers, functions, choice = key, list[Any](), list[Any](), chosen.get()
    # A simulated plan keeps its run and its programs alive.
    known = choice._plans if isinstance(choice, Run | Rehearsal) else _plans
    try:
        general = *others, getattr(choice, "_timeline", None), _kind_of(constants, numbers, functions)
        calls = (known.get(general) or (_Calls(),))[0]
    except TypeError:  # the planner will name what cannot be hashed
        return _Calls(), numbers
    known[general] = calls, []
    if not functions and known is _plans:
        known[key] = calls, numbers
    return calls, numbers


def _holds(key: object, constant: object) -> bool:
    return key is constant or (type(key) is tuple and any(_holds(part, constant) for part in key))


def forget_plans_with(constant: object) -> None:
    """So that neither it nor the memory that those plans keep outlives its use."""
    for key in [*_plans]:
        if _holds(key, constant):
            _plans.pop(key, None)


def run_planned(op: str, planner: Callable[..., None], given: dict[str, Any], *constants: Hashable) -> list[Any]:
    """Runs what `planner(plan, views, *constants)` plans, and gives the results.

    `given` has arrays, numbers and None by name. `views` is the same with a `View` for each array.
    """
    try:
        calls, numbers = _plans[key := (planner, _choice(), constants)]
        is_exact = False
    except (KeyError, TypeError):
        (calls, numbers), is_exact = _calls_like(key), True
    for read in calls.readers:
        if type(results := read(given, numbers)) is list:
            return results
    if not is_exact:  # those were for equal constants, but 1, 1.0 and True are not recorded alike
        calls, numbers = _calls_like(key)
    kinds, call = _described(given, numbers)
    if not (known := calls.by_kinds.get(kinds)):
        # In the simulator every size is a symbol, so that tests try those.
        replays = Replays(has_constants=not isinstance(key[1], Run))
        known = calls.by_kinds[kinds] = replays, reader_for(given, call, replays)
    replays, reader = known
    if reader and reader not in calls.readers:
        calls.readers = *calls.readers[1 - _MOST_READERS :], reader
    if type(results := replays.first(*call)) is Exit:
        results = replays.run_recorded(results, partial(_record, op, planner, given, constants, call[1]), *call)
    return results  # type: ignore[no-any-return]


def _described(given: dict[str, Any], numbers: list[Any]) -> tuple[Hashable, Call]:
    """What a call's plans hold for, and what they take."""
    kinds, inputs, held, addresses, device = list[Any](), list[Any](), [], [], None
    for name, each in given.items():
        kinds.append(type(each))
        if isinstance(each, NUMBERS):
            inputs.append(each)
        elif each is not None:
            held.append(array := arrays.held(each, name))
            tensor, device = arrays.describe(array, name)
            addresses.append(tensor.address)
            inputs += tensor.shape + tensor.strides
            kinds.append((len(tensor.shape), tensor.dtype, tensor.address % CHUNK, device))
    stream = held[0].stream if held and type(held[0]) is Borrowed else arrays.current_stream(device)
    return (*kinds, None if device is None else context_key(stream)), ((*inputs, *numbers), held, addresses, stream)
