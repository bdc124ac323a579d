"""Prints a finished program as header-free CUDA C++, with the author's names and line numbers."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.cuda.indexing import counter_expression
from tilewright.dtypes import DType, c_type
from tilewright.errors import SourceLine
from tilewright.ir.nodes import Block, Body, Exit, If, Loop, Node, Op, ops
from tilewright.ir.program import Program
from tilewright.ir.values import Constant, Operand, Variable
from tilewright.isa.resources import Parameter

_TENSOR_MAP = "struct __align__(64) TensorMap { unsigned long long opaque[16]; };"
_TENSOR_MAPS = "template <int ranks> struct TensorMaps { TensorMap of[ranks]; };"
_SUFFIX = {dtypes.uint32: "u", dtypes.int64: "ll", dtypes.uint64: "ull", dtypes.float32: "f"}
# NVRTC reads a loop sooner than its statements, but unrolls in a time that grows as the square of the loops' number.
# So a program with many has those of two turns written out. With longer ones too, its code comes out slower.
_MANY_LOOPS, _LONG_LOOP = 800, 3


def entry_name(program: Program) -> str:
    return "tw_" + re.sub(r"[^A-Za-z0-9_]", "_", program.name)


class Parts(NamedTuple):
    """A program's CUDA, but for how the kernel is named and linked."""

    helpers: list[str]
    attributes: str
    parameters: str
    body: list[str]


def parts_of(program: Program) -> Parts:
    parameters = program.parameters()
    helpers = dict.fromkeys(helper for op in ops(program.body) for helper in op.instruction.helpers)
    if any(parameter.kind == "map" for parameter in parameters):
        helpers[_TENSOR_MAP] = None
    if any(parameter.ranks for parameter in parameters):
        helpers[_TENSOR_MAPS] = None
    attributes = f"__launch_bounds__({program.threads}, {program.blocks_per_sm})"
    if program.cluster_size > 1:
        attributes += " __cluster_dims__({}, {}, 1)".format(*program.cluster)
    declared = ",".join(f"\n    {_declaration(parameter)}" for parameter in parameters)
    return Parts(list(helpers), attributes, declared, _Printer(program.body).rows)


def cuda_source(program: Program) -> str:
    parts = parts_of(program)
    return "\n".join(
        [
            f"// Written by Tilewright for {program.target}. "
            f"Launch with {program.threads} threads and {program.shared_bytes} bytes of dynamic shared memory.",
            *parts.helpers,
            f'extern "C" __global__ void {parts.attributes} {entry_name(program)}({parts.parameters}) {{',
            *parts.body,
            "}\n",
        ]
    )


def without_line_marks(source: str) -> str:
    return re.sub(r"(?m)^#line .*\n", "", source)


def _declaration(parameter: Parameter) -> str:
    if parameter.kind == "map":
        return f"const __grid_constant__ TensorMap{f's<{parameter.ranks}>' if parameter.ranks else ''} {parameter.name}"
    return f"{c_type(parameter.dtype)} {parameter.name}"


def literal(value: bool | int | float, dtype: DType) -> str:
    if dtype is dtypes.bool_:
        return "true" if value else "false"
    suffix = _SUFFIX.get(dtype, "")
    if dtype.is_integer:
        if value == -(2 ** (8 * dtype.size - 1)):
            return f"({int(value) + 1}{suffix} - 1)"
        text = f"{int(value)}{suffix}"
    else:
        rounded = Constant(dtype, (value,)).array()
        bits = rounded.view(dtypes.UNSIGNED[dtype.size].numpy)[0]
        if dtype.is_narrow_float:
            return f"({c_type(dtype)}){bits:#x}"
        if not math.isfinite(rounded[0]):
            return f"__uint_as_float({bits:#x})" if dtype.size == 4 else f"__longlong_as_double({bits:#x})"
        text = f"{float(rounded[0])!r}{suffix}"
    if dtype.size < 4:
        return f"({c_type(dtype)}){text}"
    return f"({text})" if text.startswith("-") else text


def _declaration_points(body: Body) -> dict[Node, list[Variable]]:
    """Each variable is declared in the innermost body that holds all its uses, just before the first."""
    paths: dict[Variable, tuple[tuple[int, Node], ...]] = {}

    def visit(body: Body, outer: tuple[tuple[int, Node], ...]) -> None:
        for node in body:
            path = (*outer, (id(body), node))
            for variable in node.variables():
                first = paths.setdefault(variable, path)
                shared = 0
                while shared < min(len(first), len(path)) and first[shared][0] == path[shared][0]:
                    shared += 1
                paths[variable] = first[:shared]
            for inner in node.bodies:
                visit(inner, path)

    visit(body, ())
    points = defaultdict(list)
    for variable, path in paths.items():
        points[path[-1][1]].append(variable)
    return points


class _Printer:
    def __init__(self, body: Body) -> None:
        self.rows: list[str] = []
        self._declarations = _declaration_points(body)
        self._names: dict[Variable, str] = {}
        self._uses: Counter[str] = Counter()
        self._labels: dict[object, str] = {}
        self._shortest_loop = _LONG_LOOP if sum(op.repeat > 1 for op in ops(body)) > _MANY_LOOPS else 2
        self._file = ""
        self._body(body, "  ", None)

    def _name(self, stem: str) -> str:
        """The number keeps it apart from C's keywords, the parameters, and the other variables."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_0123456789") or "t"
        self._uses[stem] += 1
        return f"{stem}_{self._uses[stem]}"

    def _row(self, indent: str, text: str, line: SourceLine | None) -> None:
        if line:
            # Only the file's own name: the cache key must not depend on where it is installed.
            # NVRTC copies it into the PTX unescaped, so it keeps only harmless characters.
            name = re.sub(r"[^\w .<>-]", "_", line.file_name, flags=re.ASCII)
            file = "" if line.file_name == self._file else f' "{name}"'
            self.rows.append(f"#line {line.number}{file}")
            self._file = line.file_name
        self.rows.append(indent + text)

    def _body(self, body: Body, indent: str, break_label: object) -> None:
        for node in body:
            declared = ""
            for variable in self._declarations.get(node, ()):
                name = self._names[variable] = self._name(variable.name)
                declared += f"{c_type(variable.dtype)} {name}{f'[{variable.count}]' if variable.count > 1 else ''}; "
            if isinstance(node, Op):
                text = re.sub(r"^([a-z ]+) (\w+); \2 = ", r"\1 \2 = ", declared + self._statements(node))
                if text:
                    self._row(indent, text.rstrip(), node.line)
                continue
            if declared:
                self.rows.append(indent + declared.rstrip())
            self._control(node, indent, break_label)

    def _control(self, node: Node, indent: str, break_label: object) -> None:
        deeper = indent + "  "
        if isinstance(node, Exit):
            self.rows.append(indent + ("break;" if node.label is break_label else f"goto {self._label(node.label)};"))
        elif isinstance(node, If):
            condition = self._element(node.condition, 0)
            arms = [arm for arm in (node.then, node.otherwise) if arm] or [[]]
            self._row(indent, f"if ({'' if node.then else '!'}{condition}) {{", node.line)
            self._body(arms[0], deeper, break_label)
            if len(arms) == 2:
                self.rows.append(indent + "} else {")
                self._body(arms[1], deeper, break_label)
            self.rows.append(indent + "}")
        else:
            assert isinstance(node, Block | Loop)
            inner = node.body[0] if isinstance(node, Block) and len(node.body) == 1 else node
            label = node.label if isinstance(node, Block) else None
            if isinstance(inner, Loop) and (inner is node or inner not in self._declarations):
                self.rows += [indent + "#pragma unroll 1", indent + "while (true) {"]
                self._body(inner.body, deeper, label)
            else:
                self.rows.append(indent + "{")
                self._body(node.body, deeper, break_label)
            self.rows.append(indent + "}" + (f" {self._labels.pop(label)}:;" if label in self._labels else ""))

    def _label(self, label: object) -> str:
        if label not in self._labels:
            self._labels[label] = self._name("done")
        return self._labels[label]

    def _element(self, operand: Operand, index: int) -> str:
        if isinstance(operand, Constant):
            return literal(operand.values[index], operand.dtype)
        name = self._names[operand.variable]
        return f"{name}[{operand.indices[index]}]" if operand.variable.count > 1 else name

    def _share(self, operand: Operand, repeat: int, repetition: int) -> list[str]:
        width = operand.count // repeat
        return [self._element(operand, repetition * width + i) for i in range(width)]

    def _share_of_counter(self, operand: Operand, repeat: int) -> list[str] | None:
        """The operand's registers in repetition `i`, if they can be written in terms of `i`."""
        first = self._share(operand, repeat, 0)
        if isinstance(operand, Constant):
            if list(map(repr, operand.values)) == list(map(repr, operand.values[: len(first)])) * repeat:
                return first
            if operand.dtype is not dtypes.int32:
                return None
        table = np.reshape(operand.values if isinstance(operand, Constant) else operand.indices, (repeat, -1))
        moves = counter_expression(table[:, 0])
        if moves is None or (table - table[0] != table[:, :1] - table[0, 0]).any():
            return None
        if not moves:
            return first
        sums = [f"{moves} + {start}" if start else moves for start in table[0].tolist()]
        return [f"({s})" if isinstance(operand, Constant) else f"{self._names[operand.variable]}[{s}]" for s in sums]

    def _statements(self, op: Op) -> str:
        operands, split = (*op.outputs, *op.inputs), len(op.outputs)
        if op.repeat >= self._shortest_loop:
            shares = [share for operand in operands if (share := self._share_of_counter(operand, op.repeat))]
            if len(shares) == len(operands):
                text = op.instruction.cuda(shares[:split], shares[split:])
                return text and f'_Pragma("unroll") for (int i = 0; i < {op.repeat}; ++i) {{ {text} }}'
        each = ([self._share(operand, op.repeat, i) for operand in operands] for i in range(op.repeat))
        return " ".join(op.instruction.cuda(shares[:split], shares[split:]) for shares in each).strip()
