"""Sets a launch's memory up, and runs it in each of its schedules."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from tilewright.errors import Error, ResourceError, add_hint
from tilewright.ir.grid import Grid
from tilewright.ir.program import Program
from tilewright.isa.counters import COUNTER_BYTES
from tilewright.isa.machine import Array
from tilewright.isa.resources import NO_ARGUMENT, Argument, Parameter, TensorArgument
from tilewright.isa.timeline import LOG_BYTES
from tilewright.simulator.code import Code
from tilewright.simulator.memory import GlobalMemory, bytes_at
from tilewright.simulator.progress import Progress
from tilewright.simulator.run import LineProfile, Run
from tilewright.simulator.scheduler import run_clusters
from tilewright.simulator.schedules import Schedule
from tilewright.simulator.state import Device
from tilewright.simulator.turns import own_rank


def simulate_launch(run: Run, code: Code, names: list[str], arguments: list[Argument], grid: Grid) -> Array:
    """The first schedule gives the results, the output, the counts and a timeline's logs, which this returns."""
    _check_size(run, code.program, arguments, grid)
    tensors = {number: each for number, each in enumerate(arguments) if isinstance(each, TensorArgument)}
    first, *others = run._seeds
    if not (others and code.has_choices and run._check) or any(tensor.peers for tensor in tensors.values()):
        return _run_once(run, code, names, arguments, grid, first, is_replay=False)
    written = [bytes_at(*tensors[number].span) for number in code.written_tensors]
    given = [data.copy() for data in written]
    logs = _run_once(run, code, names, arguments, grid, first, is_replay=False)
    results = [data.copy() for data in written]
    uncounted = replace(run, instructions=Counter(), _profile=defaultdict(LineProfile))
    for seed in others:
        for data, before in zip(written, given, strict=True):
            data[:] = before
        _run_once(uncounted, code, names, arguments, grid, seed, is_replay=True)
    for data, result in zip(written, results, strict=True):
        data[:] = result
    return logs


def _run_once(
    run: Run, code: Code, names: list[str], arguments: list[Argument], grid: Grid, seed: int, *, is_replay: bool
) -> Array:
    program, tensors = code.program, {n: each for n, each in enumerate(arguments) if isinstance(each, TensorArgument)}
    fabric = run._fabric if any(tensor.peers for tensor in tensors.values()) else None
    memory, mapped = GlobalMemory(fabric.regions if fabric else {}), list(arguments)
    own = {number: tensor for number, tensor in tensors.items() if not tensor.peers}
    for number, address in memory.map(own, names, code.written_tensors if run._check else set()).items():
        mapped[number] = replace(own[number], address=address)
    for number in tensors.keys() - own.keys() if fabric else ():
        assert fabric
        mapped[number] = fabric.mapped(names[number], tensors[number])
    parameters = _own_parameters(run, code, arguments, memory)
    logs = np.zeros(LOG_BYTES * len(program.roles) * (program.profiled_block is not None), np.uint8)
    parameters |= {each: memory.add("the timeline", logs) for each in code.parameters if each.kind == "timeline"}
    for each in (parameter for parameter in code.parameters if parameter.argument != NO_ARGUMENT):
        parameters[each] = mapped[each.argument] if each.kind == "map" else each.value(mapped)
    device = Device(run, code, grid, memory, parameters, Schedule(seed), is_replay)
    if fabric and (rank := own_rank.get()) is not None:
        device = replace(device, history=fabric.history, fabric=fabric, rank=rank, inherited=fabric.known_to(rank))
    progress = Progress(program.name, prod(grid))
    try:
        with np.errstate(all="ignore"):
            run_clusters(device, progress)
    except Error as error:
        if is_replay:
            add_hint(
                error,
                f"It takes another order of blocks and warps than the first. tw.simulate(seed={seed}) repeats it.",
            )
        raise
    finally:
        progress.clear()
        device.count_stretches()
    return logs


def _own_parameters(run: Run, code: Code, arguments: list[Argument], memory: GlobalMemory) -> dict[Parameter, Any]:
    """The launch's counters. A wait's report and time limit are not needed here."""
    if not (program := code.program).counters:
        return {}
    *starts, count = accumulate(program.sizes.checked_counts(arguments)[1], initial=0)
    if count > run._size_limit:
        raise _too_large(run, program, count, "counters")
    address = memory.allocate("the counters", count * COUNTER_BYTES, is_checked=run._check)
    own = (parameter for parameter in code.parameters if parameter.argument == NO_ARGUMENT)
    return {each: address + starts[each.axis] * COUNTER_BYTES if each.kind == "counters" else 0 for each in own}


def _check_size(run: Run, program: Program, arguments: list[Argument], grid: Grid) -> None:
    elements = sum(prod(argument.shape) for argument in arguments if isinstance(argument, TensorArgument))
    for size, what in ((elements, "elements in its tensors"), (prod(grid) * program.threads, "threads")):
        if size > run._size_limit:
            raise _too_large(run, program, size, what)


def _too_large(run: Run, program: Program, size: int, what: str) -> ResourceError:
    return ResourceError(
        f"This call of {program.name} has {size:,} {what}; the simulator's limit is {run._size_limit:,}.",
        "Try a smaller case, or raise the limit with tw.simulate(..., size_limit=).",
    )
