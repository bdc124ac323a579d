"""One variant of a kernel: what it is traced for, its program, and its launch once that is prepared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.caches import cached_property
from tilewright.cuda.launch import Launch, Launcher
from tilewright.errors import InvalidTypeError
from tilewright.ir.launch_facts import LaunchFacts
from tilewright.ir.program import Overlaps, Program
from tilewright.isa.resources import Argument, TensorArgument
from tilewright.language.tracing import ArgumentType
from tilewright.runtime import arrays
from tilewright.runtime.nesting import Nesting
from tilewright.runtime.options import Shape, grid_for
from tilewright.runtime.timeline.events import KernelTimeline, read_logs
from tilewright.runtime.timeline.recording import Timeline
from tilewright.simulator.code import Code, flatten
from tilewright.simulator.launch import simulate_launch
from tilewright.simulator.run import Run
from tilewright.simulator.scheduler import resident_clusters
from tilewright.targets import Target


class Variant(NamedTuple):
    target: Target
    shape: Shape
    nesting: Nesting
    overlaps: Overlaps
    profiled_block: int | None
    types: tuple[ArgumentType, ...]  # of the arguments' leaves
    constants: dict[str, Any]


@dataclass
class Specialisation:
    program: Program
    names: tuple[str, ...]  # of the arguments' leaves

    @cached_property
    def code(self) -> Code:
        return Code(self.program, flatten(self.program))

    @cached_property
    def facts(self) -> LaunchFacts:
        return LaunchFacts.of(self.program)


class Prepared(NamedTuple):
    """A launch, but for the stream and its tensors' addresses, depth first. Those must be as aligned as before."""

    at: Callable[[Sequence[int], int], Launch | None]  # none for an empty grid
    written: list[int]  # the numbers of the leaves that it writes to
    resident_clusters: int  # how many run at once

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        if launch := self.at(addresses, stream):
            launch.function(*launch.numbers)


def type_of(argument: Argument) -> ArgumentType:
    if isinstance(argument, TensorArgument):
        return arrays.type_of(argument)
    if isinstance(argument, np.generic):
        return dtypes.as_dtype(argument.dtype)
    return None if argument is None else dtypes.of_number(argument)


def moved_to(arguments: list[Argument], addresses: Sequence[int]) -> list[Argument]:
    moved = iter(addresses)
    return [replace(each, address=next(moved)) if isinstance(each, TensorArgument) else each for each in arguments]


def _counts(facts: LaunchFacts, arguments: list[Argument]) -> tuple[list[int], list[int]]:
    """Of the tasks and the counters, after the checks that depend on sizes."""
    for number, line in facts.only_tested.items():
        if isinstance(tensor := arguments[number], TensorArgument) and all(size == 1 for size in tensor.shape):
            raise InvalidTypeError(
                "A tensor is always true, and the kernel never reads this one's only element.",
                "Index it to read the element, or ask whether it `is not None`.",
                line,
            )
    return facts.sizes.checked_counts(arguments)


def on_gpu(
    launcher: Launcher, arguments: list[Argument], grid: object, starts_early: bool, is_current: bool
) -> Prepared:
    facts, resident = launcher.kernel.facts, launcher.kernel.resident_clusters
    tasks, counters = _counts(facts, arguments)
    blocks = grid_for(facts, tasks, grid, resident)
    is_empty = grid is not None and 0 in blocks

    def at(addresses: Sequence[int], stream: int) -> Launch | None:
        moved = moved_to(arguments, addresses)
        return None if is_empty else launcher.launch(moved, blocks, counters, stream, starts_early, is_current)

    return Prepared(at, facts.written, resident)


def in_simulator(
    run: Run, known: Specialisation, arguments: list[Argument], grid: object, timeline: Timeline | None
) -> Prepared:
    resident = resident_clusters(run, known.program)
    blocks = grid_for(known.facts, _counts(known.facts, arguments)[0], grid, resident)
    kinds = [
        (len(each.shape), each.dtype, each.peers) if isinstance(each, TensorArgument) else None for each in arguments
    ]

    def at(addresses: Sequence[int], stream: int) -> Launch:
        numbers: list[Any] = [*blocks]
        for each in moved_to(arguments, addresses):
            numbers += (each.address, *each.shape, *each.strides) if isinstance(each, TensorArgument) else (each,)
        return Launch(partial(_simulate, run, known, timeline, kinds), numbers)

    return Prepared(at, known.facts.written, resident)


def _simulate(run: Run, known: Specialisation, timeline: Timeline | None, kinds: list[Any], *numbers: Any) -> None:
    left, arguments = iter(numbers[3:]), list[Argument]()
    for kind in kinds:
        argument = next(left)
        if kind:
            rank, dtype, peers = kind
            shape, strides = (tuple(next(left) for _ in range(rank)) for _ in range(2))
            argument = TensorArgument(argument, shape, strides, dtype, peers=peers)
        arguments.append(argument)
    logs = simulate_launch(run, known.code, list(known.names), arguments, (numbers[0], numbers[1], numbers[2]))
    if timeline:
        timeline._readers[known.program] = timeline_reader(known.program, lambda: (logs, None))


def timeline_reader(program: Program, take: Callable[[], tuple[Any, float | None]]) -> Callable[[], KernelTimeline]:
    return lambda: read_logs(program.name, list(program.roles), program.sites, *take())
