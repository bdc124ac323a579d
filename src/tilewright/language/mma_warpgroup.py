"""Matrix products by wgmma."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright import dtypes
from tilewright.ir.nodes import Block, MmaGroup
from tilewright.ir.values import Operand, Registers
from tilewright.isa.groups import Commit
from tilewright.isa.machine import Unit
from tilewright.isa.mma_sync import operand_fragment
from tilewright.isa.wgmma import ADDRESS_MASK, DEPTH_BYTES, WARPGROUP, Wgmma, WgmmaFence, all_wgmma, descriptor_fields
from tilewright.language.accumulators import Accumulator
from tilewright.language.conversions import bitcast
from tilewright.language.mma_warp import Matrix, operand_layout
from tilewright.language.scopes import position_of, warp_index
from tilewright.language.shared import SharedTile
from tilewright.language.shared_access import read_shared
from tilewright.language.tiles import relaid, to_scratch
from tilewright.language.trace import current
from tilewright.language.values import Index, Value, as_value, opaque, pin, snapshot
from tilewright.layouts.thread import Factor, ThreadLayout
from tilewright.targets import Feature


def _columns(layout: ThreadLayout) -> int:
    """How many of the accumulator's columns one warpgroup has."""
    return int(layout.register_positions[:, 1].max()) // 8 * 8 + 8


def is_readable(operand: SharedTile, rows: int) -> bool:
    """Whether a descriptor can point at `rows` of A, or of B transposed."""
    width = operand.memory.swizzle
    if operand.memory.contiguous_axis == 1:
        return width > 0
    return width > 0 and operand.dtype.size == 2 and (2 * rows % width == 0 or width % (2 * rows) == 0)


def suits_wgmma(total: Accumulator, a: Matrix, b: Matrix) -> bool:
    trace, layout = current(), total.layout
    return (
        trace.target.has(Feature.WGMMA)
        and trace.at.scope.first_warp % WARPGROUP == 0
        and layout.warps[:2] == (Factor(2, 0, 16), Factor(2, 0, 32))
        and a.shape[1] * a.dtype.size % DEPTH_BYTES == 0
        and Wgmma(_columns(layout), a.dtype, b.dtype, total.dtype) in all_wgmma()
        and (not isinstance(b, SharedTile) or is_readable(b.T, _columns(layout)))
    )


def descriptors(operand: SharedTile, first_row: Index) -> Callable[[Sequence[int]], Operand]:
    """Descriptors for A, or B transposed, at offsets from `first_row`."""
    memory = operand.memory
    panel_bytes = memory.axes[memory.contiguous_axis][1][1] * memory.element_size
    low, high = descriptor_fields(
        16 if memory.contiguous_axis == 1 else panel_bytes, 8 * memory.swizzle, memory.swizzle
    )
    panel, width = memory.axes[memory.contiguous_axis][0][0], operand.shape[memory.contiguous_axis]
    starts_panels_alike = width % panel == 0 or panel % width == 0

    def low_word(row: Index, depth: int) -> Value:
        return (operand.unswizzled_address([row, depth]) & ADDRESS_MASK) >> 4 | low

    first = opaque(low_word(first_row, 0))

    def at(offset: Sequence[int]) -> Operand:
        # Adding to the low word keeps this in 32 bits; a shared address cannot carry out of its field.
        if starts_panels_alike:
            word: Value = first + (memory.linear_offset(offset) >> 4)
        else:
            word = low_word(first_row + offset[0], offset[1])
        return (word.view(dtypes.uint32).astype(dtypes.uint64) | high << 32).operand

    return at


def multiply_by_warpgroups(
    total: Accumulator, a: Matrix, b: Matrix, overwrite: bool, manual: bool, is_new: bool
) -> None:
    trace, layout, n = current(), total.layout, _columns(total.layout)
    depth, k = a.shape[1], DEPTH_BYTES // a.dtype.size
    tops = sorted(set((layout.register_positions[:, 0] // 16 * 16).tolist()))
    steps = [(number, top, start) for start in range(0, depth, k) for number, top in enumerate(tops)]
    row, column = position_of(warp_index() // WARPGROUP, layout.warps[2:], 2)

    words: Registers | None = None
    if isinstance(a, SharedTile) and is_readable(a, Wgmma.m):
        a_at, buffers, a_mn_major = descriptors(a, row), [a.buffer], a.memory.contiguous_axis == 0
        a_operands = [a_at((top, start)) for _, top, start in steps]
    else:
        words, buffers, a_mn_major = _packed_a(layout, a, [step[1:] for step in steps]), [], False
        a_operands = [words.pick(range(4 * i, 4 * i + 4)) for i in range(len(steps))]
    b_rows = b.T if isinstance(b, SharedTile) else to_scratch(b.T)
    b_at = descriptors(b_rows, column)
    b_operands = {start: b_at((0, start)) for start in range(0, depth, k)}
    buffers.append(b_rows.buffer)

    wgmma = Wgmma(
        n, a.dtype, b.dtype, total.dtype, False, words is not None, a_mn_major, b_rows.memory.contiguous_axis == 0
    )
    in_flight = (words.variable,) if words else ()
    group = trace.add(Block() if manual else MmaGroup([], total.registers.variable, in_flight, tuple(buffers)))
    with trace.changed(body=group.body):
        for registers in (*([] if is_new else [total.registers]), *(variable.whole for variable in in_flight)):
            pin(registers)
        trace.run(WgmmaFence())
        for (number, _, start), a_operand in zip(steps, a_operands, strict=True):
            part = total.registers.pick(range(number * n // 2, (number + 1) * n // 2))
            adds = as_value(start > 0 or not overwrite).operand
            instruction = replace(wgmma, defines_d=is_new and start == 0)
            trace.run(instruction, part, a_operand, b_operands[start], adds, into=(part,), buffers=tuple(buffers))
        trace.run(Commit(Unit.WGMMA))


def _packed_a(total: ThreadLayout, a: Matrix, corners: list[tuple[int, int]]) -> Registers:
    """A in registers of its own, four words for each instruction, all made before the fence."""
    fragment = operand_fragment(16, DEPTH_BYTES // a.dtype.size, a.dtype)
    layout = operand_layout(total, total.registers[2:], fragment, a.shape[1])
    held = read_shared(a, layout) if isinstance(a, SharedTile) else relaid(a, layout)
    wanted = np.array(corners)[:, None] + fragment.register_positions
    return snapshot(bitcast(held.operand.pick(layout.registers_at(wanted.reshape(-1, 2))), dtypes.uint32))
