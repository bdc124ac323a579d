"""`scaled_mma`: products of fp8 or fp4 with a scale for each short block of the depth, applied by the tensor cores."""

from dataclasses import replace

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.values import Operand
from tilewright.isa.descriptors import DEPTH_BYTES
from tilewright.isa.mma_scaled import SCALE_FRAGMENTS, SCALES_IN_WORD, ScaledMmaSync
from tilewright.isa.tensor_core import SCALE_BLOCKS, check_microscaled
from tilewright.language.core.conversions import bitcast
from tilewright.language.core.indices import positive_int
from tilewright.language.core.trace import current
from tilewright.language.frontend.merging import Divisors
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.shared_access import read_shared
from tilewright.language.mma.accumulators import Accumulator, warp_fragment
from tilewright.language.mma.mma_sync import layout_of_a, multiply_by_warps
from tilewright.language.mma.tcgen05_planned import multiply_scaled_in_tensor_memory
from tilewright.layouts.memory import MemoryLayout
from tilewright.layouts.thread import positions, registers_at
from tilewright.targets import TARGETS, Feature, Target

_PATCH_ROWS = 128
_PATCH_BYTES = _PATCH_ROWS * SCALES_IN_WORD


def has_scaled_mma(target: Target) -> bool:
    return target.has(Feature.TCGEN05) or target.has(Feature.MMA_F8F6F4)


def as_scales(vector: SharedTile, rows: int, dtype: object) -> SharedTile:
    """The bytes of a shared vector as `[rows, blocks]` scales of `dtype`, in the order that tensor cores read.

    That is in patches of 128 rows by 4 blocks, along the blocks first. Within a patch, block `j` of row `r` is
    byte `16 * (r % 32) + 4 * (r // 32) + j`.
    """
    if not isinstance(vector, SharedTile) or len(vector.shape) != 1:
        raise InvalidTypeError(f"as_scales takes a shared tile of one axis, not {vector!r}.")
    element = as_dtype(dtype)
    if element not in SCALE_BLOCKS:
        raise InvalidTypeError(f"Block scales are {' or '.join(map(str, SCALE_BLOCKS))}, not {element}.")
    if positive_int(rows, "rows") % _PATCH_ROWS or vector._size_bytes % (rows * SCALES_IN_WORD):
        raise InvalidValueError(
            f"{vector._size_bytes} bytes are not {rows} rows of scales in whole patches.",
            f"A patch is {_PATCH_ROWS} rows of {SCALES_IN_WORD}.",
        )
    if vector._memory.swizzle or len(vector._memory.axes[0]) > 1 or not vector._starts_at(16, 1):
        raise InvalidValueError("as_scales takes a plain vector with no swizzle, from a multiple of 16 bytes on.")
    across = vector._size_bytes // (rows * SCALES_IN_WORD)
    down = (32, 16), (4, SCALES_IN_WORD), (rows // _PATCH_ROWS, across * _PATCH_BYTES)
    memory = MemoryLayout((down, ((SCALES_IN_WORD, 1), (across, _PATCH_BYTES))), 1)
    address = vector._unswizzled_address([0])
    return replace(
        vector, _address=address, dtype=element, _memory=memory, shape=memory.shape, _origin=(0, 0), _grain=Divisors()
    )


def scaled_mma(total: Accumulator, a: SharedTile, b: SharedTile, scale_a: SharedTile, scale_b: SharedTile) -> None:
    """`total += (a * scale_a) @ (b * scale_b)`, for shared tiles of fp8, or of fp4 packed along the depth.

    The scales are `[m, blocks]` and `[blocks, n]`: e8m0 for blocks of 32 numbers, or for fp4 e4m3 for blocks of 16.
    """
    _check(total, a, b, scale_a, scale_b)
    total._check_may_change()
    if total.transposed:
        total = Accumulator(total._registers, total.layout.T, False)
        a, b, scale_a, scale_b = b.T, a.T, scale_b.T, scale_a.T
    multiply = multiply_scaled_in_tensor_memory if current().target.has(Feature.TCGEN05) else _multiply_by_warps
    multiply(total, a, b, scale_a, scale_b)


def _check(total: Accumulator, a: SharedTile, b: SharedTile, scale_a: SharedTile, scale_b: SharedTile) -> None:
    if not has_scaled_mma(target := current().target):
        having = ", ".join(each.name for each in TARGETS.values() if has_scaled_mma(each))
        raise UnsupportedError(
            f"{target} has no block-scaled MMA; the targets that do are {having}.",
            "Multiply the scales into the operands and use tw.mma, as ops.scaled_matmul does there.",
        )
    if not isinstance(total, Accumulator) or total.dtype is not dtypes.float32:
        raise InvalidTypeError(f"scaled_mma adds to a tw.accumulator of float32, not {total!r}.")
    total._tile_layout("scaled_mma")
    for tile in (a, b, scale_a, scale_b):
        if not isinstance(tile, SharedTile) or len(tile.shape) != 2:
            raise InvalidTypeError(f"scaled_mma takes shared tiles of two axes, not {tile!r}.")
    check_microscaled(a.dtype, b.dtype, scale_a.dtype, scale_b.dtype)
    (m, depth), n = a.shape, b.shape[1]
    if b.shape[0] != depth or total.shape != (m, n):
        raise InvalidValueError(f"scaled_mma cannot add {a.shape} @ {b.shape} to an accumulator of {total.shape}.")
    block = SCALE_BLOCKS[scale_a.dtype] // a.dtype.numbers
    if depth % (SCALES_IN_WORD * block):
        raise InvalidValueError(
            f"The depth of this scaled_mma is a multiple of {SCALES_IN_WORD} blocks, "
            f"which is {SCALES_IN_WORD * block} bytes; {depth} is not."
        )
    if (scale_a.shape, scale_b.shape) != (wanted := ((m, depth // block), (depth // block, n))):
        raise InvalidValueError(
            f"The scales of {a.shape} @ {b.shape} are {wanted[0]} and {wanted[1]}, "
            f"not {scale_a.shape} and {scale_b.shape}."
        )


def _multiply_by_warps(
    total: Accumulator, a: SharedTile, b: SharedTile, scale_a: SharedTile, scale_b: SharedTile
) -> None:
    mma = ScaledMmaSync(16, 8, DEPTH_BYTES, a.dtype, b.dtype, total.dtype, total.dtype, scale=scale_a.dtype)
    for number in range(a.shape[1] // mma.k):
        word, first_byte = divmod(number * mma.blocks, SCALES_IN_WORD)
        if first_byte == 0:
            scales = _scale_words(mma, total, scale_a, 0, word), _scale_words(mma, total, scale_b.T, 1, word)
        x, y = a.tile((a.shape[0], mma.k), (0, number)), b.tile((mma.k, b.shape[1]), (number, 0))
        multiply_by_warps(replace(mma, first_byte=first_byte), total, x, y, *scales)


def _scale_words(mma: ScaledMmaSync, total: Accumulator, scales: SharedTile, axis: int, word: int) -> Operand:
    """For each instruction of a round, that word of the scales for its rows, or with `axis` 1 for its columns."""
    whole = total.layout.T if axis else total.layout
    repeats = whole.registers[len(warp_fragment(mma, "c").registers) :]
    layout = layout_of_a(whole, repeats, SCALE_FRAGMENTS[axis], SCALES_IN_WORD)
    words = bitcast(read_shared(scales.tile(layout.shape, (0, word)), layout)._operand, dtypes.uint32)
    corners = positions(repeats, 2) * np.array([1, 0])
    return words.pick(register // SCALES_IN_WORD for register in registers_at(layout, corners))
