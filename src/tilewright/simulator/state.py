"""What a simulated launch, its clusters and their blocks hold."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from tilewright.caches import BoundedCache
from tilewright.ir.grid import Grid
from tilewright.isa.machine import RANK_SHIFT, Array, Unit
from tilewright.isa.resources import Parameter
from tilewright.layouts.thread import WARP
from tilewright.simulator.barriers import HardwareBarriers, MBarrier
from tilewright.simulator.clocks import History, Knowledge
from tilewright.simulator.code import Code, Step, Stretch
from tilewright.simulator.crews import Crew
from tilewright.simulator.fabric import Fabric
from tilewright.simulator.garbage import Garbage
from tilewright.simulator.memory import GlobalMemory, Region, region_on_chip
from tilewright.simulator.mma_hazards import MmaHazards
from tilewright.simulator.ordering import Order
from tilewright.simulator.phases import Phases
from tilewright.simulator.registers import RegisterFile
from tilewright.simulator.run import LineProfile, Run
from tilewright.simulator.schedules import Schedule
from tilewright.simulator.spins import Spins
from tilewright.simulator.tensor_memory import TensorMemory
from tilewright.simulator.units import QUEUED_UNITS, Queue

_REMEMBERED_PLACES = 1024


@dataclass(eq=False)
class Device:
    run: Run
    code: Code
    grid: Grid
    memory: GlobalMemory
    parameters: dict[Parameter, Any]
    schedule: Schedule
    is_replay: bool = False
    history: History = field(default_factory=History)
    # If the launch has symmetric tensors: what joins the ranks, this one, and what it knows of their earlier launches.
    fabric: Fabric | None = None
    rank: int = 0
    inherited: Knowledge = field(default_factory=Knowledge)

    def __post_init__(self) -> None:
        self.program, self.steps = self.code.program, self.code.steps
        self.reading_warps = self.program.threads // WARP * self.code.reading_blocks * self.run._check
        counts = [blocks // side for blocks, side in zip(self.grid, (*self.program.cluster, 1), strict=True)]
        self.unstarted = ((x, y, z) for z, y, x in product(*map(range, counts[::-1])))  # clusters
        self.version = 0  # counts the changes to mbarriers, and to memory that a loop's exit may depend on
        self.signals = 0  # and those of them that atomics have made
        self.idle_iterations = self.idle_polls = 0  # of loops, since the last
        self.stretches_run: Counter[Stretch] = Counter()
        self.crews: BoundedCache[Crew] = BoundedCache(_REMEMBERED_PLACES)
        self.parts: BoundedCache[Any] = BoundedCache(_REMEMBERED_PLACES)
        self.conflicts: BoundedCache[int] = BoundedCache(_REMEMBERED_PLACES)
        self._profiles: dict[Step, LineProfile] = {}

    def note_change(self, step: Step | None = None) -> None:
        if self.fabric:
            self.fabric.changes += 1
        if step is None or not step.memories.isdisjoint(self.code.awaited):
            self.version += 1
            self.signals += bool(step and step.traits.ordering)
            self.idle_iterations = self.idle_polls = 0

    def profile_of(self, step: Step) -> LineProfile:
        if step not in self._profiles:
            self._profiles[step] = self.run._profile[str(step.line or self.program.line)]
        return self._profiles[step]

    def count_stretches(self) -> None:
        for stretch, warps in self.stretches_run.items():
            self.run.instructions.update({opcode: count * warps for opcode, count in stretch.opcodes.items()})


@dataclass(eq=False)
class Cluster:
    device: Device
    index: Grid
    blocks: list[Block] = field(default_factory=list)
    shared: dict[int, Region] = field(default_factory=dict)  # by rank
    mbarriers: dict[int, MBarrier] = field(default_factory=dict)  # by address

    def __post_init__(self) -> None:
        device, program = self.device, self.device.program
        warps, checks = program.threads // WARP, device.run._check
        for rank in range(program.cluster_size):
            self.blocks.append(Block(self, rank))
            self.shared[rank] = region_on_chip(
                "the block's shared memory", program.shared_bytes, rank, device.reading_warps
            )
        setting = warps, device.code.barriers, device.rank, device.inherited
        self.order = Order(device.history, list(map(str, self.blocks)), *setting) if checks else None
        self.phases = Phases(self.order) if self.order else None

    def dissolve(self) -> None:
        """Breaks its cycles, so that the next cluster gets its memory without waiting for the garbage collector."""
        for block in self.blocks:
            block.registers.unbind()
        self.blocks.clear()

    def release_if_all_arrived(self) -> None:
        if all((block.at_cluster_barrier | block.exited).all() for block in self.blocks):
            arrived = np.concatenate([block.at_cluster_barrier for block in self.blocks]).reshape(-1, WARP).any(axis=1)
            if self.order:
                self.order.meet(np.flatnonzero(arrived).tolist())
            for block in self.blocks:
                block.at_cluster_barrier[:] = False


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        program, grid = cluster.device.program, cluster.device.grid
        self.cluster, self.device, self.rank = cluster, cluster.device, rank
        self.counters = np.zeros(program.threads, np.int64)  # each thread's next step
        self.registers = RegisterFile(program.threads)
        self.garbage, self.spins = Garbage(program.threads), Spins(self.registers)
        # Lanes that wait while others of their warp run, and the warps in which that has let some go ahead.
        self.is_stalled, self.drifts = np.zeros(program.threads, bool), np.zeros(program.threads // WARP, bool)
        self.unwritten_stores = Queue(program.threads)  # by TMA, which have only read their sources
        self.barriers = HardwareBarriers(program.threads)
        self.at_cluster_barrier = np.zeros(program.threads, bool)
        self.is_spare = np.zeros(program.threads, bool)
        self.units = {unit: Queue(program.threads) for unit in QUEUED_UNITS}
        self.tensor_memory = TensorMemory(rank, self.device.reading_warps)
        self.hazards = MmaHazards(
            self.device.code.mma_registers if self.device.run._check else set(), self.units[Unit.WGMMA], program.threads
        )
        self.first_warp = rank * program.threads // WARP  # as the cluster numbers them
        self.specials = {"cluster_ctarank": rank}
        within, sides = (rank % program.cluster[0], rank // program.cluster[0], 0), (*program.cluster, 1)
        for i, axis in enumerate("xyz"):
            self.specials |= {
                f"ctaid.{axis}": cluster.index[i] * sides[i] + within[i],
                f"nctaid.{axis}": grid[i],
                f"clusterid.{axis}": cluster.index[i],
                f"nclusterid.{axis}": grid[i] // sides[i],
                f"cluster_ctaid.{axis}": within[i],
            }

    @property
    def exited(self) -> Array:
        return np.asarray(self.counters == len(self.device.steps) - 1)

    def crew_of(self, threads: Array) -> Crew:
        crews, key = self.device.crews, (self.rank, threads.tobytes())
        if (crew := crews.get(key)) is None:
            crew = crews[key] = Crew(self.first_warp, threads)
        return crew

    def meet(self, warps: Array) -> None:
        if self.cluster.order and len(warps):
            self.cluster.order.meet((self.first_warp + warps).tolist())

    def release_if_the_rest_have_exited(self) -> bool:
        warps = self.barriers.release_if_all_wait(~self.exited)
        if len(warps):
            self.meet(warps)
        return bool(len(warps))

    def ready_counters(self) -> Array:
        """Stalled lanes count as having exited."""
        if not np.count_nonzero(self.is_stalled):
            return self.counters
        return np.where(self.is_stalled, len(self.device.steps) - 1, self.counters)

    def stall(self, lanes: Array) -> None:
        self.is_stalled |= lanes.ravel()

    def may_try_others(self, warps: Array) -> None:
        """After some lanes of these warps have stalled. Where none is left to try, all will be tried again."""
        has_others = (~self.is_stalled & ~self.exited).reshape(-1, WARP).any(axis=1) & warps
        self.drifts |= has_others
        self.is_stalled.reshape(-1, WARP)[warps & ~has_others] = False

    def next_steps(self) -> list[int]:
        """Those at which some warp is ready to go on."""
        return sorted(set(self.ready_counters().reshape(-1, WARP).min(axis=1).tolist()) - {len(self.device.steps) - 1})

    @staticmethod
    def name_of(step: Step, address: int) -> str:
        for buffer in step.buffers:
            if 0 <= address % (1 << RANK_SHIFT) - buffer.offset < buffer.size:
                return f"shared tile `{buffer.name}`" if buffer.name else f"the shared tile of {buffer.line}"
        return "shared memory"

    def __str__(self) -> str:
        index = [self.specials[f"ctaid.{axis}"] for axis in "xyz"]
        of_rank = f" of rank {self.device.rank}" if self.device.fabric else ""
        return f"block {index[0] if self.device.grid[1:] == (1, 1) else tuple(index)}{of_rank}"
