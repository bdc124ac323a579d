"""What a thread can ask about itself and its launch, and instructions that exist only for the compiler."""

from dataclasses import dataclass

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import OutOfBoundsError
from tilewright.isa.base import Asm, Instruction, Operands, Traits, Varies, constraint
from tilewright.isa.machine import RANK_SHIFT, Array, Machine
from tilewright.isa.resources import BlockBarriers, Buffer, Parameter
from tilewright.targets import Feature

_BUILT_IN = {"tid": "threadIdx", "ctaid": "blockIdx", "nctaid": "gridDim"}
_VARIES = {
    "tid.x": Varies.IN_BLOCK,
    "ctaid.x": Varies.GRID | Varies.CLUSTER_X,
    "ctaid.y": Varies.GRID | Varies.CLUSTER_Y,
    "ctaid.z": Varies.GRID,
    "clusterid.x": Varies.GRID,
    "cluster_ctaid.x": Varies.CLUSTER_X,
    "cluster_ctaid.y": Varies.CLUSTER_Y,
    "cluster_ctarank": Varies.CLUSTER_X | Varies.CLUSTER_Y,
}


@dataclass(frozen=True)
class SpecialRegister(Instruction):
    name: str
    stays: bool = False  # NVRTC may not move it, and so nor what is worked out from it

    @property
    def traits(self) -> Traits:
        needs = Feature.CLUSTERS if "cluster" in self.name else Feature.NONE
        return Traits(pure=True, adds=_VARIES.get(self.name, Varies.NEVER), needs=needs)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        register, _, axis = self.name.partition(".")
        if register in _BUILT_IN and not self.stays:
            return f"{outputs[0][0]} = {_BUILT_IN[register]}.{axis};"
        asm = Asm()
        return asm.statement(f"mov.u32 {asm.write('r', outputs[0])}, %%{self.name};", pure=not self.stays)

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return np.reshape(machine.special(self.name), (-1, 1))


@dataclass(frozen=True)
class GroupIndex(Instruction):
    """Input: a warp's index in the block. Gives its group's, where groups of `warps` follow from `first_warp` on."""

    first_warp: int
    warps: int

    traits = Traits(pure=True)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = ({inputs[0][0]} - {self.first_warp}) >> {self.warps.bit_length() - 1};"

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return np.asarray((inputs[0] - self.first_warp) // self.warps)


@dataclass(frozen=True)
class KnownUniform(Instruction):
    """A move of what the threads that work together, in all of a cluster's blocks, are known to have alike."""

    traits = Traits(pure=True, removes=Varies.IN_CLUSTER)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = {inputs[0][0]};"

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class ReadParameter(Instruction):
    parameter: Parameter

    traits = Traits(pure=True)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = {self.parameter.name};"

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return np.full((1, 1), machine.parameter(self.parameter), self.parameter.dtype.numpy)


@dataclass(frozen=True)
class BufferAddress(Instruction):
    buffer: Buffer

    traits = Traits(pure=True)
    helpers = ("extern __shared__ __align__(1024) unsigned char shared_memory[];",)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = (int)__cvta_generic_to_shared(shared_memory) + {self.buffer.offset};"

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return np.full((1, 1), (machine.special("cluster_ctarank") << RANK_SHIFT) + self.buffer.offset)


@dataclass(frozen=True)
class BarrierNumber(Instruction):
    barriers: BlockBarriers

    traits = Traits(pure=True)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return f"{outputs[0][0]} = {self.barriers.first};"

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return np.full((1, 1), self.barriers.first)


@dataclass(frozen=True)
class PinRegisters(Instruction):
    """Stops the C++ compiler from moving uses of these registers across a neighbouring fence or wait."""

    dtype: DType

    traits = Traits(in_place=True)

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm = Asm()
        asm.update(constraint(self.dtype), outputs[0])
        return asm.statement("")

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class MarkSpare(Instruction):
    """Costs nothing on the GPU. Input: whether these threads repeat a task whose results are thrown away."""

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return ""

    def execute(self, machine: Machine, *inputs: Array) -> None:
        machine.mark_spare(inputs[0][:, 0])


@dataclass(frozen=True)
class Check(Instruction):
    """Costs nothing on the GPU."""

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        return ""


@dataclass(frozen=True)
class CheckIndex(Check):
    """In the simulator, an index outside `0 <= index < size` is an error."""

    what: str

    def execute(self, machine: Machine, *inputs: Array) -> None:
        index, size = inputs
        outside = (index < 0) | (index >= size)
        if outside.any():
            raise OutOfBoundsError(
                f"Index {index[outside][0]} is out of bounds for {self.what}, whose size is {size[outside][0]}."
            )
