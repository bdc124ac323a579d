"""Barriers for a block, a cluster or a stream of grids, and fences between proxies."""

from dataclasses import dataclass

from tilewright.isa.base import Asm, Bare, Instruction, Operands, Traits
from tilewright.isa.machine import Array, Machine, Space
from tilewright.targets import Feature

BLOCK_BARRIERS = 16


@dataclass(frozen=True)
class SyncBarrier(Instruction):
    """Input: the barrier's number. Waits until `threads` threads have reached it, or else all that have not exited."""

    threads: int | None

    traits = Traits(collective=True, blocks=True)
    opcode = "bar.sync"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm, count = Asm(), f", {self.threads}" if self.threads else ""
        return asm.statement(f"bar.sync {asm.read('r', inputs[0])}{count};")

    def execute(self, machine: Machine, *inputs: Array) -> None:
        machine.arrive_at_barrier(inputs[0][:, 0], self.threads)

    def held(self, machine: Machine, *inputs: Array) -> Array:
        return machine.held_at_barrier()


@dataclass(frozen=True)
class ArriveAtBarrier(Instruction):
    """Input: the barrier's number. Counts towards its `threads`, and goes on."""

    threads: int
    traits = Traits(collective=True)
    opcode = "bar.arrive"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm = Asm()
        return asm.statement(f"bar.arrive {asm.read('r', inputs[0])}, {self.threads};")

    def execute(self, machine: Machine, *inputs: Array) -> None:
        machine.arrive_at_barrier(inputs[0][:, 0], self.threads, waits=False)


@dataclass(frozen=True)
class SyncCluster(Instruction):
    """Waits for every thread of the cluster that has not exited. `relaxed` orders no memory."""

    relaxed: bool = False

    traits = Traits(blocks=True, needs=Feature.CLUSTERS)
    opcode = "barrier.cluster"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return Asm().statement(f"barrier.cluster.arrive{'.relaxed' if self.relaxed else ''}; barrier.cluster.wait;")

    def execute(self, machine: Machine, *inputs: Array) -> None:
        machine.arrive_at_cluster_barrier()

    def held(self, machine: Machine, *inputs: Array) -> Array:
        return machine.held_at_cluster_barrier()


@dataclass(frozen=True)
class AwaitEarlierGrids(Bare):
    """A grid that was launched early waits here until those before it in the stream are done."""

    traits = Traits(needs=Feature.DEPENDENT_LAUNCH)
    opcode = "griddepcontrol.wait"


@dataclass(frozen=True)
class AllowNextGrid(Bare):
    """Once a thread of every block has passed this, or the block has ended, the next grid may start."""

    traits = Traits(needs=Feature.DEPENDENT_LAUNCH)
    opcode = "griddepcontrol.launch_dependents"


@dataclass(frozen=True)
class ProxyFence(Bare):
    """Makes the ordinary writes to `space` that this thread knows of visible to TMA and wgmma."""

    space: Space = Space.SHARED

    traits = Traits(needs=Feature.TMA)

    @property
    def opcode(self) -> str:
        return f"fence.proxy.async.{'global' if self.space is Space.GLOBAL else 'shared::cta'}"

    def execute(self, machine: Machine, *inputs: Array) -> None:
        machine.fence(f"proxy.{self.space.value}")
