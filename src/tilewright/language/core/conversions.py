"""Choosing the instructions that take registers from one type to another."""

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.ir.values import Operand, Registers
from tilewright.isa.convert import (
    Bitcast,
    Cast,
    Narrow,
    NarrowToPowerOfTwo,
    Widen,
    WidenPair,
    WidenToFloat16,
    pair_conversion,
)
from tilewright.language.core.trace import current
from tilewright.targets import Feature


def convert(operand: Operand, result: DType) -> Operand:
    """By value. Narrow floats go through float32."""
    trace, source, count = current(), operand.dtype, operand.count
    if source is result:
        return operand
    dtypes.refuse_packed(source, result)
    if source in dtypes.FP8 and result is dtypes.bfloat16 and count % 4 == 0:
        return convert(convert(operand, dtypes.float16), result)
    if source in dtypes.FP8 and result is dtypes.float16 and count % 2 == 0 and trace.target.has(Feature.FP8):
        pairs = bitcast(operand, dtypes.uint16)
        return bitcast(trace.compute(WidenPair(source), dtypes.uint32, count // 2, pairs, repeat=count // 2), result)
    if source in dtypes.FP8 and result is dtypes.float16 and count % 4 == 0:
        words = bitcast(operand, dtypes.uint32)
        return bitcast(
            trace.compute(WidenToFloat16(source), dtypes.uint32, count // 2, words, repeat=count // 4), result
        )
    if source.is_narrow_float:
        return convert(trace.compute(Widen(source), dtypes.float32, count, operand, repeat=count), result)
    if not result.is_narrow_float:
        return trace.compute(Cast(source, result), result, count, operand, repeat=count)
    floats = convert(operand, dtypes.float32)
    if result is dtypes.float8_e8m0fnu:
        return trace.compute(NarrowToPowerOfTwo(), result, count, floats, repeat=count)
    if count % 2 or not trace.target.has(pair_conversion(result)):
        return trace.compute(Narrow(result, paired=False), result, count, floats, repeat=count)
    pair = dtypes.UNSIGNED[2 * result.size]
    return bitcast(trace.compute(Narrow(result, paired=True), pair, count // 2, floats, repeat=count // 2), result)


def bitcast(operand: Operand, result: DType) -> Operand:
    """By bits: neighbouring registers are packed into wider ones, or each is split into narrower ones."""
    source = operand.dtype
    if source is result:
        return operand
    if dtypes.bool_ in (source, result):
        return convert(operand, result) if source.size == result.size else _through_bytes(operand, result)
    if isinstance(operand, Registers) and (runs := _runs_it_came_from(operand, result)):
        return bitcast(runs, result)
    total = operand.count * source.size
    repeat = total // max(source.size, result.size)
    return current().compute(Bitcast(source, result), result, total // result.size, operand, repeat=repeat)


def _through_bytes(operand: Operand, result: DType) -> Operand:
    return bitcast(bitcast(operand, dtypes.uint8), result)


def _runs_it_came_from(elements: Registers, word: DType) -> Operand | None:
    """What was just unpacked need not be packed element by element. Gives whole words, or the longest parts of them."""
    made_by = elements.variable.definition
    if not made_by or not isinstance(unpacking := made_by.instruction, Bitcast) or word.size <= elements.dtype.size:
        return None
    unit = word if unpacking.source is word else dtypes.UNSIGNED[min(unpacking.source.size, word.size)]
    packed = unit.size // elements.dtype.size
    if packed < 2:
        return None
    firsts = elements.indices[::packed]
    if any(first % packed for first in firsts) or elements.indices != tuple(
        f + i for f in firsts for i in range(packed)
    ):
        return None
    return bitcast(made_by.inputs[0], unit).pick(first // packed for first in firsts)
