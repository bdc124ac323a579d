"""The machine that instructions see: some threads of one block. Every effect of a program passes here."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error, OutOfBoundsError, SimulationError
from tilewright.isa.machine import RANK_SHIFT, Array, Space, Unit
from tilewright.isa.resources import Parameter
from tilewright.layouts.banks import extra_passes
from tilewright.layouts.thread import WARP
from tilewright.simulator.barriers import MBarrier
from tilewright.simulator.code import Access, Step, selection
from tilewright.simulator.memory import Region, split_by_region
from tilewright.simulator.state import Block
from tilewright.simulator.units import Operation


class Lanes:
    def __init__(self, block: Block, threads: Array) -> None:
        self.block, self.threads = block, threads
        self.target, self.exact = block.device.program.target, block.device.run.exact
        self._rows = selection(threads)
        self.warps = int(np.count_nonzero(np.diff(threads // WARP))) + 1

    def read(self, access: Access) -> Array:
        if access.variable is None:
            return access.constant[: len(self.threads)]
        return self.block.registers[access.variable][self._rows][:, access.columns]

    def perform(self, step: Step, inputs: list[Array]) -> None:
        results = step.instruction.execute(self, *inputs)
        if results is None:
            return
        for access, values in zip(step.outputs, results if isinstance(results, tuple) else (results,), strict=True):
            assert access.variable
            scattered = not isinstance(self._rows, slice) and not isinstance(access.columns, slice)
            self.block.registers[access.variable][
                self.threads[:, None] if scattered else self._rows, access.columns
            ] = values

    def special(self, name: str) -> Array | int:
        return self.threads if name == "tid.x" else self.block.specials[name]

    def parameter(self, parameter: Parameter) -> Any:
        return self.block.device.parameters[parameter]

    def _regions(self, space: Space, addresses: Array) -> list[tuple[Region, Array | slice]]:
        if not len(addresses):
            return []
        if space is Space.GLOBAL:
            return self.block.device.memory.regions(addresses)
        shared, ranks = self.block.cluster.shared, addresses >> RANK_SHIFT
        if space is Space.SHARED:
            return split_by_region({self.block.rank: shared[self.block.rank]}, ranks, "this block's shared memory")
        regions = split_by_region(shared, ranks, "the cluster's shared memory")
        for rank in np.unique(ranks).tolist():
            self._check_running(rank)
        return regions

    def _check_running(self, rank: int) -> None:
        if rank != self.block.rank and self.block.cluster.blocks[rank].exited.all():
            raise SimulationError(
                f"{self.block} uses the shared memory of {self.block.cluster.blocks[rank]}, which has exited."
            )

    def load(self, space: Space, addresses: Array, size: int, active: Array | None = None) -> NDArray[np.uint8]:
        everyone = active is None or bool(active.all())
        wanted = (addresses.ravel() if everyone else addresses[active]).astype(np.int64)
        found = np.empty((len(wanted), size), np.uint8)
        for region, which in self._regions(space, wanted):
            found[which] = region.read(wanted[which], size)
        if everyone:
            return found.reshape(*addresses.shape, size)
        data = np.zeros((*addresses.shape, size), np.uint8)
        data[active] = found
        return data

    def store(self, space: Space, addresses: Array, data: NDArray[np.uint8], active: Array | None = None) -> None:
        if active is not None and not active.all():
            addresses, data = addresses[active], data[active]
        addresses, data = addresses.ravel().astype(np.int64), data.reshape(-1, data.shape[-1])
        for region, which in self._regions(space, addresses):
            if region.write(addresses[which], data[which]):
                self.block.device.idle_iterations = 0

    def count_bank_conflicts(self, addresses: Array, size: int, active: Array | None = None) -> None:
        shape = (addresses.shape[1], len(self.block.counters))
        by_thread, taking_part = np.zeros(shape, np.int64), np.zeros(shape, bool)
        by_thread[:, self._rows] = addresses.T
        taking_part[:, self._rows] = True if active is None else active.T
        used = taking_part.reshape(-1, WARP).any(axis=1)
        conflicts = extra_passes(by_thread.reshape(-1, WARP)[used], taking_part.reshape(-1, WARP)[used], size)
        self.block.device.run.bank_conflicts += conflicts

    def fence(self, kind: str) -> None:
        """Simulated memory is coherent at once, so a fence has nothing to do."""

    def commit(self, unit: Unit) -> None:
        self.block.units[unit].commit(self.threads)

    def retire(self, unit: Unit, pending: int) -> None:
        for operation in self.block.units[unit].retire(self.threads, pending):
            finish(self.block, operation)

    def arrive_at_barrier(self, numbers: Array, threads: int) -> None:
        self.block.barriers.arrive(self.threads, numbers, threads)

    def held_at_barrier(self) -> Array:
        return self.block.barriers.held(self.threads)

    def arrive_at_cluster_barrier(self) -> None:
        self.block.at_cluster_barrier[self._rows] = True

    def held_at_cluster_barrier(self) -> Array:
        self.block.cluster.release_if_all_arrived()
        return self.block.at_cluster_barrier[self.threads]

    def mbarrier(self, address: int) -> MBarrier:
        if address not in self.block.cluster.mbarriers:
            raise OutOfBoundsError(f"No barrier has been set up at shared address {address:#x}.")
        self._check_running(address >> RANK_SHIFT)
        return self.block.cluster.mbarriers[address]

    def init_mbarrier(self, address: int, arrivals: int) -> None:
        self.block.cluster.mbarriers[address] = MBarrier(arrivals)

    def update_mbarrier(self, address: int, *, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.mbarrier(address).update(arrivals, expected_bytes)
        self.block.device.idle_iterations = 0

    def mbarrier_phase(self, address: int) -> int:
        return self.mbarrier(address).phase


def finish(block: Block, operation: Operation) -> None:
    lanes, step, inputs = Lanes(block, operation.threads), operation.step, operation.inputs
    if step.traits.in_place:
        inputs = [lanes.read(step.inputs[0]), *inputs[1:]]
    try:
        lanes.perform(step, inputs)
    except Error as error:
        error.line = error.line or step.line
        raise
