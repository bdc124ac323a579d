"""Runs a launch. Warps step together, and split where they diverge or must wait."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np

from tilewright.errors import DeadlockError, Error, SimulationError
from tilewright.ir.grid import Grid
from tilewright.ir.program import Program
from tilewright.isa.machine import Array, Unit
from tilewright.isa.mbarrier import WaitPhase
from tilewright.isa.resources import Argument, TensorArgument
from tilewright.layouts.thread import WARP
from tilewright.simulator.code import Step
from tilewright.simulator.lanes import Lanes, finish
from tilewright.simulator.memory import GlobalMemory
from tilewright.simulator.run import Run
from tilewright.simulator.state import Block, Cluster, Device

_TURN = 16  # loop iterations before others get to run, so that a spin lets its partner through


def resident_clusters(run: Run, program: Program) -> int:
    return max(run.sms * program.blocks_per_sm // program.cluster_size, 1)


def simulate_launch(
    run: Run, program: Program, steps: list[Step], names: list[str], arguments: list[Argument], grid: Grid
) -> None:
    memory = GlobalMemory()
    mapped = [
        replace(argument, address=memory.map(name, argument)) if isinstance(argument, TensorArgument) else argument
        for name, argument in zip(names, arguments, strict=True)
    ]
    parameters = {p: mapped[p.argument] if p.kind == "map" else p.value(mapped) for p in program.parameters()}
    device = Device(run, program, steps, grid, memory, parameters)
    counts = [blocks // side for blocks, side in zip(grid, (*program.cluster, 1), strict=True)]
    waiting = (Cluster(device, (x, y, z)) for z, y, x in product(*map(range, counts[::-1])))
    running: list[Cluster] = []
    with np.errstate(all="ignore"):
        while running := running + list(islice(waiting, resident_clusters(run, program) - len(running))):
            blocks = [block for cluster in running for block in cluster.blocks]
            moved = [_take_turn(block) or _land_a_load(block) for block in blocks]
            if device.idle_iterations >= _TURN:
                moved += [_land_a_load(block) for block in blocks]
            if not any(moved):
                raise _deadlock(blocks, "no warp can go on", next(waiting, None) is not None)
            if device.idle_iterations > run.spin_limit:
                reason = f"{run.spin_limit:,} loop iterations have changed no memory (spin_limit= allows more)"
                raise _deadlock(blocks, reason, next(waiting, None) is not None)
            running = [cluster for cluster in running if not _retire_if_done(cluster)]


def _land_a_load(block: Block) -> bool:
    loads = block.units[Unit.TMA_LOAD].operations
    if not loads:
        return False
    finish(block, loads.pop(0))
    return True


def _retire_if_done(cluster: Cluster) -> bool:
    if not all(block.exited.all() for block in cluster.blocks):
        return False
    for block in cluster.blocks:
        for unit in (Unit.TMA_LOAD, Unit.TMA_STORE):
            for operation in block.units[unit].operations:
                raise SimulationError(
                    f"{block} exits before this {unit.value} is waited for.", line=operation.step.line
                )
    return True


def _groups(block: Block) -> Iterator[int]:
    """The steps at which some warp is ready to go on: a warp runs its lowest lanes first."""
    lowest = set(block.counters.reshape(-1, WARP).min(axis=1).tolist())
    return iter(sorted(lowest - {len(block.device.steps) - 1}))


def _take_turn(block: Block) -> bool:
    moved = False
    for counter in _groups(block):
        by_warp = block.counters.reshape(-1, WARP)
        chosen = (by_warp == counter) & (by_warp.min(axis=1, keepdims=True) == counter)
        if chosen.any():
            moved |= _advance(block, chosen, counter)
    return moved


def _advance(block: Block, chosen: Array, counter: int) -> bool:
    """Runs these lanes until they part, must wait, meet other lanes, or have had their turn."""
    lanes, by_warp = Lanes(block, np.flatnonzero(chosen)), block.counters.reshape(-1, WARP)
    steps, counts = block.device.steps, block.device.run.instructions
    # Lanes of the same warps that went ahead wait there, and must not be passed.
    rejoin = int(by_warp[~chosen & chosen.any(axis=1, keepdims=True)].min(initial=len(steps) - 1))
    others = set(by_warp[~chosen].tolist())
    converged, moved, iterations = len(lanes.threads) == lanes.warps * WARP, False, 0
    step = steps[counter]
    try:
        while counter < rejoin and iterations < _TURN and not (moved and counter in others):
            step = steps[counter]
            inputs = [lanes.read(access) for access in step.inputs]
            if step.kind == "execute":
                if step.traits.collective and not converged:
                    raise _diverged(lanes, step)
                if step.opcode:
                    counts[step.opcode] += lanes.warps * step.repeat
                if step.traits.unit:
                    block.units[step.traits.unit].issue(step, lanes.threads, inputs)
                else:
                    lanes.perform(step, inputs)
                counter += 1
            elif step.kind == "jump":
                iterations += step.target <= counter
                counter = step.target
            else:
                holds = step.kind == "hold"
                stays = step.instruction.held(lanes, *inputs) if holds else ~inputs[0][:, 0]
                elsewhere, staying = counter if holds else step.target, np.count_nonzero(stays)
                if 0 < staying < len(stays):
                    block.counters[lanes.threads] = np.where(stays, elsewhere, counter + 1)
                    return True
                if staying and holds:
                    break
                counter = elsewhere if staying else counter + 1
            moved = True
    except Error as error:
        error.line = error.line or step.line
        raise
    finally:
        block.device.idle_iterations += iterations
    block.counters[lanes.threads] = counter
    return moved


def _diverged(lanes: Lanes, step: Step) -> SimulationError:
    present = np.bincount(lanes.threads // WARP)
    warp = int(np.flatnonzero(present % WARP)[0])
    return SimulationError(
        f"{step.opcode} needs all {WARP} lanes, but only {present[warp]} of warp {warp} in {lanes.block} are here.",
        "Tile operations and syncs cannot stand under a condition that differs within a warp.",
    )


def _deadlock(blocks: list[Block], reason: str, some_not_started: bool) -> DeadlockError:
    rows, lines = [], []
    for block in blocks:
        lowest = block.counters.reshape(-1, WARP).min(axis=1)
        for counter in _groups(block):
            step, warps = block.device.steps[counter], np.flatnonzero(lowest == counter)
            doing = f"waiting in {step.opcode}" if step.kind == "hold" else "looping"
            if isinstance(step.instruction, WaitPhase):
                lanes = Lanes(block, np.flatnonzero(block.counters == counter))
                doing = f"waiting for a barrier whose {lanes.mbarrier(int(lanes.read(step.inputs[0])[0, 0]))}"
            rows.append(f"{block}, warps {warps.tolist()}: {doing}" + (f", at {step.line}" if step.line else ""))
            lines.append(step.line)
    if some_not_started:
        rows.append("Other blocks cannot start until these end: only as many run at once as the SMs hold.")
    program = blocks[0].device.program
    return DeadlockError(f"{program.name} is deadlocked: {reason}.", "\n".join(rows), next(filter(None, lines), None))
