"""Conversions between types, by value and by bits."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, c_type
from tilewright.isa.base import Asm, Instruction, Operands, Traits, constraint, reinterpret
from tilewright.isa.machine import Array, Machine
from tilewright.targets import Feature


@dataclass(frozen=True)
class Cast(Instruction):
    """Between types that C has. A float becomes an integer by truncation, clamped, with NaN as 0."""

    source: DType
    result: DType

    traits = Traits(pure=True)

    @property
    def opcode(self) -> str:
        return f"cvt.{self.result.short}.{self.source.short}"

    @property
    def _truncates(self) -> bool:
        return self.source.is_float and self.result.is_integer

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        result, source = outputs[0][0], inputs[0][0]
        if not self._truncates:
            return f"{result} = ({c_type(self.result)}){source};"
        # C leaves a value out of range undefined; the instruction clamps it, but not NaN alike for all types.
        asm, wide = Asm(), dtypes.SIGNED[max(self.result.size, 2)]
        operands = f"{asm.write(constraint(wide), ['whole'])}, {asm.read(constraint(self.source), [source])}"
        convert = asm.statement(f"cvt.rzi.{self.result.short}.{self.source.short} {operands};", pure=True)
        return f"{{ {c_type(wide)} whole; {convert} {result} = {source} == {source} ? whole : 0; }}"

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        (values,) = inputs
        if not self._truncates:
            return values.astype(self.result.numpy)
        limits = np.iinfo(self.result.numpy)
        too_large = values >= limits.max + 1.0
        inside = np.where(too_large | np.isnan(values), 0, np.maximum(values, limits.min))
        return np.where(too_large, self.result.numpy.type(limits.max), inside.astype(self.result.numpy))


WIDEN_F16 = """__device__ inline float from_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}"""
_WIDEN = {
    dtypes.float16: WIDEN_F16,
    dtypes.bfloat16: """__device__ inline float from_bf16(unsigned short bits) {
  return __uint_as_float((unsigned)bits << 16);
}""",
    dtypes.float8_e5m2: """__device__ inline float from_e5m2(unsigned char bits) {
  return from_f16(bits << 8);
}""",
    dtypes.float8_e4m3fn: """__device__ inline float from_e4m3(unsigned char bits) {
  return from_f16((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.f;
}""",
    dtypes.float8_e8m0fnu: """__device__ inline float from_e8m0(unsigned char bits) {
  return __uint_as_float(bits == 0xff ? 0x7fffffff : bits ? bits << 23 : 0x400000);  // 2^-127 is subnormal
}""",
}


@dataclass(frozen=True)
class Widen(Instruction):
    """A narrow float to float32, exactly."""

    source: DType

    traits = Traits(pure=True)

    @property
    def opcode(self) -> str:
        return f"cvt.f32.{self.source.short}"

    @property
    def helpers(self) -> tuple[str, ...]:
        return (WIDEN_F16, _WIDEN[self.source])

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = from_{self.source.short}({inputs[0][0]});"

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        return inputs[0].astype(np.float32)


_PAIR_TO_F16 = """__device__ inline unsigned e4m3_pair_to_f16(unsigned high_bytes) {
  unsigned size = (high_bytes & 0x7f007f00) >> 1;
  unsigned nan = (size + 0x00800080) & 0x40004000;
  unsigned pair = size | nan | (high_bytes & 0x80008000);
  asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));  // by 256, the ratio of the two biases
  return pair;
}"""


@dataclass(frozen=True)
class WidenToFloat16(Instruction):
    """A word of four fp8 to two words of float16, exactly, with instructions that every target has."""

    source: DType
    traits = Traits(pure=True)
    helpers = (_PAIR_TO_F16,)

    @property
    def opcode(self) -> str:
        return f"cvt.f16x4.{self.source.short}x4"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        finish = "e4m3_pair_to_f16" if self.source is dtypes.float8_e4m3fn else ""
        return " ".join(
            f"{result} = {finish}(__byte_perm({inputs[0][0]}, 0, {selector}));"
            for result, selector in zip(outputs[0], ("0x1404", "0x3424"), strict=True)
        )

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        return _as_float16(inputs[0], self.source)


@dataclass(frozen=True)
class WidenPair(Instruction):
    """Two fp8 to a word of float16, exactly."""

    source: DType
    traits = Traits(pure=True, needs=Feature.FP8)

    @property
    def opcode(self) -> str:
        return f"cvt.rn.f16x2.{self.source.short}x2"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm = Asm()
        return asm.statement(f"{self.opcode} {asm.write('r', outputs[0])}, {asm.read('h', inputs[0])};", pure=True)

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        return _as_float16(inputs[0], self.source)


def _as_float16(packed: Array, source: DType) -> Array:
    return reinterpret(reinterpret(packed, source.numpy).astype(np.float16), np.uint32)


_ROUND_BF16 = """__device__ inline unsigned short to_bf16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}"""
_ROUND_FP8 = """__device__ inline unsigned char to_fp8(float value, int fraction, int bias, float largest) {
  float size = fminf(fabsf(value), largest);
  int exponent = max((__float_as_int(size) >> 23) - 127, 1 - bias);
  int steps = __float2int_rn(size * __int_as_float((127 + fraction - exponent) << 23));
  int sign = __float_as_uint(value) >> 24 & 0x80;
  return value != value ? 0x7f : sign | (((exponent + bias - 1) << fraction) + steps);
}"""


def pair_conversion(dtype: DType) -> Feature:
    """What a target needs to round two floats to `dtype` in one instruction."""
    return Feature.FP8 if dtype.size == 1 else Feature.BF16


@dataclass(frozen=True)
class Narrow(Instruction):
    """float32 to a narrow float, to nearest even. fp8 saturates, infinities too, and keeps NaN.

    `paired` converts two at a time, into one unsigned integer; without it, the conversion is one that every target has.
    """

    result: DType
    paired: bool

    @property
    def traits(self) -> Traits:
        return Traits(pure=True, needs=pair_conversion(self.result) if self.paired else Feature.NONE)

    @property
    def opcode(self) -> str:
        saturate = ".satfinite" if self.result.size == 1 else ""
        return f"cvt.rn{saturate}.{self.result.short}{'x2' if self.paired else ''}.f32"

    @property
    def helpers(self) -> tuple[str, ...]:
        if self.paired or self.result is dtypes.float16:
            return ()
        return (_ROUND_FP8 if self.result.size == 1 else _ROUND_BF16,)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm, results, values = Asm(), outputs[0], inputs[0]
        if self.paired:
            pair = asm.write(constraint(dtypes.UNSIGNED[2 * self.result.size]), results)
            return asm.statement(f"{self.opcode} {pair}, {asm.read('f', values[::-1])};", pure=True)
        if self.result is dtypes.float16:
            return asm.statement(f"{self.opcode} {asm.write('h', results)}, {asm.read('f', values)};", pure=True)
        if self.result is dtypes.bfloat16:
            return f"{results[0]} = to_bf16({values[0]});"
        info = ml_dtypes.finfo(self.result.numpy)
        return f"{results[0]} = to_fp8({values[0]}, {info.nmant}, {1 - info.minexp}, {float(info.max)}f);"

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        (values,) = inputs
        if self.result.size == 1:
            largest = float(ml_dtypes.finfo(self.result.numpy).max)
            values = np.clip(values, -largest, largest)
        narrow = values.astype(self.result.numpy)
        return reinterpret(narrow, dtypes.UNSIGNED[2 * self.result.size].numpy) if self.paired else narrow


_ROUND_E8M0 = """__device__ inline unsigned char to_e8m0(float value) {
  unsigned size = __float_as_uint(value) & 0x7fffffff;
  return value != value ? 0xff : size < 0x600000 ? 0 : min((size + 0x400000) >> 23, 0xfeu);
}"""


@dataclass(frozen=True)
class NarrowToPowerOfTwo(Instruction):
    """A float32's magnitude to the nearest e8m0, with ties upwards. It saturates at both ends, and keeps NaN."""

    traits = Traits(pure=True)
    opcode = "cvt.rna.satfinite.e8m0.f32"
    helpers = (_ROUND_E8M0,)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = to_e8m0({inputs[0][0]});"

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        (values,) = inputs
        fraction, exponent = np.frexp(np.clip(np.abs(values.astype(np.float64)), 2.0**-127, 2.0**127))
        bits = np.where(np.isnan(values), 0xFF, exponent + 126 + (fraction >= 0.75))
        return bits.astype(np.uint8).view(dtypes.float8_e8m0fnu.numpy)


_TO_BITS = {dtypes.float32: "__float_as_uint({})", dtypes.float64: "__double_as_longlong({})"}
_FROM_BITS = {dtypes.float32: "__uint_as_float({})", dtypes.float64: "__longlong_as_double({})"}


@dataclass(frozen=True)
class Bitcast(Instruction):
    """The same bytes as another type: packs narrow elements into words, low first, or unpacks them."""

    source: DType
    result: DType

    traits = Traits(pure=True)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm, results, sources = Asm(), outputs[0], inputs[0]
        if self.source.size == 2 and self.result is dtypes.uint32:
            return asm.statement(f"mov.b32 {asm.write('r', results)}, {{{asm.read('h', sources)}}};", pure=True)
        if self.source is dtypes.uint32 and self.result.size == 2:
            return asm.statement(f"mov.b32 {{{asm.write('h', results)}}}, {asm.read('r', sources)};", pure=True)
        convert = _FROM_BITS.get(self.result, "{}").format
        if self.source.size == self.result.size:
            return f"{results[0]} = {convert(_TO_BITS.get(self.source, '{}').format(sources[0]))};"
        whole = c_type(dtypes.UNSIGNED[max(self.source.size, self.result.size)])
        part = c_type(dtypes.UNSIGNED[self.source.size])
        bits = " | ".join(
            f"({whole})({part}){_TO_BITS.get(self.source, '{}').format(source)} << {8 * self.source.size * i}"
            for i, source in enumerate(sources)
        )
        return " ".join(
            f"{result} = {convert(f'({bits}) >> {8 * self.result.size * i}')};" for i, result in enumerate(results)
        )

    def execute(self, machine: Machine | None, *inputs: Array) -> Array:
        return reinterpret(inputs[0], self.result.numpy)
