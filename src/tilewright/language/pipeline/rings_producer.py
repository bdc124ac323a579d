"""Warp-specialised streams: a producer warp fills them by TMA, running ahead of the consumer warps.

Each stage has a "full" barrier, which its loads complete, and an "empty" one, at which every consumer warp
arrives when it is done. Where blocks of a cluster want the same tile, each loads a share for all of them.
Four warps copy what TMA cannot take: gathered rows by cp.async, and the rest through registers.

With tcgen05, the MMA warp waits for the stages that it reads, and its commit is its arrival. The consumer warps take
part only if they read them too. The loads of a pair all complete the even block's barrier.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.caches import cached_property
from tilewright.errors import InvalidValueError
from tilewright.ir.nodes import (
    AwaitReads,
    FinishReads,
    LastRelease,
    Node,
    ProducerSection,
    Publish,
    Release,
    consumer_ops,
    ops,
)
from tilewright.ir.passes.allocate import overlapping
from tilewright.isa.barriers import ProxyFence
from tilewright.isa.base import Varies
from tilewright.isa.copy_async import ArriveAfterCopies
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.machine import Space, Unit
from tilewright.isa.resources import Buffer
from tilewright.isa.warp import SyncWarp
from tilewright.isa.wgmma import WARPGROUP
from tilewright.language.core.addresses import buffer_address
from tilewright.language.core.branches import counting_to, either, when
from tilewright.language.core.elementwise import cdiv, maximum
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Index, Value, as_value
from tilewright.language.memory.copies import can_copy_async, copy, start_copy_in_slabs
from tilewright.language.memory.pages import Pages, page_by_page
from tilewright.language.memory.shared import SharedTile, scope_endings
from tilewright.language.memory.staged_stores import STAGING_BYTES_PER_WARP
from tilewright.language.memory.tensors import GlobalTile, mark_spare
from tilewright.language.memory.tma import Boxes, Strips, starts_a_box, why_not_tma
from tilewright.language.mma.tcgen05_planned import PlannedMma, blocks_in_mmas, is_read_by_mma_warp
from tilewright.language.mma.tensor_memory_handoff import await_all_mmas, commit_to, in_mma_warp
from tilewright.language.pipeline.producers import RingPosition, in_producer, meet, producer_of, share_among_turns
from tilewright.language.pipeline.rings import Ring
from tilewright.language.pipeline.slice_ends import SliceEnds
from tilewright.language.sync.barriers import Barrier, Barriers
from tilewright.language.sync.scopes import (
    cluster_rank,
    elected_lane,
    lane_index,
    one_thread,
    settle,
    special,
    sync_threads,
    thread_index,
    warp_count,
    warp_index,
)
from tilewright.layouts.thread import WARP
from tilewright.targets import Feature

_NO_STAGE = -1
_BARRIER_BYTES = 256
_NO_BOX = "it does not start where a box of TMA can"
_GATHERED_AT_ONCE = 8  # chunks of each thread: a producer has the registers for their indices and addresses


def producer_rings() -> list[ProducerRing]:
    return current().once(producer_rings, list)


def _gather(pairs: list[tuple[SharedTile, GlobalTile]], full: Barrier) -> None:
    trace = current()

    def outlast_copies() -> None:
        with trace.moved(body=trace.program.epilogue):
            trace.run(Commit(Unit.CP_ASYNC))
            trace.run(WaitGroups(Unit.CP_ASYNC, 0))

    for shared, tile in pairs:
        start_copy_in_slabs(shared, tile, _GATHERED_AT_ONCE)
    trace.run(ArriveAfterCopies(), full._address._operand)
    trace.once(_gather, outlast_copies)


def _places() -> tuple[RingPosition, Cell, Cell]:
    """In a ring: of the next stage, of the oldest that is held, and of one whose release lags."""
    position = RingPosition.at_start()
    with (trace := current()).moved(body=trace.start.body, region=0):
        return position, Cell.holding(0, "oldest"), Cell.holding(_NO_STAGE, "lagging")


class ProducerRing(Ring):
    def _reserved_bytes(self) -> int:
        return STAGING_BYTES_PER_WARP * current().program.consumer_warps + _BARRIER_BYTES

    def open(self) -> None:
        trace = current()
        self._producer = producer_of(self._scope)
        trace.later("lower_streams", self._await_writers)
        self._sites: list[Node] = []  # every take and release
        self._tma_tiles: list[tuple[int, GlobalTile]] = []  # each with its number in the stage
        self._full_arrivals, self._has_pieces, self._gathers = 0, False, False
        self.blocks_in_step = 1  # or the whole cluster, if the stream is multicast
        self.number = len(producer_rings())
        producer_rings().append(self)
        halved = trace.findings.halved_tiles
        self._halved = {part: axis for (number, part), axis in halved.items() if number == self.number}
        self._reading, self._oldest, self._lagging = trace.once((_places, self.shared or self), _places)
        self._filling = self._reading
        if trace.at.turn:
            # On an H100, five stages beat both four and six.
            self._rings, self.most_stages = 1, self.most_stages + self._scope.groups - 1
            self._filling = RingPosition.at_start()
            share_among_turns(trace.at.turn, self._producer, self._filling, self._reading, self._oldest)
        scope_endings()[self._arena].append(lambda: trace.later("lower_streams", self._await_last_reads))

    @cached_property
    def overlapped(self) -> list[Buffer]:
        """What other shared scopes keep in the same memory."""
        return overlapping(current().program, self.buffer) if self.is_taken else []

    @cached_property
    def _rings_overlapped(self) -> list[ProducerRing] | None:
        """If its producer can tell by their own barriers when all that it overlaps is free."""
        rings = [ring for ring in producer_rings() if ring.is_taken and ring.buffer in self.overlapped]
        can_tell = all(ring._producer == self._producer and not ring.is_left_held for ring in rings)
        can_tell &= not (rings and any(ring.shared for ring in (self, *rings)))
        return rings if can_tell and len(rings) == len(self.overlapped) and self._scope.groups == 1 else None

    def _await_other_rings(self, step: Value, slot: Value) -> None:
        """Their stages come free one by one, so this ring's first loads run under the last scope's last steps."""
        if not self._rings_overlapped:
            return
        with when(step < self.stages):
            # Only the first warp fills every ring. The others may be whole laps ahead of those barriers.
            with when(warp_count() == 1 or warp_index() == 0):
                for ring in self._rings_overlapped:
                    ring._await_free(buffer_address(self.buffer, slot), self.buffer.stride)
            if warp_count() > 1:
                sync_threads()

    def _await_free(self, address: Value, size: int) -> None:
        """In the producer: waits for the stages that lie in those bytes."""
        following, parity = (cell.get() for cell in self._filling)
        for slot in range(self.stages):
            distance = address - buffer_address(self.buffer, slot)
            with when((distance < self.buffer.stride) & (distance > -size)):
                self._empty._unchecked(slot)._await_parity(parity ^ (slot >= following))

    def _await_last_reads(self) -> None:
        """As its scope ends, if the next may write to its memory."""
        if self.overlapped and is_read_by_mma_warp(self.buffer) and self._rings_overlapped is None:
            await_all_mmas()
        elif self.overlapped and self.is_left_held:
            current().add(AwaitReads(self.buffer))

    @cached_property
    def reads_own_writes(self) -> bool:
        """Whether the loads depend on memory that this kernel writes, or waits for other ranks to write."""
        trace = current()
        loading = list(ops([site for site in self._sites if isinstance(site, ProducerSection)]))
        read = {op.tensor for op in loading} | {tile._source.argument for _, tile in self._tma_tiles}
        written = trace.program.with_aliases(trace.program.written_tensors() | trace.late_stores.keys())
        written |= trace.symmetric_tensors if trace.awaits_ranks else set()
        return bool(read & written) or any(op.instruction.traits.reads is Space.SHARED for op in loading)

    def _await_writers(self) -> None:
        """Holds the producer back to where the stream is made, which is where other targets start to load."""
        awaits_writes = self.reads_own_writes and not self._may_start_early
        if awaits_writes or (self.overlapped and self._rings_overlapped is None):
            settle()
            meet(self._producer)

    @cached_property
    def _slice_ends(self) -> SliceEnds:
        return SliceEnds(self.buffer.copies, lambda: not self.reads_own_writes)

    @cached_property
    def _full(self) -> Barriers:
        return self._barriers(lambda: self._full_arrivals, "loads")

    @cached_property
    def _empty(self) -> Barriers:
        return self._barriers(self._empty_arrivals, "a free stage")

    def _barriers(self, arrivals: Callable[[], int], awaited: str) -> Barriers:
        """One for each stage. The streams of a shared ring have the same ones."""
        return current().once((self.buffer, awaited), lambda: Barriers(self.buffer.copies, arrivals, awaited))

    def _empty_arrivals(self) -> int:
        warps = 1 if self._one_warp_releases else self._scope.warps
        in_each_block = warps * self._is_read_by_consumers + is_read_by_mma_warp(self.buffer)
        return 1 if self.serves_a_pair else in_each_block * self.blocks_in_step

    @property
    def _one_warp_releases(self) -> bool:
        """A warpgroup syncs first, if its warps' arrivals at every block would crowd the cluster's network."""
        is_warpgroup = self._scope.warps == WARPGROUP and current().target.has(Feature.WGMMA)
        return is_warpgroup and self.blocks_in_step > 2 and not self.is_used_in_smaller_scopes

    @cached_property
    def _is_read_by_consumers(self) -> bool:
        """Or else they must not run ahead of its loads, since they may overwrite what those read."""
        if not is_read_by_mma_warp(self.buffer) or self.reads_own_writes or self.shared:
            return True
        users = (op for op in consumer_ops(current().program.body) if self.buffer in op.buffers)
        return not all(isinstance(op.instruction, PlannedMma) for op in users)

    @property
    def serves_a_pair(self) -> bool:
        return blocks_in_mmas() > 1 and is_read_by_mma_warp(self.buffer)

    @property
    def is_taken(self) -> bool:
        return bool(self._sites)

    @property
    def can_serve_a_pair(self) -> bool:
        return self.runs_alike and not (self._has_pieces or self._is_read_by_consumers)

    def common_axis(self, rows: SharedTile) -> int | None:
        """The axis of a stage's tile that runs down these rows, if they are all of it and both blocks want them."""
        axis = int(rows._memory != self._parts[rows._part][1])
        is_common = all(0 in self._sharing_axes(tile) for part, tile in self._tma_tiles if part == rows._part)
        return axis if is_common and rows.shape[0] == rows._memory.shape[0] else None

    def _sharing_axes(self, tile: GlobalTile) -> list[int]:
        """The axes of the cluster along which all blocks want this same tile."""
        trace = current()
        varies = trace.uniformity_in(self._scope).of(*tile._whereabouts)
        flags = Varies.CLUSTER_X, Varies.CLUSTER_Y
        return [axis for axis, side in enumerate(trace.program.cluster) if side > 1 and flags[axis] not in varies]

    @cached_property
    def runs_alike(self) -> bool:
        """Whether the cluster's blocks take and release alike, and none need wait for another's writes."""
        uniformity = current().uniformity_in(self._scope)
        differs = any(uniformity.of_reaching(site) & Varies.IN_CLUSTER for site in self._sites)
        return not (differs or self.reads_own_writes or self.overlapped or self.shared)

    @property
    def has_common_tile(self) -> bool:
        return any(self._sharing_axes(tile) for _, tile in self._tma_tiles)

    def take(self, step: Value) -> list[SharedTile]:
        trace, (slot, parity) = current(), (cell.get() for cell in self._reading)
        with in_producer(self._producer) as section:
            self._sites.append(section)
            mark_spare()
            if self._filling is self._reading:
                section.warps = self._fill(step, slot, parity)
            else:
                self._fill(step, *(cell.get() for cell in self._filling))
                self._move_on(self._filling)

        def await_stage() -> None:
            if is_read_by_mma_warp(self.buffer):
                with in_mma_warp():
                    self._await_full(slot, parity)
            if self._is_read_by_consumers:
                self._await_full(slot, parity)

        trace.later("lower_streams", await_stage)
        self._move_on(self._reading)
        return self.stage(slot)

    def _move_on(self, position: RingPosition) -> None:
        position.parity.set(position.parity.get() ^ self.advance(position.slot))

    def _await_full(self, slot: Value, parity: Value) -> None:
        self._full._unchecked(self._place(slot))._await_parity(parity)
        if self._gathers:
            current().add(Publish(self.buffer))  # the producer does not see its copies land, so it cannot fence them

    def _fill(self, step: Value, slot: Value, parity: Value) -> int:
        """Says how many of the producer's warps it takes."""
        trace, tiles = current(), self.tiles_of(step)
        pages = (page for pair in zip(self.stage(slot), tiles, strict=True) for page in page_by_page(*pair))
        pairs = [self._own_share(*pair) for pair in pages]
        if self.shared:
            return self._fill_shared(pairs, slot, parity, self.shared._in_flight)
        by_threads: list[tuple[SharedTile, GlobalTile]] = []
        by_tma: list[tuple[SharedTile, GlobalTile]] = []
        gathered: list[tuple[SharedTile, GlobalTile]] = []
        for shared, tile in pairs:
            if tile._source.lookup and can_copy_async(shared, tile):
                gathered.append((shared, tile))
            else:
                suits_tma = starts_a_box(shared) and not why_not_tma(tile._unsliced(), shared._memory)
                (by_tma if suits_tma else by_threads).append((shared, tile))
        within = [tile._is_within_slice() for _, tile in by_tma]
        may_cross = any(isinstance(inside, Value) for inside in within)
        wanted = WARPGROUP if by_threads or gathered else 1 + may_cross
        warps = 1 if trace.findings.has_several_producers else wanted
        full = self._full._unchecked(self._place(slot))
        arrivals = bool(by_tma) + may_cross + warps * bool(by_threads) + warps * WARP * bool(gathered)
        if self._full_arrivals not in (0, arrivals):
            raise InvalidValueError("A stream's load function must give tiles of the same alignment at every step.")
        self._full_arrivals = arrivals
        self._gathers |= bool(gathered)
        self._has_pieces |= len(by_tma) != len(tiles) or any(isinstance(t, Pages) or t._source.whole for t in tiles)
        self._prepare_to_fill(by_tma, slot, parity)

        def await_other_rings() -> None:
            self._await_other_rings(step, slot)

        with trace.changed(scope=trace.at.scope._replace(warps=warps)):
            trace.later("lower_streams", await_other_rings)
            if by_tma:
                self._fill_by_tma(by_tma, within, self._place(slot), parity)
            if gathered:
                _gather(gathered, full)
            for shared, tile in by_threads:
                copy(shared, tile)
            if by_threads:
                trace.run(SyncWarp())
                full._signal(elected_lane())
        return warps

    def _prepare_to_fill(self, by_tma: list[tuple[SharedTile, GlobalTile]], slot: Value, parity: Value) -> None:
        trace = current()
        self._tma_tiles += [(shared._part, tile) for shared, tile in by_tma]
        trace.late_loads.update(tile._source.argument for _, tile in by_tma)
        trace.later("lower_streams", self._finish_own_reads)
        self._empty._unchecked(self._place(slot))._await_parity(parity ^ 1)

    def _fill_shared(
        self, pairs: list[tuple[SharedTile, GlobalTile]], slot: Value, parity: Value, in_flight: int
    ) -> int:
        """By one warp and with one arrival, whatever the tiles, since other streams have the same barriers."""
        trace, self._full_arrivals = current(), 1
        reasons = [why_not_tma(tile, shared._memory) if starts_a_box(shared) else _NO_BOX for shared, tile in pairs]
        by_tma = [pair for pair, reason in zip(pairs, reasons, strict=True) if not reason]
        self._prepare_to_fill(by_tma, slot, parity)
        if in_flight < self.stages:
            is_of_last_lap = slot < in_flight
            self._await_full(slot - in_flight + is_of_last_lap * self.stages, parity ^ is_of_last_lap)
        for pair, reason in zip(pairs, reasons, strict=True):
            if reason:
                trace.note(f"One warp copies {pair[1]} into the shared ring, which is slow: {reason}.")
                copy(*pair)
        if any(reasons):
            trace.run(ProxyFence())
            trace.run(SyncWarp())
        if by_tma:
            self._fill_by_tma(by_tma, [True] * len(by_tma), self._place(slot), parity)
        else:
            self._full._unchecked(self._place(slot))._signal(elected_lane())
        return 1

    def _finish_own_reads(self) -> None:
        """Every lane has run the load function, and one lane's arrival is to tell the consumers so."""
        if self.reads_own_writes:
            current().run(SyncWarp())

    def _own_share(self, shared: SharedTile, tile: GlobalTile) -> tuple[SharedTile, GlobalTile]:
        if shared._part not in self._halved:
            return shared, tile
        shape = self._own_shape(shared._part)
        origin = tile._position([(whole - own) * cluster_rank() for whole, own in zip(tile.shape, shape, strict=True)])
        return replace(shared, shape=shape), replace(tile, shape=shape, _origin=tuple(origin))

    def _fill_by_tma(
        self, pairs: list[tuple[SharedTile, GlobalTile]], within: list[Value | bool], place: Index, parity: Value
    ) -> None:
        trace, full = current(), self._full._unchecked(place)
        crossing = [(*pair, ~inside) for pair, inside in zip(pairs, within, strict=True) if isinstance(inside, Value)]

        def finish_crossing() -> None:
            last = warp_count() - 1
            with when(not last or warp_index() == last):
                with trace.changed(scope=trace.at.scope._replace(first_warp=self._producer.first_warp + last, warps=1)):
                    self._slice_ends.finish(crossing, place, parity)
                full._signal(elected_lane())

        def issue() -> None:
            if self.serves_a_pair:
                with when(cluster_rank() == 0):
                    full._expect_bytes(2 * sum(shared._size_bytes for shared, _ in pairs))
                for shared, tile in pairs:
                    Boxes.of(shared, tile).load_for_pair(full)
                return
            loads = []
            size: Index = 0
            for (shared, tile), inside in zip(pairs, within, strict=True):
                boxes = Boxes.of(shared, tile._unsliced())
                strips = boxes.strips(self.buffer.part_bytes) if inside is True else None
                size += shared._size_bytes // strips.total * strips.loaded if strips else shared._size_bytes * inside
                loads.append((boxes, self._sharing_axes(tile) if self.blocks_in_step > 1 else [], strips))
            full._expect_bytes(size)
            for load, inside in zip(loads, within, strict=True):
                with when(inside):
                    self._issue(*load, full)
            self._slice_ends.start(crossing, place)

        with one_thread():
            trace.later("lower_streams", issue)
        if crossing:
            trace.later("lower_streams", finish_crossing)

    def _issue(self, boxes: Boxes, sharing_axes: list[int], strips: Strips | None, full: Barrier) -> None:
        cluster, own, receivers = current().program.cluster, boxes, None
        sharers, place = 1, as_value(0)
        for axis in sharing_axes:
            along, stride = special(f"cluster_ctaid.{'xy'[axis]}"), cluster[0] if axis else 1
            if share := boxes.share(cluster[axis], along):
                line = sum(1 << i * stride for i in range(cluster[axis]))
                own, receivers = share, line << special("cluster_ctarank") - along * stride
                sharers, place = cluster[axis], along
                break
        if not strips:
            return own.load(full, receivers)

        def load_strips() -> None:
            with counting_to(cdiv(maximum(strips.loaded - place, 0), sharers)) as turn:
                boxes.strip(strips.axis, strips.side, turn * sharers + place).load(full, receivers)

        self.buffer.may_be_unfilled = True
        return either(strips.loaded == strips.total, lambda: own.load(full, receivers), load_strips)

    def _give_back(self, slot: Value) -> None:
        trace = current()

        def arrive() -> None:
            empty, blocks = self._empty._unchecked(self._place(slot)), self.blocks_in_step
            if is_read_by_mma_warp(self.buffer):
                with in_mma_warp():
                    commit_to(empty, blocks)
            if not self._is_read_by_consumers:
                return
            trace.add(FinishReads(self.buffer))
            if self._one_warp_releases:
                sync_threads()
                empty._signal(thread_index() < blocks, lane_index() % blocks)
                return
            trace.run(SyncWarp())
            if blocks == 1:
                empty._signal(lane_index() == 0)
            else:
                empty._signal(lane_index() < blocks, lane_index() % blocks)

        trace.later("lower_streams", arrive)

    def _give_back_lagging(self) -> None:
        slot = self._lagging.get()
        with when(slot != _NO_STAGE):
            self._give_back(slot)

    def release(self, *, may_lag: bool) -> None:
        trace, slot = current(), self._oldest.get()
        self.advance(self._oldest)
        if not may_lag or self.stages == 1 or trace.target.has(Feature.TCGEN05):
            self._sites.append(trace.add(AwaitReads(self.buffer)))
            return self._give_back(slot)
        node = trace.add(Release(self.buffer))
        self._sites.append(node)
        with trace.inside(node.prompt):
            self._give_back(slot)
        with trace.inside(node.lagging):
            self._give_back_lagging()
            return self._lagging.set(slot)

    def flush(self) -> None:
        trace = current()
        if trace.target.has(Feature.TCGEN05):
            return
        with trace.inside(trace.add(LastRelease()).body):
            trace.add(AwaitReads(self.buffer, lagging=True))
            self._give_back_lagging()
            self._lagging.set(_NO_STAGE)
