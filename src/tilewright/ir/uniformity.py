"""Between which threads each variable, and the reaching of each node, may differ."""

from collections import defaultdict
from functools import reduce
from operator import or_

from tilewright.ir.nodes import Block, Body, Broadcast, Exit, If, Loop, Node, Op, Role, Scope
from tilewright.ir.values import Operand, Registers, Variable
from tilewright.isa.base import Varies
from tilewright.isa.special import GroupIndex

# Plain integers: arithmetic on an enum would be most of the time that tracing takes.
_IN_BLOCK, _WARP = Varies.IN_BLOCK.value, Varies.WARP.value


class Uniformity:
    """A role does not count as making its body vary: inside it, the role's warps are the block."""

    def __init__(self, body: Body, within: Scope | None = None) -> None:
        """Each group of the scope `within` counts as a block too."""
        self._within = within
        self._values: dict[Variable, int] = defaultdict(int)
        self._control: dict[Node, int] = defaultdict(int)
        self._exits: dict[object, int] = {}  # how having left each open block varies
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(body, 0, None)

    def of(self, *operands: Operand) -> Varies:
        return Varies(self._of(operands))

    def of_reaching(self, node: Node) -> Varies:
        """Between which threads it may differ whether, and how often, `node` runs."""
        return Varies(self._control[node])

    def _of(self, operands: tuple[Operand, ...]) -> int:
        varies = 0
        for operand in operands:
            if isinstance(operand, Registers):
                varies |= self._values[operand.variable]
        return varies

    def _assign(self, variable: Variable, varies: int) -> None:
        if varies & ~self._values[variable]:
            self._values[variable] |= varies
            self._changed = True

    def _visit(self, body: Body, branches: int, outside_role: set[object] | None) -> None:
        control = reduce(or_, self._exits.values(), branches)
        for node in body:
            self._control[node] = control
            if isinstance(node, Op):
                traits = node.instruction.traits
                varies = (self._of(node.inputs) | traits.adds._value_) & ~traits.removes._value_
                if isinstance(index := node.instruction, GroupIndex) and self._within:
                    first, warps, groups = self._within
                    is_of_whole_groups = index.warps % warps == (first - index.first_warp) % warps == 0
                    is_of_producers = index.first_warp >= first + warps * groups
                    varies &= ~(_WARP * (is_of_whole_groups or is_of_producers))
                for output in node.outputs:
                    self._assign(output.variable, varies | (0 if output.variable.definition else control))
                continue
            if isinstance(node, Broadcast):
                self._assign(node.result.variable, Varies.ALWAYS.value & ~_IN_BLOCK)
            elif isinstance(node, Exit):
                self._exits[node.label] |= control | (_WARP if node.label in (outside_role or ()) else 0)
            elif isinstance(node, Block):
                self._exits[node.label] = 0
                self._visit(node.body, branches, outside_role)
                del self._exits[node.label]
            elif isinstance(node, Loop):
                before = None
                while before != self._exits:
                    before = dict(self._exits)
                    self._visit(node.body, branches, outside_role)
            else:
                inside = branches | (self._of(node.reads) if isinstance(node, If) else 0)
                for inner in node.bodies:
                    self._visit(inner, inside, set(self._exits) if isinstance(node, Role) else outside_role)
            control = reduce(or_, self._exits.values(), branches)
