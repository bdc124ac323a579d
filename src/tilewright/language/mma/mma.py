"""`mma`: checks its operands, and picks the fastest instruction that the target has for them."""

from contextlib import nullcontext
from typing import Literal

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.groups import WaitGroups
from tilewright.isa.machine import Unit
from tilewright.isa.mma_sync import MmaSync, all_mma_sync
from tilewright.language.core.complex_forms import also_complex
from tilewright.language.core.indices import positive_int
from tilewright.language.core.trace import current
from tilewright.language.core.values import as_value, pin
from tilewright.language.memory.copies import pending_groups
from tilewright.language.memory.load_store import to_scratch
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.shared_access import read_shared
from tilewright.language.mma.accumulators import Accumulator, new_accumulator, warp_fragment
from tilewright.language.mma.mma_sync import Matrix, layout_of_a, multiply_by_fma, multiply_by_warps, whole_rows
from tilewright.language.mma.tcgen05_planned import multiply_in_tensor_memory, suits_tcgen05, why_not_tcgen05
from tilewright.language.mma.tf32 import may_read_shared, tf32_product
from tilewright.language.mma.wgmma import multiply_by_warpgroups, why_not_wgmma
from tilewright.layouts.memory import innermost_axis
from tilewright.layouts.thread import ThreadLayout
from tilewright.targets import Feature

Precision = Literal["ieee", "tf32", "split"]
_DEEPEST_FLOAT64 = 8  # a deeper instruction is no faster, and its operands crowd the registers


def _accumulator_type(operand: DType) -> DType:
    return dtypes.int32 if not operand.is_float else dtypes.float64 if operand.size == 8 else dtypes.float32


def _widens(narrow: DType, other: DType) -> bool:
    return narrow in dtypes.FP8 and other in (dtypes.float16, dtypes.bfloat16)


def _of_one_type(total: Accumulator, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    """Each fp8 number is widened once. A shared B stays as it is if only one warp needs each, to do so as it reads."""
    if _widens(a.dtype, b.dtype):
        held = read_shared(a, operand_layout(total, a.shape[1], b.dtype)) if isinstance(a, SharedTile) else a
        return held.astype(b.dtype), b
    if not _widens(b.dtype, a.dtype):
        return a, b
    if not isinstance(b, SharedTile):
        return a, b.astype(a.dtype)
    if all(factor.axis == 1 for factor in total.layout.warps):
        return a, b
    rows = b if innermost_axis(b._memory) else b.T
    widened = to_scratch(rows.astype(a.dtype), owner=_of_one_type)  # A may yet pass through shared memory too
    return a, widened if rows is b else widened.T


def _check_operands(a: Matrix, b: Matrix) -> None:
    for operand in (a, b):
        if not isinstance(operand, Matrix):
            raise InvalidTypeError(
                f"mma multiplies shared or register tiles, not {operand!r}.", "Stream, copy or load it first."
            )
        if operand.dtype in (dtypes.float8_e8m0fnu, dtypes.float4_e2m1fn_x2):
            raise InvalidTypeError(f"mma does not multiply {operand.dtype}.", "tw.scaled_mma takes fp4, and scales.")


def _check(total: Accumulator, a: Matrix, b: Matrix, precision: Precision) -> None:
    if not isinstance(total, Accumulator):
        raise InvalidTypeError(
            f"mma adds to a tw.accumulator, not {total!r}.", "`total *= x` keeps it one; `total = total * x` does not."
        )
    total._tile_layout("mma")
    _check_operands(a, b)
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0] and (a.shape[0], b.shape[1]) == total.shape):
        raise InvalidValueError(f"mma cannot add {a.shape} @ {b.shape} to an accumulator of shape {total.shape}.")
    if precision != "ieee" and (precision not in ("tf32", "split") or a.dtype is not dtypes.float32):
        raise InvalidValueError(
            f'precision is "ieee", or for float32 "tf32" or "split"; got {precision!r} for {a.dtype}.'
        )
    may_mix = a.dtype.size == b.dtype.size == 1 and a.dtype.is_float == b.dtype.is_float
    if a.dtype is not b.dtype and not (may_mix or _widens(a.dtype, b.dtype) or _widens(b.dtype, a.dtype)):
        raise InvalidTypeError(f"mma cannot multiply {a.dtype} by {b.dtype}.", "Convert one with astype.")
    if total.dtype is not _accumulator_type(a.dtype):
        raise InvalidTypeError(f"{a.dtype} products add up in {_accumulator_type(a.dtype)}, not {total.dtype}.")


def _warp_instructions(total: Accumulator, a: Matrix, b: Matrix, precision: Precision) -> list[MmaSync]:
    """Those that fit, the largest first."""
    target, lanes = current().target, total.layout.lanes
    # float16 holds every fp8 value exactly.
    types = (dtypes.float16,) * 2 if a.dtype in dtypes.FP8 and not target.has(Feature.MMA_FP8) else (a.dtype, b.dtype)
    types = (a.dtype,) * 2 if _widens(b.dtype, a.dtype) else types
    types = (dtypes.bfloat16,) * 2 if precision == "split" else types
    # Volta's instruction reads an operand along whichever axis is contiguous.
    orders = [
        ("row", "col")[1 - innermost_axis(x._memory)] if isinstance(x, SharedTile) else usual
        for x, usual in ((a, "row"), (b, "col"))
    ]
    fitting = [
        mma
        for mma in all_mma_sync()
        if (mma.a, mma.b, mma.c, mma.d) == (*types, total.dtype, total.dtype)
        and not mma.saturate
        and (mma.a.size < 8 or mma.k <= _DEEPEST_FLOAT64)
        and target.has(mma.needs)
        and warp_fragment(mma, "c").lanes == lanes
        and (not mma.is_volta or [mma.a_order, mma.b_order] == orders)
    ]
    return sorted(fitting, key=lambda mma: (-mma.m, -mma.k))


@also_complex
def mma(
    total: Accumulator,
    a: Matrix,
    b: Matrix,
    *,
    overwrite: bool = False,
    precision: Precision = "ieee",
    manual: bool = False,
) -> None:
    """`total += a @ b`, or with `overwrite` `total = a @ b`. Operands are shared or register tiles, or their `.T`.

    An fp8 operand beside a 16-bit one is widened to that type.
    float32 goes to the tensor cores, rounded to tf32, only with `precision="tf32"`; or as three bfloat16 pieces, and
    so with all its bits, with "split".
    Where the instruction is asynchronous, the waits are placed for you; for wgmma with `manual`, by `tw.mma_wait`.
    """
    _multiply(total, a, b, precision, overwrite=overwrite, manual=manual, is_new=False)


def _multiply(
    total: Accumulator, a: Matrix, b: Matrix, precision: Precision, *, overwrite: bool, manual: bool, is_new: bool
) -> None:
    _check(total, a, b, precision)
    total._check_may_change()
    if precision == "split" and not overwrite:  # tensor cores cut off what they add, so a long sum is kept outside them
        part = Accumulator(
            current().variable(total.dtype, total._registers.count).whole, total.layout, total.transposed
        )
        _multiply(part, a, b, precision, overwrite=True, manual=False, is_new=True)
        total += part
        return
    if total.transposed:
        total, a, b = Accumulator(total._registers, total.layout.T, False), b.T, a.T
    a, b = _of_one_type(total, a, b)
    with tf32_product(a, b) if precision == "tf32" else nullcontext():
        _issue(total, a, b, precision, overwrite=overwrite, manual=manual, is_new=is_new)


def _issue(
    total: Accumulator, a: Matrix, b: Matrix, precision: Precision, *, overwrite: bool, manual: bool, is_new: bool
) -> None:
    on_tensor_cores = a.dtype is not dtypes.float32 or precision != "ieee"
    reads_shared = may_read_shared() if precision == "tf32" else a.dtype is not dtypes.float32
    trace = current()
    if reads_shared and a.dtype.size < 8 and trace.target.has(Feature.WGMMA):
        if not (reason := why_not_wgmma(total, a, b)):
            return multiply_by_warpgroups(total, a, b, overwrite, manual, is_new)
        trace.note(f"This product is by mma.sync, and not by the faster wgmma: {reason}.")
    if reads_shared and a.dtype.size < 8 and trace.target.has(Feature.TCGEN05) and not trace.findings.why_not_tcgen05:
        if suits_tcgen05(total, a, b):
            return multiply_in_tensor_memory(total, a, b, overwrite)
        trace.note(f"This product is by mma.sync, and not by the faster tcgen05: {why_not_tcgen05(total, b)}.")
    if overwrite:
        total.set(0)
    instructions, depth = _warp_instructions(total, a, b, precision) if on_tensor_cores else [], a.shape[1]
    if not instructions:
        _warn_if_another_type_is_faster(a.dtype)
        return multiply_by_fma(total, a, b)
    return multiply_by_warps(_first_that_divides(instructions, depth, a.dtype), total, a, b)


def _first_that_divides(instructions: list[MmaSync], depth: int, dtype: DType) -> MmaSync:
    for instruction in instructions:
        if depth % instruction.k == 0:
            return instruction
    step = min(instruction.k for instruction in instructions)
    raise InvalidValueError(
        f"The depth of a {dtype} mma on {current().target} is a multiple of {step}; {depth} is not.",
        f"A depth of {-(-depth // step) * step} works: tiles load zeros past a tensor's edge.",
    )


def operand_layout(total: Accumulator, depth: int, dtype: object) -> ThreadLayout:
    """The layout in which `mma` takes a 16-bit A from registers with no data moved; or B, if `total` is transposed."""
    element = as_dtype(dtype)
    if not isinstance(total, Accumulator) or element not in (dtypes.float16, dtypes.bfloat16):
        raise InvalidTypeError(
            f"operand_layout takes a tw.accumulator, and float16 or bfloat16; not {total!r} and {element}."
        )
    if total.transposed:
        return operand_layout(Accumulator(total._registers, total.layout.T, False), depth, element).T
    depth, in_registers = positive_int(depth, "depth"), as_value(0, element)
    if not (instructions := _warp_instructions(total, in_registers, in_registers, "ieee")):
        return whole_rows(total.layout, depth)
    instruction = _first_that_divides(instructions, depth, element)
    repeats = total.layout.registers[len(warp_fragment(instruction, "c").registers) :]
    return layout_of_a(total.layout, repeats, warp_fragment(instruction, "a"), depth)


@also_complex
def dot(
    a: Matrix,
    b: Matrix,
    *,
    warps: tuple[int, int] | None = None,
    transposed: bool = False,
    precision: Precision = "ieee",
) -> Accumulator:
    """`a @ b` in a new accumulator, with no time spent on zeroing it.

    `warps` and `transposed` are as for `accumulator`, and the operands and `precision` as for `mma`.
    """
    _check_operands(a, b)
    total = new_accumulator((*a.shape[:1], *b.shape[1:]), _accumulator_type(a.dtype), warps, transposed, zeroed=False)
    _multiply(total, a, b, precision, overwrite=True, manual=False, is_new=True)
    return total


def _warn_if_another_type_is_faster(dtype: DType) -> None:
    target = current().target
    if dtype is dtypes.bfloat16:
        how = "has tensor cores for" if target.has(Feature.MMA_VOLTA) else "converts in one instruction"
        message = f"{target} has no {dtype} arithmetic, so it is multiplied as float32."
        hint = f"float16, which {target} {how}, is faster."
        current().warn(dtype, message, hint, current().line())


def mma_wait(*totals: Accumulator, pending: int = 0) -> None:
    """Waits until all but the newest `pending` calls of `mma` are done. Name the accumulators that this frees."""
    trace, groups = current(), pending_groups(pending)
    if trace.target.has(Feature.WGMMA):
        trace.run(WaitGroups(Unit.WGMMA, groups))
        for total in totals:
            pin(total._registers)
