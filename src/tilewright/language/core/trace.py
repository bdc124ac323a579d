"""The program under construction, and where in it the next node goes."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from inspect import CO_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from tilewright.dtypes import DType
from tilewright.errors import ResourceError, ScopeError, SourceLine, UnsupportedError, describe, note_raised
from tilewright.ir.nodes import Awaits, Block, Body, Gap, Node, Op, Scope
from tilewright.ir.program import Arena, Program
from tilewright.ir.uniformity import Uniformity
from tilewright.ir.values import Operand, Registers, Variable
from tilewright.isa.base import Instruction
from tilewright.isa.resources import Buffer
from tilewright.language.core.authors import GENERATED_PREFIX, is_ours

if TYPE_CHECKING:
    from tilewright.language.core.values import Value

T = TypeVar("T")
N = TypeVar("N", bound=Node)

MOST_NODES = 200_000


@dataclass
class Position:
    """Everything that depends on where in the kernel the trace is."""

    body: Body
    scope: Scope
    arena: Arena
    visible: int = 1  # a bit for each region whose values are sure to exist here
    region: int = 0
    line: SourceLine | None = None  # set where the author's frame is no longer on the stack
    in_task: bool = False
    in_load_function: bool = False
    turn: Any = None  # that a warp or warpgroup is taking
    may_store: Value | None = None  # false in a block that has no task of its own
    held: dict[Any, int] = field(default_factory=dict)  # stages taken from each stream and not yet released


@dataclass
class Findings:
    """What shows only once some of a kernel is traced, and changes how it is traced from the start."""

    carried: dict[tuple[int, str], Any] = field(default_factory=dict)  # each loop's variables: their forms
    why_not_tcgen05: str | None = None
    halved_tiles: dict[tuple[int, int], int] = field(default_factory=dict)  # for a pair: axes, by stream and tile
    why_tf32_in_registers: str | None = None
    has_several_producers: bool = False


class Retrace(BaseException):
    """Has the kernel traced again, with a new finding. The argument says which."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        note_raised(self)


class Trace:
    def __init__(self, program: Program, root: FrameType, findings: Findings) -> None:
        self.program, self.target = program, program.target
        self.findings = findings
        self.start = Block()  # set-up that each role repeats for itself
        program.body.append(self.start)
        self.at = Position(program.body, Scope(0, program.consumer_warps), program.arena)
        self.root: FrameType | None = root
        self._latest: tuple[FrameType, SourceLine] | None = None  # the author's frame that was last asked about
        self._regions = 0
        self.nodes = 0
        self.gaps: defaultdict[Awaits, list[tuple[Gap, Position, Callable[[], None]]]] = defaultdict(list)
        self._kept: dict[Hashable, Any] = {}
        # The tensors of streams and stores whose instructions are chosen later.
        self.late_loads: set[int] = set()
        self.late_stores: Counter[int] = Counter()
        self.symmetric_tensors: set[int] = set()
        self.awaits_ranks = False  # whether consumer warps wait for signals, after which those may have changed
        self.warnings: dict[object, str] = {}
        self.uniformity: Uniformity | None = None  # known once the author's code has run

    def end(self) -> None:
        """Lets go of the caller's frames. Their tensors and CUDA graphs must not be left to the garbage collector."""
        self.root = self._latest = None

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """One thing of its kind for the whole kernel."""
        if key not in self._kept:
            self._kept[key] = make()
        kept: T = self._kept[key]
        return kept

    def uniformity_in(self, scope: Scope) -> Uniformity:
        """As if each of its groups were the block."""
        assert self.uniformity
        if scope.groups == 1:
            return self.uniformity
        return self.once((Uniformity, scope), lambda: Uniformity(self.program.prologue + self.program.body, scope))

    def line(self) -> SourceLine | None:
        if self.at.line:
            return self.at.line
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self.root and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        if not frame or frame is self.root:
            return None
        # A function's callers stay where they are while it runs. A generator may be resumed from anywhere.
        if not self._latest or self._latest[0] is not frame or frame.f_code.co_flags & CO_GENERATOR:
            self._latest = frame, self._line_with_callers(frame)
        elif (line := self._latest[1]).offset != frame.f_lasti:
            self._latest = frame, SourceLine(line.code, frame.f_lasti, frame.f_lineno, line.caller)
        return self._latest[1]

    def _line_with_callers(self, frame: FrameType | None) -> SourceLine:
        frames, in_same_function = [], False
        while frame and frame is not self.root:
            if not is_ours(frame.f_code.co_filename):
                if not in_same_function:
                    frames.append(frame)
                in_same_function = frame.f_code.co_name.startswith(GENERATED_PREFIX)
            frame = frame.f_back
        line = None
        for frame in reversed(frames):
            line = SourceLine(frame.f_code, frame.f_lasti, frame.f_lineno, line)
        assert line
        return line

    def add(self, node: N) -> N:
        self.nodes += 1
        if self.nodes > MOST_NODES:
            raise ResourceError(
                f"{self.program.name} has grown past {MOST_NODES:,} operations.",
                "A loop over Python values is unrolled; tw.loop(n) runs on the GPU.",
            )
        node.line = node.line or self.line()
        for operand in node.reads:
            self.check_visible(operand)
        self.at.body.append(node)
        return node

    def check_visible(self, operand: Operand) -> None:
        if isinstance(operand, Registers) and not self.is_visible(operand.variable):
            variable = operand.variable
            raise ScopeError(
                f"{f'`{variable.name}`' if variable.name else 'This value'} was made at {variable.line}, "
                "in a branch, loop, role or kernel that may not have run."
            )

    def is_visible(self, variable: Variable) -> bool:
        return variable.owner is self.program and bool(self.at.visible >> variable.region & 1)

    def variable(self, dtype: DType, count: int = 1, name: str = "") -> Variable:
        return Variable(dtype, count, name, self.line(), self.program, self.at.region)

    def run(
        self,
        instruction: Instruction,
        *inputs: Operand,
        into: tuple[Registers, ...] = (),
        repeat: int = 1,
        buffers: tuple[Buffer, ...] = (),
        tensor: int | None = None,
        line: SourceLine | None = None,
    ) -> Op:
        self.target.require(instruction.traits.needs, instruction.opcode or "clusters")
        for buffer in buffers:
            if buffer.has_ended and not self.uniformity:
                raise ScopeError(f"The shared tile `{buffer.name}` is used after the scope that made it has ended.")
        return self.add(Op(instruction, into, inputs, repeat, buffers, tensor, line=line))

    def compute(
        self, instruction: Instruction, dtype: DType, count: int, *inputs: Operand, **options: Any
    ) -> Registers:
        """Runs an instruction into a new variable that nothing else will assign."""
        variable = self.variable(dtype, count)
        result = variable.whole
        variable.definition = self.run(instruction, *inputs, into=(result,), line=variable.line, **options)
        return result

    def begin_region(self) -> None:
        self._regions += 1
        self.at.region = self._regions
        self.at.visible |= 1 << self._regions

    @contextlib.contextmanager
    def moved(self, position: Position | None = None, **changes: Any) -> Iterator[None]:
        """Traces somewhere else for a while."""
        outer = self.at
        position = position or outer
        self.at = replace(position, held=dict(position.held), **changes)
        try:
            yield
        finally:
            self.at = outer

    @contextlib.contextmanager
    def inside(self, body: Body, **changes: Any) -> Iterator[None]:
        """Traces into a body that may not run: what is made there cannot be used after it."""
        with self.moved(body=body, **changes):
            self.begin_region()
            yield

    @contextlib.contextmanager
    def changed(self, **changes: Any) -> Iterator[None]:
        """Goes on tracing in line, with some of the position different for a while."""
        before = {name: getattr(self.at, name) for name in changes}
        self.at = replace(self.at, **changes)
        try:
            yield
        finally:
            self.at = replace(self.at, **before)

    def in_prologue(self) -> contextlib.AbstractContextManager[None]:
        return self.moved(body=self.program.prologue, region=0, scope=Scope(0, self.program.consumer_warps))

    def placeholder(self, block: Block | None = None) -> Position:
        """A place to come back to."""
        block = self.add(block or Block())
        return replace(self.at, body=block.body, line=block.line, held=dict(self.at.held))

    def later(self, awaits: Awaits, fill: Callable[[], None]) -> None:
        """Leaves a gap here, in which that pass calls `fill`."""
        gap = Gap(what=fill.__name__.strip("_"), awaits=awaits)
        self.gaps[awaits].append((gap, self.placeholder(gap), fill))

    def note(self, message: str) -> None:
        """Of a slower way that was taken, which may well be what the author wants."""
        if (text := f"{self.line()}: {message}") not in self.program.notes:
            self.program.notes.append(text)

    def warn(self, key: object, message: str, hint: str, line: SourceLine | None = None) -> None:
        """Of a slower way that was taken. It is given once the trace has succeeded, and once for each key."""
        if key not in self.warnings:
            self.warnings[key] = describe(message, line or self.program.line, hint)
            self.program.decisions.append(message)
            self.program.notes.append(f"{line or self.program.line}: {message} {hint}")


active: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    trace = active.get(None)
    if trace is None:
        raise UnsupportedError("This can only be used inside a kernel.", "Decorate the function with @tw.kernel.")
    return trace
