"""What a simulated launch, its clusters and their blocks hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.ir.grid import Grid
from tilewright.ir.program import Program
from tilewright.ir.values import Variable
from tilewright.isa.machine import RANK_SHIFT, Array, Unit
from tilewright.isa.resources import Parameter
from tilewright.simulator.barriers import HardwareBarriers, MBarrier
from tilewright.simulator.code import Step
from tilewright.simulator.memory import GlobalMemory, Region, poisoned, shared_region
from tilewright.simulator.run import Run
from tilewright.simulator.units import Queue


@dataclass(eq=False)
class Device:
    run: Run
    program: Program
    steps: list[Step]
    grid: Grid
    memory: GlobalMemory
    parameters: dict[Parameter, Any]
    idle_iterations: int = 0  # loop iterations since memory or an mbarrier last changed


class RegisterFile(dict[Variable, Array]):
    def __init__(self, threads: int) -> None:
        self.threads = threads

    def __missing__(self, variable: Variable) -> Array:
        return self.setdefault(variable, poisoned((self.threads, variable.count), variable.dtype.numpy))


@dataclass(eq=False)
class Cluster:
    device: Device
    index: Grid
    blocks: list[Block] = field(default_factory=list)
    shared: dict[int, Region] = field(default_factory=dict)  # by rank
    mbarriers: dict[int, MBarrier] = field(default_factory=dict)  # by address

    def __post_init__(self) -> None:
        for rank in range(self.device.program.cluster_size):
            self.blocks.append(Block(self, rank))
            self.shared[rank] = shared_region(self.device.program.shared_bytes, rank << RANK_SHIFT)

    def release_if_all_arrived(self) -> None:
        if all((block.at_cluster_barrier | block.exited).all() for block in self.blocks):
            for block in self.blocks:
                block.at_cluster_barrier[:] = False


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        program, grid = cluster.device.program, cluster.device.grid
        self.cluster, self.device, self.rank = cluster, cluster.device, rank
        self.counters = np.zeros(program.threads, np.int64)  # each thread's next step
        self.registers = RegisterFile(program.threads)
        self.barriers = HardwareBarriers(program.threads)
        self.at_cluster_barrier = np.zeros(program.threads, bool)
        self.units = {unit: Queue(program.threads) for unit in Unit}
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

    def __str__(self) -> str:
        index = [self.specials[f"ctaid.{axis}"] for axis in "xyz"]
        return f"block {index[0] if self.device.grid[1:] == (1, 1) else tuple(index)}"
