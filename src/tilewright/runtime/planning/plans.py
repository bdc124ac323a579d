"""Plans: an op's planner checks a call, and says what to allocate and launch.

It runs on symbols (`tilewright.symbols`), so one run serves all later calls for which it would decide alike.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.caches import BoundedCache
from tilewright.cuda.driver import Device, context_key
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError
from tilewright.ir.program import Program
from tilewright.isa.resources import TensorArgument
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import arrays
from tilewright.runtime.arrays import LARGEST_OFFSET
from tilewright.runtime.builds import background
from tilewright.runtime.builds.background import Awaited, Jobs
from tilewright.runtime.calls import NUMBERS, with_sizes_from
from tilewright.runtime.dlpack import Borrowed
from tilewright.runtime.kernel import REMEMBERED_SHAPES, Kernel
from tilewright.runtime.nesting import flattened
from tilewright.runtime.options import compiled_keywords
from tilewright.runtime.places import Place, Rehearsal, chosen, place_for
from tilewright.runtime.planning.allocation import Allocation
from tilewright.runtime.replays import Exit, Replays, Script
from tilewright.runtime.state.snapshot import Snapshot
from tilewright.runtime.symmetric import Symmetric
from tilewright.runtime.variants import Prepared
from tilewright.simulator.run import Run
from tilewright.symbols import fixed


@dataclass(frozen=True)
class View(TensorArgument):
    """A view of the plan's array number `slot`: the given ones come first, then those that it allocates.

    Its address counts from the 16-byte boundary at or before that array's own.
    """

    slot: int


class Plan:
    """A planner gets one, with views of the call's arrays, and says what to allocate and launch."""

    def __init__(self, place: Place, given: dict[str, TensorArgument], script: Script | None = None) -> None:
        """Without a `script` that is being recorded, it only prepares the launches."""
        self.place, self._script = place, script
        self.views = {
            name: View(tensor.address % CHUNK, tensor.shape, tensor.strides, tensor.dtype, slot)
            for slot, (name, tensor) in enumerate(given.items())
        }
        self._made: list[Allocation | Symmetric] = []
        self._launches: list[tuple[Prepared, list[Any]]] = []  # each with its arguments' leaves
        self._missing: dict[Any, Any] | None = None  # while launches are only asked for their builds

    def scratch(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """New memory that holds garbage. It is the caller's library's, so it is safe on any stream and in a graph.

        `order` lists the axes from the outermost in memory to the contiguous one.
        """
        return self._allocated(Allocation.dense(shape, dtype, order, is_result=False))

    def result(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """As `scratch`, but the call returns it."""
        return self._allocated(Allocation.dense(shape, dtype, order, is_result=True))

    def _allocated(self, new: Allocation) -> View:
        arrays.check_limits(new.shape, "result" if new.is_result else "scratch")
        self._made.append(new)
        return View(0, new.shape, new.strides, new.dtype, len(self.views) + len(self._made) - 1)

    def kept(self, memory: Symmetric) -> View:
        """Memory that outlasts the call, and is the same in each."""
        tensor, slot = arrays.describe(memory, "memory").tensor, len(self.views) + len(self._made)
        self._made.append(memory)
        return View(tensor.address % CHUNK, tensor.shape, tensor.strides, tensor.dtype, slot, peers=tensor.peers)

    def launch(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> None:
        if self._missing is None:
            leaves: list[Any] = []
            flattened(arguments, leaves)
            self._launches.append((kernel._prepare(arguments, self.place, **_constants_fixed(keywords)), leaves))
        elif isinstance(self.place.machine, Device):
            variant, _ = kernel._variant(arguments, self.place.target, compiled_keywords(_constants_fixed(keywords)))
            self._missing |= kernel._missing(variant, self.place.machine)

    @property
    def sizes_vary(self) -> bool:
        """Whether the op has been called with other sizes too, or is being built for all."""
        return bool(self.place.rehearsal or (self._script and self._script.sizes_vary))

    def expect(self, *others: Callable[[], object]) -> None:
        """Has other processes build the kernels that these would launch, since calls of other sizes will need them."""
        if self.place.rehearsal:
            self.place.rehearsal.builds.update(self._builds_for(*others))
        elif jobs := background.most_jobs() and self._builds_for(*others):
            background.submit(jobs)

    def prefer(self, best: Callable[[], object], stand_in: Callable[[], object]) -> None:
        """Plans `best()`; or, while other processes build its kernels, `stand_in()`, which gives the same bits.

        The stand-in itself is built only for an op that has been called with several sizes.
        """
        script, device = self._script, self.place.machine
        if self.place.rehearsal:
            self.expect(stand_in)
        elif jobs := background.most_jobs() and self._builds_for(best):
            assert script
            assert isinstance(device, Device)
            if self.sizes_vary or not self._builds_for(stand_in):
                best = best if script.asks(Awaited(jobs, device).are_due) else stand_in
        best()

    def _builds_for(self, *planners: Callable[[], object]) -> Jobs:
        if not self._script or not isinstance(self.place.machine, Device):
            return {}
        made, self._missing = len(self._made), {}
        with self._script.paused():
            for planner in planners:
                planner()
        del self._made[made:]
        jobs, self._missing = self._missing, None
        return jobs

    def program(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Program:
        """What `launch` would run."""
        return kernel._program(arguments, self.place.target, **_constants_fixed(keywords))

    def resident_clusters(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> int:
        """How many of that launch's would run at once."""
        return kernel._prepare(arguments, self.place, **_constants_fixed(keywords)).resident_clusters

    def finish(self, script: Script, first: Any) -> None:
        """The statements that allocate, launch and give the results. `first` is the call's first array."""
        names, results, stream = list(self.views), [], script.variable("stream")
        starts = [script.define(0, f"addresses[{view.slot}]") - view.address for view in self.views.values()]
        for slot, made in enumerate(self._made, len(names)):
            if isinstance(made, Symmetric):
                script.names.of_constant(made)  # which keeps it
                starts.append(arrays.describe(made, "memory").tensor.address // CHUNK * CHUNK)
                continue
            made.state(script, f"array{slot}", first)
            starts.append(script.variable(f"array{slot}_address"))
            results += [f"array{slot}{'.returned()' * isinstance(first, Borrowed)}"] * made.is_result
        launches = [
            prepared.at([starts[leaf.slot] + leaf.address for leaf in leaves if isinstance(leaf, View)], stream)
            for prepared, leaves in self._launches
        ]
        for slot in {leaves[i].slot for prepared, leaves in self._launches for i in prepared.written}:
            if slot < len(names):
                script.call(arrays.note_write, [script.variable(f"held[{slot}]"), names[slot]])
        for launch in filter(None, launches):
            script.call(*launch)
        if isinstance(first, Borrowed):
            script.state("held[0].hand_back()")
        script.state(f"return [{', '.join(results)}]")


def _constants_fixed(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value if name == "grid" else fixed(value) for name, value in keywords.items()}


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
    held: list[Any],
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


def _with_numbers_from(constant: Any, numbers: Iterator[Any]) -> Any:
    if type(constant) is tuple:
        return tuple(_with_numbers_from(part, numbers) for part in constant)
    return next(numbers) if type(constant) in _NUMBER_MARKS else constant


def _kind_of(constant: Any, numbers: list[Any], functions: list[Any]) -> Any:
    """Its numbers are inputs. A user's function counts by what it reads now, and a key must not keep it alive."""
    if (kind := type(constant)) is tuple:
        return tuple([_kind_of(part, numbers, functions) for part in constant])
    if kind in _NUMBER_MARKS:
        numbers.append(constant)
        return _NUMBER_MARKS[kind]
    if callable(constant) and not isinstance(constant, type) and not (state := Snapshot([constant])).is_fixed:
        functions.append(constant)
        return state.key
    return kind, constant


_NUMBER_MARKS = {int: object(), float: object()}
_plans: BoundedCache[tuple[Replays, list[Any]]] = BoundedCache(REMEMBERED_SHAPES)  # with the constants' numbers


def _replays_for(key: tuple[Any, ...]) -> tuple[Replays, list[Any]]:
    """The key starts with the constants, and where the call runs."""
    (constants, choice), numbers, functions = key[:2], list[Any](), list[Any]()
    # A simulated plan keeps its run and its programs alive. Its sizes are all symbols, so that tests try those.
    known = choice._plans if isinstance(choice, Run | Rehearsal) else _plans
    try:
        general = None, _kind_of(constants, numbers, functions), *key[1:]
        replays = (known.get(general) or (Replays(has_constants=not isinstance(choice, Run)),))[0]
    except TypeError:  # the planner will name what cannot be hashed
        return Replays(), numbers
    known[general] = replays, []
    if not functions and known is _plans:
        known[key] = replays, numbers
    return replays, numbers


def run_planned(op: str, planner: Callable[..., None], given: dict[str, Any], *constants: Hashable) -> list[Any]:
    """Runs what `planner(plan, views, *constants)` plans, and gives the results.

    `given` has arrays, numbers and None by name. `views` is the same with a `View` for each array.
    """
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    kinds: list[Any] = [constants, chosen.get(), planner]
    held: list[Any] = []
    addresses: list[int] = []
    inputs: list[Any] = []
    device = None
    for each in given.values():
        if each is None:
            kinds.append(None)
            continue
        if isinstance(each, tensor_type) and each.is_cuda:
            try:
                address, device, strides = each.data_ptr(), each.get_device(), each.stride()
            except RuntimeError:
                address = 0
            if address > LARGEST_OFFSET:
                held.append(each)
                addresses.append(address)
                inputs += each.shape
                inputs += strides
                kinds += len(strides), each.dtype, address & 15, device, each.is_neg()
                continue
        if isinstance(each, NUMBERS):
            kinds.append(type(each))
            inputs.append(each)
            continue
        name = next(name for name, other in given.items() if other is each)
        held.append(array := arrays.held(each, name))
        tensor, device = arrays.describe(array, name)
        addresses.append(tensor.address)
        inputs += tensor.shape + tensor.strides
        kinds += len(tensor.shape), type(each), tensor.dtype, tensor.address & 15, device
    stream = held[0].stream if held and type(held[0]) is Borrowed else arrays.current_stream(device)
    kinds.append(None if device is None else context_key(stream))
    try:
        replays, numbers = _plans[key := tuple(kinds)]
    except (KeyError, TypeError):
        replays, numbers = _replays_for(key)
    inputs += numbers
    results = replays.first(inputs, held, addresses, stream)
    if type(results) is Exit:
        record = partial(_record, op, planner, given, constants, held)
        results = replays.run_recorded(results, record, inputs, held, addresses, stream)
    return results  # type: ignore[no-any-return]
