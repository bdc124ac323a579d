"""Matrix products by wgmma."""

from dataclasses import replace

import numpy as np

from tilewright import dtypes
from tilewright.ir.nodes import Block, MmaGroup
from tilewright.ir.values import Registers
from tilewright.isa.descriptors import DEPTH_BYTES
from tilewright.isa.groups import Commit
from tilewright.isa.machine import Unit
from tilewright.isa.mma_sync import operand_fragment
from tilewright.isa.wgmma import WARPGROUP, Wgmma, WgmmaFence, all_wgmma
from tilewright.language.core.conversions import bitcast
from tilewright.language.core.trace import current
from tilewright.language.core.values import as_value, pin, snapshot
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.shared_access import read_shared
from tilewright.language.mma.accumulators import Accumulator
from tilewright.language.mma.descriptors import descriptors, is_mn_major, is_readable, why_not_readable
from tilewright.language.mma.mma_sync import Matrix, as_operand, b_through_shared, layout_of_a
from tilewright.language.mma.tf32 import for_tensor_cores
from tilewright.language.sync.scopes import position_of, warp_index
from tilewright.layouts.thread import Factor, ThreadLayout, register_positions, registers_at


def _columns(layout: ThreadLayout) -> int:
    """How many of the accumulator's columns one warpgroup has."""
    return int(register_positions(layout)[:, 1].max()) // 8 * 8 + 8


def why_not_wgmma(total: Accumulator, a: Matrix, b: Matrix) -> str | None:
    layout, columns = total.layout, _columns(total.layout)
    if current().at.scope.first_warp % WARPGROUP or layout.warps[:2] != (Factor(2, 0, 16), Factor(2, 0, 32)):
        return "it takes whole warpgroups, each with its four warps down the accumulator's rows"
    if a.shape[1] * a.dtype.size % DEPTH_BYTES:
        return f"its depth is a multiple of {DEPTH_BYTES // a.dtype.size}"
    if Wgmma(columns, a.dtype, b.dtype, total.dtype) not in all_wgmma():
        return f"it has no form with {columns} columns of {a.dtype} for each warpgroup"
    return why_not_readable(b.T, columns, "B") if isinstance(b, SharedTile) else None


def multiply_by_warpgroups(
    total: Accumulator, a: Matrix, b: Matrix, overwrite: bool, manual: bool, is_new: bool
) -> None:
    trace, layout, n = current(), total.layout, _columns(total.layout)
    depth, k = a.shape[1], DEPTH_BYTES // a.dtype.size
    tops = sorted(set((register_positions(layout)[:, 0] // 16 * 16).tolist()))
    steps = [(number, top, start) for start in range(0, depth, k) for number, top in enumerate(tops)]
    row, column = position_of(warp_index() // WARPGROUP, layout.warps[2:], 2)

    words: Registers | None = None
    if isinstance(a, SharedTile) and is_readable(a, Wgmma.m):
        a_at, buffers, a_mn_major = descriptors(a, row), [a._buffer], is_mn_major(a)
        a_operands = [a_at((top, start)) for _, top, start in steps]
    else:
        if isinstance(a, SharedTile):
            trace.note(f"A passes through registers, and wgmma cannot read it: {why_not_readable(a, Wgmma.m, 'it')}.")
        words, buffers, a_mn_major = _packed_a(layout, a, [step[1:] for step in steps]), [], False
        a_operands = [words.pick(range(4 * i, 4 * i + 4)) for i in range(len(steps))]
    b_rows = b.T if isinstance(b, SharedTile) else b_through_shared(b)
    b_at = descriptors(b_rows, column)
    b_operands = {start: b_at((0, start)) for start in range(0, depth, k)}
    buffers.append(b_rows._buffer)

    wgmma = Wgmma(n, a.dtype, b.dtype, total.dtype, False, words is not None, a_mn_major, is_mn_major(b_rows))
    in_flight = (words.variable,) if words else ()
    group = trace.add(Block() if manual else MmaGroup([], total._registers.variable, in_flight, tuple(buffers)))
    with trace.changed(body=group.body):
        for registers in (*([] if is_new else [total._registers]), *(variable.whole for variable in in_flight)):
            pin(registers)
        trace.run(WgmmaFence())
        for (number, _, start), a_operand in zip(steps, a_operands, strict=True):
            part = total._registers.pick(range(number * n // 2, (number + 1) * n // 2))
            adds = as_value(start > 0 or not overwrite)._operand
            instruction = replace(wgmma, defines_d=is_new and start == 0)
            trace.run(instruction, part, a_operand, b_operands[start], adds, into=(part,), buffers=tuple(buffers))
        trace.run(Commit(Unit.WGMMA))


def _packed_a(total: ThreadLayout, a: Matrix, corners: list[tuple[int, int]]) -> Registers:
    """A in registers of its own, four words for each instruction, all made before the fence."""
    fragment = operand_fragment(16, DEPTH_BYTES // a.dtype.size, a.dtype)
    layout = layout_of_a(total, total.registers[2:], fragment, a.shape[1])
    held = for_tensor_cores(read_shared(a, layout) if isinstance(a, SharedTile) else as_operand(a, layout))
    wanted = np.array(corners)[:, None] + register_positions(fragment)
    return snapshot(bitcast(held._operand.pick(registers_at(layout, wanted.reshape(-1, 2))), dtypes.uint32))
