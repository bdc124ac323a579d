"""Stores that go through shared memory, for layouts whose own accesses would be narrow and scattered.

Each warp stages its own part, a slice at a time, and no warp waits for another. A slice leaves by TMA where
it can, and otherwise by the warp's own coalesced stores.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.allocate import spare_shared_bytes
from tilewright.ir.values import Operand
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.machine import Unit
from tilewright.isa.resources import Buffer
from tilewright.isa.warp import SyncWarp
from tilewright.language.copies import copy
from tilewright.language.global_access import global_vectors
from tilewright.language.loops import when
from tilewright.language.scopes import elected_lane, position_of, staged_stores, warp_index
from tilewright.language.shared import SharedTile, buffer_address
from tilewright.language.shared_access import write_shared
from tilewright.language.tensors import GlobalTile, store_guard
from tilewright.language.tma import Boxes, why_not_tma
from tilewright.language.trace import Scope, current
from tilewright.layouts.memory import SWIZZLE_WIDTHS, MemoryLayout
from tilewright.layouts.thread import Factor, ThreadLayout, positions
from tilewright.targets import Feature

_SLICE_BYTES = 2048
_SLICES = 2
STAGING_BYTES_PER_WARP = _SLICES * _SLICE_BYTES


def _warp_slice(tile: GlobalTile, layout: ThreadLayout) -> ThreadLayout | None:
    """The layout of the largest rectangle that a warp holds all of and that fits a staging buffer."""
    axis, size = tile.contiguous_axis, tile.dtype.size
    shape = [1, 1]
    lanes_span = [max((f.size * f.step for f in layout.lanes if f.axis == a), default=1) for a in (0, 1)]
    for along in (axis, 1 - axis):
        across = max(shape[1 - along], lanes_span[1 - along])
        limit = min(_SLICE_BYTES // across, SWIZZLE_WIDTHS[0] if along == axis else _SLICE_BYTES) // size
        for factor in sorted((f for f in layout.registers + layout.lanes if f.axis == along), key=lambda f: f.step):
            if factor.step == shape[along] and factor.size == 2 and 2 * factor.step <= limit:
                shape[along] *= 2
    if any(f.axis is None for f in layout.threads) or any(f.step >= shape[f.axis or 0] for f in layout.lanes):
        return None
    registers = tuple(f for f in layout.registers if f.step < shape[f.axis or 0])
    return ThreadLayout(tuple(shape), registers, layout.lanes)


def _staging_buffer() -> Buffer | None:
    trace = current()

    def reserve() -> Buffer | None:
        slices = _SLICES if trace.target.has(Feature.TMA) else 1
        buffer = Buffer("store staging", _SLICE_BYTES, 1024, trace.line(), slices * trace.program.compute_warps)
        trace.program.arena.buffers.append(buffer)
        if spare_shared_bytes(trace.program) >= 0:
            return buffer
        trace.program.arena.buffers.remove(buffer)
        return None

    return trace.once(_staging_buffer, reserve)


def is_scattered(tile: GlobalTile, layout: ThreadLayout) -> bool:
    """Whether a warp's own store would write runs of less than 64 bytes."""
    axis = tile.contiguous_axis
    run = global_vectors(tile, layout).length
    while Factor(2, axis, run) in layout.lanes:
        run *= 2
    return layout.rank == 2 and run * tile.dtype.size < 64 and tile.axes[axis] == tile.source.type.unit_axis


def try_staged_store(tile: GlobalTile, layout: ThreadLayout, elements: Operand, may_use_tma: bool) -> bool:
    """Run once the whole kernel is known. Says whether it stored the tile."""
    trace, part = current(), _warp_slice(tile, layout)
    if part is None or part.shape[tile.contiguous_axis] * tile.dtype.size < SWIZZLE_WIDTHS[-1]:
        return False
    memory = MemoryLayout.for_tile(part.shape, tile.dtype.size, along=tile.contiguous_axis)
    # The swizzle keeps eight rows apart. Volta's lanes reach over sixteen, and would fight over banks.
    if any(factor.step >= 8 for factor in part.lanes) or not (buffer := _staging_buffer()):
        return False
    by_tma = may_use_tma and trace.target.has(Feature.TMA) and tile.on_grid and tile.source.type.ends_aligned
    by_tma = by_tma and not why_not_tma(replace(tile, shape=part.shape), memory)
    warps = trace.program.compute_warps
    corner = position_of(warp_index(), layout.warps, 2)
    with trace.changed(scope=Scope(0, warps)):
        first_slot = warp_index() * (buffer.copies // warps)
    with trace.changed(scope=Scope(0, 1, warps)):
        for number, start in enumerate(positions(tuple(f for f in layout.registers if f not in part.registers), 2)):
            address = buffer_address(buffer, first_slot + (number % _SLICES if by_tma else 0))
            staged = SharedTile.whole(buffer, address, tile.dtype, memory)
            origin = tile.position([c + step for c, step in zip(corner, start.tolist(), strict=True)])
            destination = replace(tile, origin=tuple(origin), shape=part.shape)
            # The first wait is for the last call's writes too, in case this one writes to the same place.
            if trace.target.has(Feature.TMA) and (number == 0 or (by_tma and number >= _SLICES)):
                trace.run(WaitGroups(Unit.TMA_STORE, _SLICES - 1 if number else 0, reads_only=number > 0))
                trace.run(SyncWarp())
            write_shared(staged, part, elements.pick(layout.registers_at(start + part.register_positions)))
            trace.run(SyncWarp())
            (_send_by_tma if by_tma else _send_by_threads)(destination, staged)
    return True


def _send_by_tma(destination: GlobalTile, staged: SharedTile) -> None:
    staged_stores().append(destination)
    rows, columns = (destination.origin[axis] for axis in destination.axes)
    with when(elected_lane()):
        with when(store_guard() & (rows >= 0) & (columns >= 0)):
            Boxes.of(staged, destination).store()
        current().run(Commit(Unit.TMA_STORE))


def _send_by_threads(destination: GlobalTile, staged: SharedTile) -> None:
    copy(destination, staged)
    current().run(SyncWarp())
