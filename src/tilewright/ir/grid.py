"""How many blocks a kernel is launched with."""

from tilewright.ir.nodes import Op, ops
from tilewright.ir.program import Program
from tilewright.isa.special import SpecialRegister

Grid = tuple[int, int, int]


def asks_for_its_block(program: Program) -> Op | None:
    """Where its author's code first does. What a timeline adds has the kernel's own line."""
    for op in (op for op in ops(program.body) if op.line is not program.line):
        if isinstance(op.instruction, SpecialRegister) and op.instruction.name.startswith("ctaid"):
            return op
    return None
