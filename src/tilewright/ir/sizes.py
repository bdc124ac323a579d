"""Arithmetic on tensors' sizes, which are int32. The host repeats it exactly, to size the grid and find overflows."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidValueError, SourceLine
from tilewright.ir.nodes import Body, Exit, If, Op
from tilewright.ir.values import Constant, Operand, Variable
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.convert import Cast
from tilewright.isa.resources import Argument, Parameter
from tilewright.isa.special import ReadParameter
from tilewright.symbols import formula, holds, largest

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_EXACT = {  # as `formula` takes them
    **{name: f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()},
    "neg": "-{}",
    "abs": "abs({})",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "move": "+{}",
    "not": "not {}",  # of booleans alone
    "select": "{1} if {0} else {2}",
    "shl": "{} << {} % 64",
    "shr": "{} >> {} % 64",
    "floordiv": "{1} and {0} // {1}",
    "mod": "{1} and {0} % {1}",
}
_LARGEST: dict[str, Any] = {  # a result's magnitude at most, from those of the operands
    **dict.fromkeys(("add", "sub"), operator.add),
    **dict.fromkeys(("lt", "le", "eq", "ne", "not"), lambda *_: 1),
    **dict.fromkeys(("neg", "abs", "move", "floordiv", "shr"), lambda a, *_: a),
    **dict.fromkeys(("min", "max", "select", "mod"), max),
    **dict.fromkeys(("and", "or", "xor"), lambda a, b: 2 * max(a, b)),
    "mul": lambda a, b: a and b and a * b,
    "shl": lambda *_: inf,
}
_MAY_GROW = ("add", "sub", "mul", "shl", "move")

Guards = tuple[tuple[int, bool], ...]  # steps, each with the value that it has wherever some code runs


class Step(NamedTuple):
    """A constant, a parameter, or the name of an elementwise function of earlier steps."""

    what: int | Parameter | str
    inputs: tuple[int, ...] = ()


class Check(NamedTuple):
    step: int
    guards: Guards
    line: SourceLine | None


@dataclass
class SizeArithmetic:
    steps: list[Step] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)  # of the steps that must fit in int32
    task_counts: list[int] = field(default_factory=list)  # their steps; none unless the host can work them all out
    counter_counts: list[int] = field(default_factory=list)  # likewise, one for each run of counters

    def checked_counts(self, arguments: list[Argument]) -> tuple[list[int], list[int]]:
        """Of the tasks, and of the counters."""
        values, bounds = list[int](), list[float]()  # the bounds spare a recorded launch most of its checks
        for what, inputs in self.steps:
            if isinstance(what, str):
                values.append(formula(_EXACT[what], *[values[i] for i in inputs]))
                bounds.append(
                    min(_bound(what, [values[i] for i in inputs], [bounds[i] for i in inputs]), largest(values[-1]))
                )
            else:
                value = what.value(arguments) if isinstance(what, Parameter) else what
                values.append(value if isinstance(value, int) else formula("int({})", value))
                bounds.append(largest(values[-1]))
        for step, guards, line in self.checks:
            fits = bounds[step] < 2**31 or holds("-2147483648 <= {} < 2147483648", values[step])
            if not fits and all(bool(values[i]) is wanted for i, wanted in guards):
                raise InvalidValueError(
                    f"With this call's sizes, this comes to {values[step]:,}, which int32 cannot hold.",
                    "Widen a size first, with .astype(tw.int64). tw.tasks and tw.stream count to 2**31 - 1.",
                    line,
                )
        return [values[step] for step in self.task_counts], [values[step] for step in self.counter_counts]


def _bound(name: str, values: list[int], bounds: list[float]) -> float:
    if name in ("shr", "floordiv", "and") and type(last := values[1]) is int and last > 0:
        return last if name == "and" else bounds[0] / (1 << last % 64 if name == "shr" else last) + 1
    return float(_LARGEST[name](*bounds))


def size_arithmetic(
    body: Body, counts: Sequence[Operand], counters: Sequence[tuple[Operand, SourceLine | None]]
) -> SizeArithmetic:
    """`counts` are checked even if they come from integer arguments, whose own arithmetic may be meant to wrap."""
    finder = _Finder({count.variable for count in counts if not isinstance(count, Constant)})
    finder.visit(body, ())
    steps = [step for count in counts if (step := finder.step(count)) is not None]
    finder.found.task_counts = steps if len(steps) == len(counts) else []
    for count, line in counters:
        if (step := finder.step(count)) is None:
            message = "The host must know how many counters there are, and this count is known only on the GPU."
            raise InvalidValueError(message, "Work it out from the tensors' sizes and the integer arguments.", line)
        finder.found.counter_counts.append(step)
    return finder.found


def _is_exact(dtype: DType) -> bool:
    return dtype in (dtypes.bool_, dtypes.int32, dtypes.int64)


class _Finder:
    def __init__(self, counts: set[Variable]) -> None:
        self.found = SizeArithmetic()
        self._counts = counts
        self._numbers: dict[Step, int] = {}
        self._steps: dict[Variable, int | None] = {}
        self._of_sizes: set[int] = set()
        self._checked: set[tuple[int, Guards]] = set()

    def visit(self, body: Body, guards: Guards) -> None:
        for node in body:
            if isinstance(node, Op):
                self._visit_op(node, guards)
            elif isinstance(node, If) and (condition := self.step(node.condition)) is not None:
                for arm, wanted in zip(node.bodies, (True, False), strict=True):
                    self.visit(arm, (*guards, (condition, wanted)))
                    if arm and isinstance(arm[-1], Exit):
                        guards = *guards, (condition, not wanted)
            else:
                for inner in node.bodies:
                    self.visit(inner, guards)

    def _visit_op(self, op: Op, guards: Guards) -> None:
        is_narrowing = isinstance(op.instruction, Cast) and op.inputs[0].dtype is dtypes.int64
        may_grow = isinstance(op.instruction, Elementwise) and op.instruction.name in _MAY_GROW
        if (is_narrowing or may_grow) and op.outputs[0].dtype is dtypes.int32:
            step = self.step(op.outputs[0])
            matters = step in self._of_sizes or op.outputs[0].variable in self._counts
            if step is not None and matters and (step, guards) not in self._checked:
                self._checked.add((step, guards))
                self.found.checks.append(Check(step, guards, op.line))

    def step(self, operand: Operand) -> int | None:
        """None if it depends on more than the call's arguments."""
        if operand.count > 1 or not _is_exact(operand.dtype):
            return None
        if isinstance(operand, Constant):
            return self._numbered(Step(int(operand.values[0])))
        if operand.variable not in self._steps:
            op = operand.variable.definition
            self._steps[operand.variable] = self._defined_by(op) if op and operand.variable.count == 1 else None
        return self._steps[operand.variable]

    def _defined_by(self, op: Op) -> int | None:
        instruction = op.instruction
        if isinstance(instruction, ReadParameter) and instruction.parameter.kind in ("size", "number"):
            return self._numbered(Step(instruction.parameter))
        if isinstance(instruction, Cast) and op.outputs[0].dtype is not dtypes.bool_:
            name = "move"
        elif isinstance(instruction, Elementwise) and (instruction.name != "not" or instruction.dtype is dtypes.bool_):
            name = instruction.name
        else:
            return None
        inputs = tuple(step for operand in op.inputs if (step := self.step(operand)) is not None)
        return self._numbered(Step(name, inputs)) if name in _EXACT and len(inputs) == len(op.inputs) else None

    def _numbered(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = number = len(self.found.steps)
            self.found.steps.append(step)
            if getattr(step.what, "kind", None) == "size" or self._of_sizes.intersection(step.inputs):
                self._of_sizes.add(number)
        return self._numbers[step]
