"""Stores that go through shared memory and TMA, for layouts whose own accesses would be narrow.

Each warp stages its own part, a slice at a time, in two small buffers. No warp waits for another.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.allocate import spare_shared_bytes
from tilewright.ir.values import Operand
from tilewright.isa.groups import WaitGroups
from tilewright.isa.machine import Unit
from tilewright.isa.resources import Buffer
from tilewright.isa.warp import SyncWarp
from tilewright.language.loops import when
from tilewright.language.scopes import elected_lane, position_of, staged_stores, warp_index
from tilewright.language.shared import SharedTile, buffer_address
from tilewright.language.shared_access import write_shared
from tilewright.language.tensors import GlobalTile, store_guard
from tilewright.language.tma import Boxes, why_not_tma
from tilewright.language.trace import Scope, current
from tilewright.language.vectors import widest_vectors
from tilewright.layouts.memory import CHUNK, SWIZZLE_WIDTHS, MemoryLayout
from tilewright.layouts.thread import ThreadLayout, positions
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
        buffer = Buffer("store staging", _SLICE_BYTES, 1024, trace.line(), _SLICES * trace.program.compute_warps)
        trace.program.arena.buffers.append(buffer)
        if spare_shared_bytes(trace.program) >= 0:
            return buffer
        trace.program.arena.buffers.remove(buffer)
        return None

    return trace.once(_staging_buffer, reserve)


def may_stage(tile: GlobalTile, layout: ThreadLayout) -> bool:
    narrow = widest_vectors(layout, tile.contiguous_axis, tile.dtype).length * tile.dtype.size < CHUNK
    return current().target.has(Feature.TMA) and narrow and layout.rank == 2 and tile.on_grid and tile.in_chunks


def try_staged_store(tile: GlobalTile, layout: ThreadLayout, elements: Operand) -> bool:
    """Run once the whole kernel is known. Says whether it stored the tile."""
    trace, part = current(), _warp_slice(tile, layout)
    if part is None:
        return False
    memory = MemoryLayout.for_tile(part.shape, tile.dtype.size, along=tile.contiguous_axis)
    if why_not_tma(replace(tile, shape=part.shape), memory) or not (buffer := _staging_buffer()):
        return False
    staged_stores().append(tile)
    corner = position_of(warp_index(), layout.warps, 2)
    starts = positions(tuple(f for f in layout.registers if f not in part.registers), 2)
    wanted = store_guard() & (tile.origin[tile.axes[0]] >= 0) & (tile.origin[tile.axes[1]] >= 0)
    with trace.changed(scope=Scope(0, trace.program.compute_warps)):
        first_buffer = warp_index() * _SLICES
    with trace.changed(scope=Scope(0, 1, trace.program.compute_warps)):
        for number, start in enumerate(starts):
            staged = SharedTile.whole(
                buffer, buffer_address(buffer, first_buffer + number % _SLICES), tile.dtype, memory
            )
            # The first wait is for the last call's writes too, in case this one writes to the same place.
            if number == 0 or number >= _SLICES:
                trace.run(WaitGroups(Unit.TMA_STORE, _SLICES - 1 if number else 0, reads_only=number > 0))
                trace.run(SyncWarp())
            write_shared(staged, part, elements.pick(layout.registers_at(start + part.register_positions)))
            trace.run(SyncWarp())
            origin = tile.position([c + step for c, step in zip(corner, start.tolist(), strict=True)])
            with when(elected_lane() & wanted):
                Boxes.of(staged, replace(tile, origin=tuple(origin), shape=part.shape)).store()
    return True
