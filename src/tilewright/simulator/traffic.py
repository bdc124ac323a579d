"""The loads, stores and atomics of some threads: they are made, counted, and shown to the checker."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import OutOfBoundsError, SimulationError
from tilewright.isa.inline import InlinePtx
from tilewright.isa.machine import RANK_SHIFT, Array, Space, Unit
from tilewright.isa.matrix_move import LoadMatrix, StoreMatrix
from tilewright.isa.multimem import Multimem
from tilewright.isa.tma import TensorLoad
from tilewright.isa.wgmma import WARPGROUP
from tilewright.layouts.banks import extra_passes, extra_sectors
from tilewright.layouts.thread import WARP
from tilewright.simulator.barriers import MBarrier
from tilewright.simulator.clocks import ALL_LANES, Clock, Group, Kind
from tilewright.simulator.code import Step
from tilewright.simulator.crews import Crew
from tilewright.simulator.garbage import NeverWrittenError
from tilewright.simulator.memory import Region, split_by_region
from tilewright.simulator.races import Accesses, Doer, Footprint
from tilewright.simulator.run import LineProfile
from tilewright.simulator.shadow import BY_MATRIX, BY_MULTICAST
from tilewright.simulator.state import Block
from tilewright.simulator.units import Operation

KINDS = {
    None: Kind.WARP,
    Unit.CP_ASYNC: Kind.CP_ASYNC,
    Unit.WGMMA: Kind.WGMMA,
    Unit.TMA_LOAD: Kind.TMA_LOAD,
    Unit.TMA_STORE: Kind.TMA_STORE_READ,
    Unit.TENSOR_MMA: Kind.TCGEN05,
    Unit.TENSOR_COPY: Kind.TCGEN05,
    Unit.TENSOR_LOAD: Kind.TENSOR_LOAD,
    Unit.TENSOR_STORE: Kind.TENSOR_STORE,
}


class Part(NamedTuple):
    """The accesses of an instruction that fall in one region."""

    number: int  # the region's: a block's rank, or a tensor's
    which: Array | slice  # among all of its addresses, flattened
    first_address: int
    cells: Array
    footprint: Footprint | None  # if they are checked


class Traffic:
    def __init__(self, block: Block, crew: Crew, operation: Operation | None = None) -> None:
        self.block, self.crew, self.threads, self._operation = block, crew, crew.threads, operation
        self.step = operation.step if operation else Step("end")
        self._order = block.cluster.order
        self._credited: int | None = None  # the barrier of a send
        self.unwritten: tuple[Array, NeverWrittenError] | None = None  # bytes that the last load gave to registers

    @property
    def profile(self) -> LineProfile:
        return self.block.device.profile_of(self.step)

    @property
    def _is_spare(self) -> bool:
        return self._operation.is_spare if self._operation else bool(self.block.is_spare[self.threads[0]])

    def mbarrier(self, address: int) -> MBarrier:
        if address not in self.block.cluster.mbarriers:
            raise OutOfBoundsError(f"No barrier has been set up at shared address {address:#x}.")
        self._check_running(address >> RANK_SHIFT)
        return self.block.cluster.mbarriers[address]

    def _check_running(self, rank: int) -> None:
        if rank != self.block.rank and self.block.cluster.blocks[rank].exited.all():
            raise SimulationError(
                f"{self.block} uses the memory of {self.block.cluster.blocks[rank]}, which has exited."
            )

    def _regions(self, space: Space, addresses: Array) -> dict[int, Region]:
        cluster = self.block.cluster
        if space is Space.GLOBAL:
            return self.block.device.memory.regions
        if space is Space.TENSOR:
            rank = int(addresses.flat[0]) >> RANK_SHIFT
            return {rank: cluster.blocks[rank].tensor_memory.region_at(addresses)}
        return cluster.shared if space is Space.CLUSTER else {self.block.rank: cluster.shared[self.block.rank]}

    def _parts(self, space: Space, addresses: Array, size: int, active: Array | None) -> list[tuple[Region, Part]]:
        """On the chip, a loop comes back to the same addresses, and so does every other block."""
        regions, known = self._regions(space, addresses), self.block.device.parts
        if space is Space.GLOBAL:
            return [(regions[part.number], part) for part in self._divided(space, regions, addresses, size, active)]
        key = self.step, self.crew, space, size, addresses.tobytes(), None if active is None else active.tobytes()
        if (parts := known.get(key)) is None:
            parts = known[key] = self._divided(space, regions, addresses, size, active)
        for part in parts if space is not Space.SHARED else ():
            self._check_running(part.number)
        return [(regions[part.number], part) for part in parts]

    def _divided(
        self, space: Space, regions: dict[int, Region], addresses: Array, size: int, active: Array | None
    ) -> list[Part]:
        used = slice(None) if active is None or active.all() else np.flatnonzero(active)
        wanted, parts = addresses.ravel()[used].astype(np.int64), []
        for number, chosen in split_by_region(regions, wanted, space):
            region, own = regions[number], wanted[chosen]
            which = used if isinstance(chosen, slice) else np.arange(addresses.size)[used][chosen]
            cells = region.cells_at(own, size)
            footprint = self._footprint(space, addresses, which, region.offsets(own)) if region.shadow else None
            parts.append(Part(number, which, int(own[0]), cells, footprint))
        return parts

    def _footprint(self, space: Space, addresses: Array, which: Array | slice, offsets: Array) -> Footprint:
        crew, traits, does = self.crew, self.step.traits, self.step.instruction
        if traits.unit is Unit.WGMMA:
            offsets = np.repeat(offsets.reshape(len(addresses), -1), len(crew.warps) // len(addresses), 0)
            who = np.repeat(np.arange(len(crew.warps)), offsets.shape[1])
            return Footprint(offsets.ravel(), who, np.array(crew.warps)[who], np.full(len(who), ALL_LANES), False)
        by_thread = not traits.async_proxy
        rows = np.arange(addresses.size)[which] * (len(self.threads) * by_thread) // addresses.size
        lanes = crew.lane_of_row[rows]
        if isinstance(does, LoadMatrix | StoreMatrix):
            row = self.threads[rows] % 8
            lanes = 0x11111111 << row // 2 if does.transposed else 0xF << 4 * row
        elif traits.collective:
            lanes = np.full(len(rows), ALL_LANES)
        who = crew.who[rows]
        if space is Space.GLOBAL:
            return Footprint(offsets, who, crew.warp_of_row[rows], lanes)
        is_read = self.step.traits.writes is not space and self.step.traits.unit is not Unit.TMA_LOAD
        may_repeat = len(np.unique(offsets * len(crew.warps) + who * is_read)) < len(offsets)
        return Footprint(offsets, who, crew.warp_of_row[rows], lanes, may_repeat)

    def _clocks(self, space: Space | None = None) -> list[Clock]:
        order = self._order
        assert order
        if space is Space.TENSOR:
            is_mma = self.step.traits.unit is Unit.TENSOR_MMA
            return [(Group(ALL_LANES, order.tensor_clock(warp, is_mma=is_mma), {}),) for warp in self.crew.warps]
        if self._operation:
            return [self._operation.clocks[warp] for warp in self.crew.warps]
        return [order.clocks[warp] for warp in self.crew.warps]

    def _accesses(self, region: Region, space: Space, part: Part, size: int, *, is_atomic: bool = False) -> Accesses:
        order, phases, step, operation = self._order, self.block.cluster.phases, self.step, self._operation
        assert order
        assert phases
        assert region.shadow
        assert part.footprint
        kind, actor = KINDS[step.traits.unit], None
        kind = Kind.TMA_STORE_WRITE if kind is Kind.TMA_STORE_READ and space is Space.GLOBAL else kind
        if self._credited is not None:
            order.senders.add(actor := phases.loads_of(self._credited))
        elif kind is Kind.TMA_LOAD:
            assert operation
            assert isinstance(step.instruction, TensorLoad)
            rank = self.block.rank if space is Space.GLOBAL else part.number
            barrier = step.instruction.credited(int(operation.inputs[1][0, 0]), rank)
            self.mbarrier(barrier)
            actor = phases.loads_of(barrier)
        time = operation.time if operation and kind is not Kind.TMA_LOAD else order.tick(step.line)
        if space is Space.CLUSTER and kind is Kind.WARP and self._credited is None:
            for warp in np.unique(part.footprint.warps).tolist():
                phases.visit(part.number, warp, time, step.line)
        does, ordering = step.instruction, step.traits.ordering
        tag = BY_MATRIX if isinstance(does, LoadMatrix | StoreMatrix) else BY_MULTICAST * isinstance(does, Multimem)
        doer = Doer(
            order,
            kind,
            time,
            step.line,
            self._clocks(space),
            tag | (ordering.scope if ordering and is_atomic else 0),
            actor,
        )
        return Accesses(region.shadow, doer, part.footprint, size, partial(self._name, region, space, part))

    def _name(self, region: Region, space: Space, part: Part) -> str:
        is_named = space in (Space.GLOBAL, Space.TENSOR)
        return region.name if is_named else self.block.name_of(self.step, part.first_address)

    def _never_written(
        self, region: Region, space: Space, part: Part, accesses: Accesses, pieces: Array
    ) -> NeverWrittenError:
        assert self._order
        assert part.footprint
        first = int(np.argmax(pieces))
        warp = int(part.footprint.warps[first if accesses.accesses is None else accesses.accesses[first]])
        reader = self._order.describe(self._order.actor(min(KINDS[self.step.traits.unit], Kind.TENSOR_STORE), warp))
        return NeverWrittenError(
            f"Nothing has written the part of {self._name(region, space, part)} that {reader} reads here.",
            "It starts out as garbage. If another warp is to write it first, sync between the two.",
            self.step.line,
        )

    def _note_unwritten(self, report: NeverWrittenError, mask: Callable[[], Array], part: Part, data: Array) -> None:
        step = self.step
        if any(buffer.may_be_unfilled for buffer in step.buffers):
            return
        if not step.outputs or step.traits.unit or step.traits.writes or isinstance(step.instruction, InlinePtx):
            raise report
        self.unwritten = self.unwritten or (np.zeros(data.shape, bool), report)
        self.unwritten[0].reshape(-1, data.shape[-1])[part.which] = mask()

    def _count(self, space: Space, addresses: Array, size: int, active: Array | None) -> None:
        moved = size * (addresses.size if active is None else int(np.count_nonzero(active)))
        if space is Space.GLOBAL:
            self.profile.global_bytes += moved
            if not self.step.traits.async_proxy and addresses.ndim == 2:
                self.profile.extra_sectors += extra_sectors(*self._by_warp(addresses, active), size)
        elif space is not Space.TENSOR:
            # Warpgroups that run a wgmma together each read its operands.
            readers = len(self.crew.warps) // WARPGROUP // len(addresses) if self.step.traits.unit is Unit.WGMMA else 1
            self.profile.shared_bytes += moved * max(readers, 1)

    def _count_on_links(self, region: Region, size: int, *, is_write: bool) -> None:
        device = self.block.device
        if device.fabric and region.rank is not None:
            is_multicast = isinstance(self.step.instruction, Multimem)
            device.fabric.count_bytes(device.rank, region.rank, size, is_write=is_write, is_multicast=is_multicast)

    def _by_warp(self, addresses: Array, active: Array | None) -> tuple[Array, Array]:
        """A row of 32 lanes for each instruction that a warp issues."""
        shape = (addresses.shape[1], len(self.block.counters))
        by_thread, taking_part = np.zeros(shape, np.int64), np.zeros(shape, bool)
        by_thread[:, self.crew.rows] = addresses.T
        taking_part[:, self.crew.rows] = True if active is None else active.T
        used = taking_part.reshape(-1, WARP).any(axis=1)
        return by_thread.reshape(-1, WARP)[used], taking_part.reshape(-1, WARP)[used]

    def count_bank_conflicts(self, addresses: Array, size: int, active: Array | None = None) -> None:
        known = self.block.device.conflicts
        key = self.crew, size, addresses.tobytes(), None if active is None else active.tobytes()
        if key not in known:
            known[key] = extra_passes(*self._by_warp(addresses, active), size)
        self.profile.bank_conflicts += known[key]

    def peek(self, addresses: Array, size: int) -> NDArray[np.uint8]:
        region = self.block.cluster.shared[self.block.rank]
        return region.read(region.cells_at(addresses.ravel().astype(np.int64), size), size).reshape(
            *addresses.shape, size
        )

    def _load(self, space: Space, addresses: Array, size: int, active: Array | None) -> NDArray[np.uint8]:
        data = np.zeros((*addresses.shape, size), np.uint8)
        for region, part in self._parts(space, addresses, size, active):
            data.view(f"V{size}").ravel()[part.which] = region.cells[size].take(part.cells)
            self._count_on_links(region, len(part.cells) * size, is_write=False)
            if part.footprint and not (space is Space.GLOBAL and self._is_spare):
                accesses = self._accesses(region, space, part, size)
                if (pieces := accesses.read()) is not None:
                    mask = partial(accesses.bytes_of, pieces, size, len(part.cells))
                    self._note_unwritten(self._never_written(region, space, part, accesses, pieces), mask, part, data)
        self._count(space, addresses, size, active)
        return data

    def _store(self, space: Space, addresses: Array, data: NDArray[np.uint8], active: Array | None) -> None:
        size = data.shape[-1]
        self._count(space, addresses, size, active)
        values = np.ascontiguousarray(data).view(f"V{size}").ravel()
        for region, part in self._parts(space, addresses, size, active):
            may_repeat = not part.footprint or part.footprint.may_repeat
            changes, clashes = region.write(part.cells, values[part.which], may_repeat=may_repeat)
            self._count_on_links(region, changes.size * size, is_write=True)
            if changes.any():
                self.block.device.note_change(self.step)
            if part.footprint:
                self._accesses(region, space, part, size).write(changes, clashes)
