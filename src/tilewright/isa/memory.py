"""Loads and stores by threads. The last input of each says which threads take part."""

from dataclasses import dataclass, field

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.isa.base import Asm, Instruction, Operands, Traits, Varies, braced, constraint, reinterpret
from tilewright.isa.cache_hints import Hinted
from tilewright.isa.fences import between_fences
from tilewright.isa.machine import Array, Machine, Ordering, Space
from tilewright.targets import Feature


@dataclass(frozen=True)
class Access(Hinted):
    """Moves `width` values of `dtype` that lie side by side."""

    space: Space
    dtype: DType
    width: int = 1
    ordering: Ordering | None = field(default=None, kw_only=True)

    @property
    def size(self) -> int:
        return self.dtype.size * self.width

    @property
    def _needs(self) -> Feature:
        return Feature.CLUSTERS if self.space is Space.CLUSTER else Feature.NONE

    @property
    def _order(self) -> str:
        if not (ordering := self.ordering):
            return ""
        return "volatile." if ordering.by_fences else f"{ordering.order}.{ordering.scope.ptx}."

    def _ordered(self, statement: str) -> str:
        return between_fences(self.ordering, statement) if self.ordering and self.ordering.by_fences else statement

    @property
    def _suffix(self) -> str:
        vector = f".v{self.width}" if self.width > 1 else ""
        return f"{self._order}{self.space.value}{self._hint}{vector}.b{8 * self.dtype.size}"

    def _address(self, asm: Asm, inputs: Operands) -> str:
        return f"[{asm.read('l' if self.space is Space.GLOBAL else 'r', inputs[0])}]"


@dataclass(frozen=True)
class Load(Access):
    """Inputs: address, guard. A guarded-off thread gets zeros."""

    @property
    def traits(self) -> Traits:
        adds = Varies.NEVER if self.space is Space.GLOBAL else Varies.ALWAYS & ~Varies.IN_BLOCK
        return Traits(
            reads=self.space, adds=Varies.ALWAYS if self.ordering else adds, needs=self._needs, ordering=self.ordering
        )

    @property
    def opcode(self) -> str:
        return f"ld.{self._suffix}"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm, guard = Asm(), inputs[1][0]
        # PTX has no 8-bit registers.
        held, results = (dtypes.uint16, ["byte"]) if self.dtype.size == 1 else (self.dtype, outputs[0])
        registers = (asm.write if guard == "true" else asm.update)(constraint(held), results)
        operands = f"{braced(registers)}, {self._address(asm, inputs)}{self._policy(asm)}"
        text = self._ordered(asm.statement(f"{self.opcode} {operands};", guard=guard))
        if guard != "true":
            text = f"{' = '.join(results)} = 0; {text}"
        return f"{{ unsigned short byte; {text} {outputs[0][0]} = byte; }}" if self.dtype.size == 1 else text

    def execute(self, machine: Machine, *inputs: Array) -> Array:
        addresses, active = inputs
        if self.space is Space.SHARED:
            machine.count_bank_conflicts(addresses, self.size, active)
        data = machine.load(self.space, addresses, self.size, active)
        return reinterpret(data.reshape(len(addresses), -1), self.dtype.numpy)


@dataclass(frozen=True)
class Store(Access):
    """Inputs: address, values, guard."""

    @property
    def traits(self) -> Traits:
        return Traits(writes=self.space, needs=self._needs, ordering=self.ordering)

    @property
    def opcode(self) -> str:
        return f"st.{self._suffix}"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm = Asm()
        address = self._address(asm, inputs)
        if self.dtype.size == 1:
            registers = asm.read("h", [f"(unsigned short){inputs[1][0]}"])
        else:
            registers = asm.read(constraint(self.dtype), inputs[1])
        ptx = f"{self.opcode} {address}, {braced(registers)}{self._policy(asm)};"
        return self._ordered(asm.statement(ptx, guard=inputs[2][0]))

    def execute(self, machine: Machine, *inputs: Array) -> None:
        addresses, values, active = inputs
        if self.space is Space.SHARED:
            machine.count_bank_conflicts(addresses, self.size, active)
        machine.store(self.space, addresses, reinterpret(values, np.uint8).reshape(*addresses.shape, -1), active)


# CUDA 12's compiler can crash on a prefetch for sm_120 and sm_121. It is only a hint, so there it is left out.
_CAN_PREFETCH = """__device__ constexpr bool can_prefetch() {
#if __CUDACC_VER_MAJOR__ < 13 && __CUDA_ARCH__ / 100 == 12
  return false;
#else
  return true;
#endif
}"""


@dataclass(frozen=True)
class Prefetch(Instruction):
    """Inputs: address, guard."""

    cache: str

    @property
    def helpers(self) -> tuple[str, ...]:
        return (_CAN_PREFETCH,)

    @property
    def opcode(self) -> str:
        return f"prefetch.global.{self.cache}"

    def cuda(self, outputs: Operands, inputs: Operands) -> str:
        asm = Asm()
        statement = asm.statement(f"{self.opcode} [{asm.read('l', inputs[0])}];", guard=inputs[1][0])
        return f"if constexpr (can_prefetch()) {{ {statement} }}"
