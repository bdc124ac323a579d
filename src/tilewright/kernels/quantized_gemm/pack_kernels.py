"""The kernels that put weights in the packed order, and take them out of it again."""

from enum import IntEnum
from functools import reduce
from operator import or_
from typing import Any

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.quantized_gemm.dequantize import Encoding
from tilewright.kernels.quantized_gemm.formats import (
    CHUNK_WORDS,
    PANEL_ROWS,
    ROW_WORDS,
    TOP_EXPONENT,
    Weights,
    moved_bits,
)
from tilewright.kernels.quantized_gemm.storage import Storage

_WORDS, _ROWS, _COLUMNS = 4 * CHUNK_WORDS, 128, 1024  # in a task
_NAN = float("nan")
LARGEST_FLOAT_ZERO = 1000  # past it, a weight would overflow as it is widened to float16


class Finding(IntEnum):
    """What packing learns of its input. Each has an element, which is zero, or one more than a row or group."""

    BAD_CODE = 0
    BAD_ZERO = 1
    BAD_GROUP = 2
    REORDERED_GROUP = 3
    UNUSUAL_ZERO = 4  # any but the format's default


def _numbered(count: int, task: Any) -> tw.Value:
    return tw.indices(tw.zeros(count))[0] + task * count  # type: ignore[no-any-return]


def _note(findings: tw.Tensor, finding: Finding, found: tw.Value, where: Any) -> None:
    if (last := tw.where(found, where, -1).max()) >= 0 and tw.thread_index() == 0:
        tw.atomic_max(findings, int(finding), last + 1)


@tw.kernel(warps=4)
def sort_columns(group_index: tw.Tensor, order: tw.Tensor, findings: tw.Tensor, size: tw.Value) -> None:
    """Lists the columns group by group. Each group must have `size` of them, but for the last, which has the rest."""
    for group in tw.tasks(tw.cdiv(order.shape[0], size)):
        first, count = group * size, 0
        wanted = tw.minimum(order.shape[0] - first, size)
        for step in range(tw.cdiv(order.shape[0], _COLUMNS)):
            column = _numbered(_COLUMNS, step)
            is_own = (group_index[column] == group) & (column < order.shape[0])
            rank = count + tw.cumsum(is_own.astype(tw.int32), 0) - 1
            order[tw.where(is_own & (rank < wanted), first + rank, -1)] = column
            _note(findings, Finding.REORDERED_GROUP, is_own & (first + rank != column), group)
            count += is_own.sum()
        if tw.thread_index() == 0 and count != wanted:
            tw.atomic_max(findings, int(Finding.BAD_GROUP), group + 1)


@tw.kernel(warps=4)
def reset_bad_order(order: tw.Tensor, findings: tw.Tensor) -> None:
    """So that it is a permutation, and the NaN that every row then gives reaches every column."""
    if findings[int(Finding.BAD_GROUP)] > 0:
        for task in range(order.grid(_COLUMNS)[0]):
            tw.store(order.tile(_COLUMNS, task), _numbered(_COLUMNS, task))


@tw.kernel(warps=4)
def pack_groups(
    scales: tw.Tensor,
    zeros: tw.Tensor | None,
    tensor_scale: Any,
    packed: Weights,
    factors: tw.Tensor,
    findings: tw.Tensor,
    repeats: tw.Value,
    rows_per_scale: tw.Value,
    *,
    encoding: Encoding,
    storage: Storage,
    is_signed: bool = False,
    divides: bool = False,
) -> None:
    """Stores each scale and zero point `repeats` times.

    A row gets two `factors`: the product's, which is NaN if anything is wrong with the row, and the one for unpacking.
    """
    form, groups, top = encoding.format, scales.shape[1], TOP_EXPONENT[scales.dtype]
    for task in tw.tasks(packed.scales.grid(_ROWS)[1]):
        row = _numbered(_ROWS, task)
        own = tw.where(row < factors.shape[1], row // rows_per_scale, -1)
        largest, is_bad = tw.zeros(_ROWS), (row >= 0) & (tw.atomic_load(findings, int(Finding.BAD_GROUP)) > 0)
        for group in range(groups):
            size = abs(scales[own, group].astype(tw.float32))
            is_bad |= ~(size < float("inf"))
            largest = tw.maximum(largest, tw.where(size < float("inf"), size, 0))
        # To lower a row's scales would round its subnormal ones, but e4m3's codes leave no room above the top.
        exponent = tw.clamp((largest.view(tw.int32) >> 23) - 127, -126, top + (form.name == "e4m3"))
        factor = (exponent + 127 << 23).view(tw.float32)
        is_rows_own = groups == 1 and not form.group  # such a scale is applied to the sums, and is never rounded
        if is_rows_own:
            factor = scales[own, 0].astype(tw.float32)

        def stored(group: Index) -> tw.Value:
            scale = scales[own, group]
            if scales.dtype is not tw.float8_e4m3fn:
                raised = scale.astype(tw.float64) * 2.0**top / factor.astype(tw.float64)
                scale = tw.where(is_rows_own, 2.0**top, raised).astype(scales.dtype)
            return scale  # type: ignore[no-any-return]

        has_bad_zero = has_unusual_zero = row < 0
        for span in range(packed.scales.shape[0]):
            if form.group:
                places = form.scale_bytes()
                parts = [stored(span * len(places) + i).view(tw.uint8) for i in range(len(places))]
                shifted = [part.astype(tw.uint32) << 8 * place for part, place in zip(parts, places, strict=True)]
                packed.scales[span, row] = reduce(or_, shifted).astype(packed.scales.dtype)
            else:
                packed.scales[span, row] = stored(span // repeats)
            if zeros and packed.zeros:
                zero = storage.read(zeros, own, span // repeats, form.bits)
                if packed.zeros.dtype.is_integer:
                    exact = zero.astype(tw.float32) + form.middle * is_signed
                    zero = exact.astype(tw.uint8)
                    has_bad_zero |= zero != exact
                else:
                    has_bad_zero |= ~(abs(zero.astype(tw.float32)) <= LARGEST_FLOAT_ZERO)
                has_unusual_zero |= zero != form.middle
                packed.zeros[span, row] = zero
        _note(findings, Finding.BAD_ZERO, has_bad_zero & (own >= 0), row)
        _note(findings, Finding.UNUSUAL_ZERO, has_unusual_zero & (own >= 0), row)

        kept = factor
        if scales.dtype is tw.float8_e4m3fn:  # whose range is small enough as it is
            kept = tensor_scale[row] if isinstance(tensor_scale, tw.Tensor) else tw.full(_ROWS, tensor_scale)
            kept = 1 / kept if divides else kept
            factor = kept * 2.0**top
        factors[0, row], factors[1, row] = tw.where(is_bad | has_bad_zero, _NAN, factor), kept


def _pairs_of(words: tw.Tensor, panel: tw.Value, task: tw.Value, encoding: Encoding) -> tuple[Any, ...]:
    """A task's tile of the words, each one's row, and the first column of each of its pairs."""
    place = _numbered(_WORDS, task)
    row = panel * PANEL_ROWS + place // ROW_WORDS % PANEL_ROWS
    first = place // CHUNK_WORDS * encoding.format.chunk + place % ROW_WORDS * 2
    return words.tile(_WORDS, (panel, task)), row, [first + 8 * j for j in range(len(encoding.format.places))]


def _original(column: tw.Value, order: tw.Tensor | None) -> tw.Value:
    return tw.where(column < order.shape[0], order[column], -1) if order else column


def _times_sign(pair: tw.Value, signs: tw.Tensor | None, row: Any, column: Any, encoding: Encoding) -> tw.Value:
    """Two fp4 codes, negated where their group's byte of `signs` has its top bit set. The product can then skip it."""
    if not (signs and encoding.format.group):
        return pair
    negative: tw.Value = signs[row, column // encoding.format.group] >> 7
    return pair ^ negative.astype(tw.uint32) * 0x80008


@tw.kernel(warps=8)
def pack_codes(
    codes: tw.Tensor,
    signs: tw.Tensor | None,
    order: tw.Tensor | None,
    words: tw.Tensor,
    factors: tw.Tensor,
    findings: tw.Tensor,
    *,
    encoding: Encoding,
    storage: Storage,
    is_signed: bool = False,
) -> None:
    form = encoding.format
    for panel, task in tw.tasks(words.grid(_WORDS), band=1):
        tile, row, columns = _pairs_of(words, panel, task, encoding)
        word, largest = tw.zeros(_WORDS, tw.uint32), tw.zeros(_WORDS, tw.uint8)
        for column, places in zip(columns, form.places, strict=True):
            pair: Any = 0
            for half in (0, 1):
                code = storage.read(codes, row, _original(column + half, order), form.bits).view(tw.uint8)
                largest = tw.maximum(largest, code & 0x7F if form.name == "e4m3" else code)
                pair |= (code ^ form.middle * is_signed).astype(tw.uint32) << 16 * half
            word |= moved_bits(_times_sign(pair, signs, row, column, encoding), range(form.bits), places)
        tw.store(tile, word)
        if form.name != "int8":
            is_bad = largest > (15 if form.bits == 4 else 0x7E)  # or NaN, which widening would make a number
            tw.atomic_swap(factors[0], tw.where(is_bad, row, -1), _NAN)
            if form.bits == 4:
                _note(findings, Finding.BAD_CODE, is_bad, row)


@tw.kernel(warps=8)
def unpack_codes(
    words: tw.Tensor, signs: tw.Tensor | None, order: tw.Tensor | None, codes: tw.Tensor, *, encoding: Encoding
) -> None:
    form = encoding.format
    for panel, task in tw.tasks(words.grid(_WORDS), band=1):
        tile, row, columns = _pairs_of(words, panel, task, encoding)
        word = tw.load(tile, like=row)
        for column, places in zip(columns, form.places, strict=True):
            pair = _times_sign(moved_bits(word, places, range(form.bits)), signs, row, column, encoding)
            for half in (0, 1):
                codes[row, _original(column + half, order)] = (pair >> 16 * half).astype(tw.uint8).view(codes.dtype)


@tw.kernel(warps=4)
def unpack_groups(
    packed: Weights,
    factors: tw.Tensor,
    scales: tw.Tensor,
    zeros: tw.Tensor | None,
    tensor_scale: tw.Tensor | None,
    repeats: tw.Value,
    *,
    encoding: Encoding,
) -> None:
    form = encoding.format
    for task in tw.tasks(tw.cdiv(scales.shape[0], _ROWS)):
        row = _numbered(_ROWS, task)
        factor = factors[1, row]
        for group in range(scales.shape[1]):
            if form.group:
                places = form.scale_bytes()
                span, number = divmod(group, len(places))
                place = sum(tw.where(number == i, each, 0) for i, each in enumerate(places))
                scale = (packed.scales[span, row] >> 8 * place).astype(tw.uint8).view(scales.dtype)
            else:
                scale = packed.scales[group * repeats, row]
            if not tensor_scale:
                lowered = scale.astype(tw.float64) * 2.0 ** -TOP_EXPONENT[scales.dtype]
                scale = (lowered * factor.astype(tw.float64)).astype(scales.dtype)
            scales[row, group] = scale
            if zeros and packed.zeros:
                zeros[row, group] = packed.zeros[group * repeats, row]
        if tensor_scale:
            tensor_scale[row] = factor


@tw.kernel(warps=4)
def list_groups(order: tw.Tensor, group_index: tw.Tensor, size: tw.Value) -> None:
    """Undoes `sort_columns`."""
    for task in tw.tasks(tw.cdiv(order.shape[0], _COLUMNS)):
        place = _numbered(_COLUMNS, task)
        group_index[_original(place, order)] = place // size
