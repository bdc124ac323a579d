"""Matrix products in which each warp holds its operands in registers: by mma.sync, or by plain FMAs.

The operands' layouts are derived from the accumulator's, so a new instruction is only more data.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

import numpy as np

from tilewright.ir.values import Operand
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.mma_sync import MmaSync
from tilewright.isa.tensor_core import operand_register
from tilewright.language.core.branches import counting_to
from tilewright.language.core.conversions import bitcast
from tilewright.language.core.trace import current
from tilewright.language.core.values import Value
from tilewright.language.memory.load_store import relaid, to_scratch
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.shared_access import read_shared
from tilewright.language.mma.accumulators import Accumulator, warp_fragment
from tilewright.language.mma.tf32 import for_tensor_cores
from tilewright.layouts.memory import CHUNK, innermost_axis
from tilewright.layouts.thread import (
    Factor,
    Factors,
    ThreadLayout,
    positions,
    register_positions,
    registers_at,
    registers_for,
    with_axes,
)

Matrix = SharedTile | Value
# A float32 is three bfloat16 pieces. Each MMA cuts off the sum's last bit, so the small products all come first.
_PAIRS_OF_PIECES = [[(0, 2), (1, 1), (2, 0), (0, 1), (1, 0)], [(0, 0)]]
_DEEPEST_UNROLLED_PIECES = 64
_DEEPEST_UNROLLED = 32  # FMAs; more only slows the compiler


def layout_of_a(total: ThreadLayout, repeats: Factors, fragment: ThreadLayout, depth: int) -> ThreadLayout:
    """Where the warps must hold A. `repeats` are the accumulator's registers beyond one instruction's."""
    along_depth = Factor(depth // fragment.shape[1], 1, fragment.shape[1])
    registers = (*fragment.registers, along_depth, *(factor for factor in repeats if factor.axis == 0))
    warps = tuple(factor if factor.axis == 0 else Factor(factor.size) for factor in total.warps)
    return ThreadLayout((total.shape[0], depth), registers, fragment.lanes, warps)


def as_operand(tile: Value, layout: ThreadLayout) -> Value:
    if registers_for(tile._tile_layout("mma"), layout) is None:
        current().note(
            f"{tile!r} passes through shared memory, since other threads hold it than the MMA takes it from."
        )
    return relaid(tile, layout)


def b_through_shared(b: Value) -> SharedTile:
    """Transposed."""
    current().note(f"{b!r} passes through shared memory, since the MMA takes B only from there.")
    return to_scratch(for_tensor_cores(b.T))


def _in_runs(layout: ThreadLayout, run: int) -> ThreadLayout:
    """The same registers with the depth in another order, in which each thread has `run` neighbouring elements."""
    along = [f for f in layout.registers + layout.lanes if f.axis == 1 and f.size == 2]
    first = sorted((f for f in layout.registers if f in along), key=lambda f: f.step)[: run.bit_length() - 1]
    order = first + sorted((f for f in along if f not in first), key=lambda f: f.step)
    steps = dict(zip(order, sorted(f.step for f in along), strict=True))
    registers, lanes = (
        tuple(f._replace(step=steps.get(f, f.step)) for f in fs) for fs in (layout.registers, layout.lanes)
    )
    return replace(layout, registers=registers, lanes=lanes)


def _in_steps(
    matrix: Matrix, layout_of: Callable[[int], ThreadLayout], step: int, run: int = 1
) -> Callable[[int], Value]:
    """Reads A, or B transposed, `step` columns at a time, so that only those need be in registers."""
    layout = layout_of(step)
    if isinstance(matrix, SharedTile):
        held = _in_runs(layout, run)
        return lambda number: Value(read_shared(matrix.tile(layout.shape, (0, number)), held)._operand, layout)
    whole_layout = layout_of(matrix.shape[1])
    whole = as_operand(matrix, whole_layout)
    return lambda number: whole._pick(
        registers_at(whole_layout, register_positions(layout) + np.array([0, number * step])), layout
    )


def multiply_by_warps(mma: MmaSync, total: Accumulator, a: Matrix, b: Matrix, *others: Operand) -> None:
    """`others` are the instruction's inputs after C."""
    depth, c = a.shape[1], warp_fragment(mma, "c")
    repeats = total.layout.registers[len(c.registers) :]
    flipped = tuple(factor._replace(axis=1 - (factor.axis or 0)) for factor in repeats)
    fragments = warp_fragment(mma, "a"), warp_fragment(mma, "b").T
    step, run = max(mma.k, gcd(depth, CHUNK // a.dtype.size)), 1
    # A sum may be taken in any order, if both operands agree. This one suits ldmatrix, and float64's banks.
    rows_are_contiguous = all(isinstance(x, SharedTile) and innermost_axis(x._memory) == 1 for x in (a, b.T))
    if rows_are_contiguous and ((a.dtype, b.dtype) != (mma.a, mma.b) or a.dtype.size == 8) and depth % 16 == 0:
        step, run = 16, 4
    readers = (
        _in_steps(a, lambda k: layout_of_a(total.layout, repeats, fragments[0], k), step, run),
        _in_steps(b.T, lambda k: layout_of_a(total.layout.T, flipped, fragments[1], k), step, run),
    )
    corners = positions(repeats, 2)  # of each instruction's part of the accumulator

    def words(operand: Value, axis: int, k: int, count: int) -> list[Operand]:
        """The operand, or the first of its pieces."""
        assert operand.layout
        starts, which = np.unique(corners[:, axis], return_inverse=True)
        wanted = np.stack([starts, np.full_like(starts, k)], axis=1)[:, None] + register_positions(fragments[axis])
        rest, pieces = operand._pick(registers_at(operand.layout, wanted.reshape(-1, 2))), list[Operand]()
        for later in reversed(range(count)):
            piece = rest.astype(mma.b if axis else mma.a)
            packed = bitcast(piece._operand, operand_register(mma.a))
            width = packed.count // len(starts)
            pieces.append(packed.pick((which[:, None] * width + np.arange(width)).ravel().tolist()))
            rest = rest - piece if later else rest
        return pieces

    def add_step(number: Any, pairs: list[tuple[int, int]]) -> None:
        x, y = (read(number) if is_split else for_tensor_cores(read(number)) for read in readers)
        for k in range(0, step, mma.k):
            of_a, of_b = (words(operand, axis, k, 1 + max(map(max, pairs))) for axis, operand in enumerate((x, y)))
            for i, j in pairs:
                inputs = of_a[i], of_b[j], total._registers
                current().run(mma, *inputs, *others, into=(total._registers,), repeat=len(corners))

    is_split = a.dtype.size > mma.a.size
    # Unrolled, the second pass would keep the first one's loads in registers.
    loops = is_split and depth > _DEEPEST_UNROLLED_PIECES and isinstance(a, SharedTile) and isinstance(b, SharedTile)
    for pairs in _PAIRS_OF_PIECES if is_split else [[(0, 0)]]:
        if loops:
            with counting_to(depth // step) as number:
                add_step(number, pairs)
        else:
            for unrolled in range(depth // step):
                add_step(unrolled, pairs)


def whole_rows(total: ThreadLayout, depth: int) -> ThreadLayout:
    """Where FMAs take A from: each thread has all of the rows that it has sums of."""
    rows = with_axes(total, [0, None])
    return ThreadLayout((rows.shape[0], depth), (Factor(depth, 1, 1), *rows.registers), rows.lanes, rows.warps)


def multiply_by_fma(total: Accumulator, a: Matrix, b: Matrix) -> None:
    """Each thread reads the rows of A and the columns of B that its own elements need."""
    depth, count = a.shape[1], total._registers.count
    if (
        isinstance(a, SharedTile)
        and isinstance(b, SharedTile)
        and depth > (unrolled := gcd(depth, _DEEPEST_UNROLLED)) > 8
    ):
        with counting_to(depth // unrolled) as part:
            return multiply_by_fma(
                total, a.tile((a.shape[0], unrolled), (0, part)), b.tile((unrolled, b.shape[1]), (part, 0))
            )
    step = gcd(depth, max(8 // a.dtype.size, 1))
    readers = (
        _in_steps(a, partial(whole_rows, total.layout), step),
        _in_steps(b.T, partial(whole_rows, total.layout.T), step),
    )

    def line(operand: Value, axis: int, k: int) -> Value:
        assert operand.layout
        starts, which = np.unique(register_positions(total.layout)[:, axis], return_inverse=True)
        registers = registers_at(operand.layout, np.stack([starts, np.full_like(starts, k)], axis=1))
        return operand._pick(registers).astype(total.dtype)._pick(which.tolist())

    for number in range(depth // step):
        x, y = readers[0](number), readers[1](number)
        for k in range(step):
            inputs = line(x, 0, k)._operand, line(y, 1, k)._operand, total._registers
            current().run(Elementwise("fma", total.dtype), *inputs, into=(total._registers,), repeat=count)
    return None
