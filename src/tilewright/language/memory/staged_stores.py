"""Stores that go through shared memory, for layouts whose own accesses would be narrow and scattered.

Each warp stages its own part, a slice at a time, and no warp waits for another, unless its rows are so short
that neighbours must pool them. A slice leaves by TMA where it can, and otherwise by the warp's own coalesced stores.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from tilewright.ir.nodes import Scope
from tilewright.ir.passes.allocate import spare_shared_bytes
from tilewright.ir.values import Operand
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.machine import Unit
from tilewright.isa.resources import Buffer
from tilewright.isa.tma import REDUCED_TYPES
from tilewright.isa.wgmma import WARPGROUP
from tilewright.language.core.addresses import buffer_address
from tilewright.language.core.branches import when
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Value
from tilewright.language.memory.copies import copy
from tilewright.language.memory.global_access import global_vectors
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.shared_access import write_shared
from tilewright.language.memory.tensors import GlobalTile, store_guard
from tilewright.language.memory.tma import Boxes, why_not_tma
from tilewright.language.sync.scopes import elected_lane, position_of, staged_stores, sync_threads, warp_index
from tilewright.layouts.memory import SWIZZLE_WIDTHS, MemoryLayout
from tilewright.layouts.thread import Factor, ThreadLayout, positions, register_positions, registers_at, thread_factors
from tilewright.targets import Feature

_SLICE_BYTES = 2048
_ROUNDS_WITH_TMA = 2
_MOST_BARRIERS_FOR_POOLING = 12  # of the 16; streams may still need some
STAGING_BYTES_PER_WARP = _ROUNDS_WITH_TMA * _SLICE_BYTES


class Manner(NamedTuple):
    """What the author said of a store."""

    reduction: str | None
    once: bool


def _warp_slice(tile: GlobalTile, layout: ThreadLayout) -> ThreadLayout | None:
    """The layout of the largest rectangle that a warp holds all of and that fits a staging buffer."""
    axis, size = tile._contiguous_axis, tile.dtype.size
    shape = [1, 1]
    lanes_span = [max((f.size * f.step for f in layout.lanes if f.axis == a), default=1) for a in (0, 1)]
    for along in (axis, 1 - axis):
        across = max(shape[1 - along], lanes_span[1 - along])
        limit = min(_SLICE_BYTES // across, SWIZZLE_WIDTHS[0] if along == axis else _SLICE_BYTES) // size
        for factor in sorted((f for f in layout.registers + layout.lanes if f.axis == along), key=lambda f: f.step):
            if factor.step == shape[along] and factor.size == 2 and 2 * factor.step <= limit:
                shape[along] *= 2
    if any(f.axis is None for f in thread_factors(layout)) or any(f.step >= shape[f.axis or 0] for f in layout.lanes):
        return None
    registers = tuple(f for f in layout.registers if f.step < shape[f.axis or 0])
    return ThreadLayout(tuple(shape), registers, layout.lanes)


def _pooled(part: ThreadLayout, layout: ThreadLayout, axis: int, size: int) -> ThreadLayout:
    """With as many neighbouring warps as make the rows a cache line long. Each then sends some whole rows."""
    shape, warps = list(part.shape), list[Factor]()
    for factor in layout.warps:
        is_whole = prod(part.shape) * size == _SLICE_BYTES and shape[axis] * size < SWIZZLE_WIDTHS[0]
        if factor != Factor(2, axis, shape[axis]) or not is_whole or 2 ** len(warps) == WARPGROUP:
            break
        shape[axis] *= 2
        warps.append(factor)
    return replace(part, shape=tuple(shape), warps=tuple(warps))


class _Staging:
    """Rounds of slices, one for each warp, which are used in turn from one store to the next."""

    def __init__(self, buffer: Buffer) -> None:
        trace = current()
        self.buffer, self.rounds = buffer, buffer.copies // trace.program.consumer_warps
        with trace.moved(body=trace.start.body, region=0):
            self._round = Cell.holding(0, "staging")

    def slot(self, warp: Value, rounds_later: int) -> Value:
        round_ = (self._round.get() + rounds_later) % self.rounds if rounds_later else self._round.get()
        return round_ * current().program.consumer_warps + warp if self.rounds > 1 else warp

    def end_round(self) -> None:
        """Each round is one group of TMA stores, if only an empty one, so that a wait can count back to it."""
        if current().target.has(Feature.TMA):
            with when(elected_lane()):
                current().run(Commit(Unit.TMA_STORE))
        if self.rounds > 1:
            self._round.set((self._round.get() + 1) % self.rounds)


def _staging() -> _Staging | None:
    trace = current()

    def reserve() -> _Staging | None:
        for rounds in range(_ROUNDS_WITH_TMA if trace.target.has(Feature.TMA) else 1, 0, -1):
            buffer = Buffer("store staging", _SLICE_BYTES, 1024, trace.line(), rounds * trace.program.consumer_warps)
            trace.program.arena.buffers.append(buffer)
            if spare_shared_bytes(trace.program) >= 0:
                return _Staging(buffer)
            trace.program.arena.buffers.remove(buffer)
        return None

    return trace.once(_staging, reserve)


def is_scattered(tile: GlobalTile, layout: ThreadLayout) -> bool:
    """Whether a warp's own store would write runs of less than 64 bytes."""
    axis = tile._contiguous_axis
    run = global_vectors(tile, layout).length
    while Factor(2, axis, run) in layout.lanes:
        run *= 2
    return len(layout.shape) == 2 and run * tile.dtype.size < 64 and tile._axes[axis] == tile._source.type.unit_axis


def try_staged_store(
    tile: GlobalTile, layout: ThreadLayout, elements: Operand, manner: Manner, *, may_use_tma: bool, may_sync: bool
) -> bool:
    """Run once the whole kernel is known. Says whether it stored the tile."""
    trace, axis, part = current(), tile._contiguous_axis, _warp_slice(tile, layout)
    if part is None or part.shape[axis] * tile.dtype.size < SWIZZLE_WIDTHS[-1]:
        return False
    # The swizzle keeps eight rows apart. Volta's lanes reach over sixteen, and would fight over banks.
    if any(factor.step >= 8 for factor in part.lanes):
        return False
    scope, warps = trace.at.scope, trace.program.consumer_warps
    in_step = may_sync and scope.first_warp % WARPGROUP == 0 and scope.warps * scope.groups % WARPGROUP == 0
    taken = sum(barriers.count for barriers in trace.program.block_barriers)
    if in_step and taken + scope.warps * scope.groups // 2 <= _MOST_BARRIERS_FOR_POOLING:
        part = _pooled(part, layout, axis, tile.dtype.size)
    team = part.warp_count
    teams = Scope(scope.first_warp, team, scope.groups * scope.warps // team)
    sent = tuple(side if a == axis else side // team for a, side in enumerate(part.shape))
    pooled, own = (MemoryLayout.for_tile(shape, tile.dtype.size, along=axis) for shape in (part.shape, sent))
    by_tma = may_use_tma and trace.target.has(Feature.TMA) and tile._on_grid and tile._source.type.ends_aligned
    by_tma = by_tma and not why_not_tma(replace(tile, shape=sent), own)
    if manner.reduction and not (by_tma and tile.dtype in REDUCED_TYPES[manner.reduction]):
        return False
    if not (staging := _staging()):
        return False
    if by_tma:
        staged_stores().append(manner.once)
    corner = position_of(warp_index() // team, layout.warps[len(part.warps) :], 2)
    with trace.changed(scope=Scope(0, warps)):
        warp = warp_index()
    member = warp % team if team > 1 else 0
    corner[1 - axis] += member * sent[1 - axis]
    starts = positions(tuple(f for f in layout.registers if f not in part.registers), 2)
    # A proxy fence waits for the warp's stores, which queue behind wgmma's reads. So slices that fit at once share one.
    at_once = len(starts) if by_tma and len(starts) <= staging.rounds else 1
    for first in range(0, len(starts), at_once):
        slices = [
            (start, buffer_address(staging.buffer, staging.slot(warp, later)))
            for later, start in enumerate(starts[first : first + at_once])
        ]
        with trace.changed(scope=teams):
            if first == 0 and not manner.once and trace.target.has(Feature.TMA):
                trace.run(WaitGroups(Unit.TMA_STORE, 0))  # the last call may have written to the same place
            elif trace.target.has(Feature.TMA):
                trace.run(WaitGroups(Unit.TMA_STORE, staging.rounds - at_once, reads_only=True))
            sync_threads()
            for start, address in slices:
                staged = SharedTile._whole(staging.buffer, address - member * _SLICE_BYTES, tile.dtype, pooled)
                write_shared(staged, part, elements.pick(registers_at(layout, start + register_positions(part))))
            sync_threads()
        for start, address in slices:
            origin = tile._position([c + step for c, step in zip(corner, start.tolist(), strict=True)])
            with trace.changed(scope=Scope(0, 1, warps)):
                destination = replace(tile, _origin=tuple(origin), shape=sent)
                rows = SharedTile._whole(staging.buffer, address, tile.dtype, own)
                if by_tma:
                    _send_by_tma(destination, rows, manner.reduction)
                else:
                    copy(destination, rows)
            staging.end_round()
    if not (by_tma or manner.once):
        with trace.changed(scope=teams):
            sync_threads()  # other threads wrote these elements, and their owners may read them back
    # Warps that pool their slices must agree on the round, so those that store alone go the whole way round.
    for _ in range(0 if in_step else -len(starts) % staging.rounds):
        staging.end_round()
    return True


def _send_by_tma(destination: GlobalTile, staged: SharedTile, reduction: str | None) -> None:
    rows, columns = (destination._origin[axis] for axis in destination._axes)
    with when(elected_lane()), when(store_guard() & (rows >= 0) & (columns >= 0)):
        Boxes.of(staged, destination).store(reduction)
