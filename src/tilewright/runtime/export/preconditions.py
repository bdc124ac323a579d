"""What an exported kernel's program relies on, as C++ that refuses any other call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations

from tilewright import dtypes
from tilewright.cuda.printer import cuda_source
from tilewright.errors import Error
from tilewright.ir.program import Overlaps, Program
from tilewright.ir.sizes import SizeArithmetic
from tilewright.isa.arithmetic import Elementwise
from tilewright.isa.resources import Parameter
from tilewright.language.memory.sources import TensorType
from tilewright.runtime.arrays import LONGEST_AXIS

_OVERLAP = """\
auto overlap = [](const auto& a, const auto& b) {
    auto edge = [](const auto& x, int direction) {
      std::int64_t reach = direction > 0;
      for (int axis = int(x.shape.size()); axis--;)
        if (x.strides[axis] * direction > 0) reach += (x.shape[axis] - 1) * x.strides[axis];
      return std::intptr_t(x.data) + reach * std::int64_t(sizeof(*x.data));
    };
    return !host::is_empty(a) && !host::is_empty(b) && edge(a, -1) < edge(b, 1) && edge(b, -1) < edge(a, 1);
  };"""


def _refusal(condition: str, reason: str) -> str:
    return f'if ({condition}) return {{cudaErrorInvalidValue, "{reason}"}};'


def of_type(name: str, kind: TensorType) -> list[str]:
    """The opposite of `arrays.type_of`."""
    unit, rules = -1 if kind.unit_axis is None else kind.unit_axis, {}
    rules[f"host::sizes_within({name}, {LONGEST_AXIS})"] = f"have sizes from 0 to {LONGEST_AXIS}"
    if kind.unit_axis is not None:
        rules[f"{name}.shape[{unit}] <= 1 || {name}.strides[{unit}] == 1"] = f"have a stride of 1 along axis {unit}"
    if kind.aligned:
        rules[f"!host::is_empty({name})"] = "not be empty"
        rules[f"host::is_aligned({name}, {unit})"] = "have its address and its other strides in multiples of 16 bytes"
    if kind.ends_aligned:
        rules[f"{name}.shape[{unit}] * {kind.dtype.size} % 16 == 0"] = f"have a multiple of 16 bytes along axis {unit}"
    if kind.ranks:
        rules[f"host::has_copies({name})"] = "have every rank's copy, each aligned as its own is"
    if kind.has_multicast:
        rules[f"{name}.multicast"] = "have a multicast address"
    return [_refusal(f"!({holds})", f"{name.removesuffix('_')} must {rule}.") for holds, rule in rules.items()]


def pairs_relied_on(program: Program, tensors: Sequence[int], traced: Callable[[Overlaps], Program]) -> Overlaps:
    """The pairs of tensors whose overlap would call for another program."""
    source, written = cuda_source(program), program.written_tensors()

    def matter(pairs: Overlaps) -> bool:
        try:
            return cuda_source(traced((*program.overlaps, *pairs))) != source
        except Error:  # there is no such program
            return True

    pairs = tuple(pair for pair in combinations(tensors, 2) if written.intersection(pair))
    return tuple(pair for pair in pairs if matter((pair,))) if pairs and matter(pairs) else ()


def of_overlaps(pairs: Overlaps, names: Sequence[str]) -> list[str]:
    rows = [_OVERLAP] if pairs else []
    for a, b in ((names[i], names[j]) for i, j in pairs):
        rows.append(
            _refusal(f"overlap({a}, {b})", f"{a.removesuffix('_')} and {b.removesuffix('_')} must not overlap.")
        )
    return rows


def of_sizes(arithmetic: SizeArithmetic, value_of: Callable[[Parameter], str]) -> list[str]:
    rows = []
    for number, (what, inputs) in enumerate(arithmetic.steps):
        if what in ("lt", "le", "eq", "ne") and inputs[0] == inputs[1]:  # or -Wall warns in the user's build
            text = str(int(what in ("le", "eq")))
        elif isinstance(what, str):
            function = Elementwise(what, dtypes.bool_ if what == "not" else dtypes.int64)
            text = "host::" * bool(function.helpers) + function.function.text.format(*(f"size{i}" for i in inputs))
        else:
            text = value_of(what) if isinstance(what, Parameter) else f"{what}ll"
        rows.append(f"[[maybe_unused]] long long size{number} = {text};")
    for step, guards, _ in arithmetic.checks:
        conditions = [f"size{step} != int(size{step})", *(f"{'' if wanted else '!'}size{i}" for i, wanted in guards)]
        rows.append(_refusal(" && ".join(conditions), "With these sizes, the kernel's arithmetic overflows int32."))
    return rows
