"""An op's call as one node of Dynamo's graph. Dynamo imports this module for real when it traces the first call.

The node is a plain function, which AOTAutograd then traces through to the operators. It does not cache such a graph
on disk, so every process registers the operators that it uses, those of backward passes included.
"""

from enum import Enum
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from tilewright.runtime.op import by_serial
from tilewright.runtime.pytorch import eager
from tilewright.runtime.pytorch.constants import guard_what_it_reads, pinned
from tilewright.runtime.pytorch.structures import is_function, sequence

_constants: list[Any] = []


def call_in_graph(serial: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(serial, _packed(args), _packed(kwargs))


def _packed(value: Any) -> Any:
    """As a graph can hold it: a tensor, number, string or None, or else a tuple that says what it stands for."""
    if value is None or (isinstance(value, (torch.Tensor, int, float, str)) and not isinstance(value, Enum)):
        return value
    if isinstance(value, (tuple, list)):
        return "sequence", _handle(type(value)), [_packed(part) for part in value]
    if isinstance(value, dict):
        return "dict", [(name, _packed(part)) for name, part in value.items()]
    return "constant", _handle(value)


def _handle(constant: Any) -> str:
    comptime(_keep_constant)
    return _latest_handle()  # type: ignore[no-any-return]


def _keep_constant(context: Any) -> None:
    """Dynamo calls this with its view of the caller's frame, and drops the result. It traces one frame at a time."""
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    constant = pinned(graph, context.get_local("constant")._i_will_not_complain_if_bc_breaks_VariableTracker())
    if is_function(constant):
        guard_what_it_reads(graph, constant)
    _constants.append(constant)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_handle() -> str:
    return str(len(_constants) - 1)


def _unpacked(value: Any) -> Any:
    match value:
        case ("sequence", kind, parts):
            return sequence(_constants[int(kind)], [_unpacked(part) for part in parts])
        case ("dict", items):
            return {name: _unpacked(part) for name, part in items}
        case ("constant", handle):
            return _constants[int(handle)]
    return value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(serial: str, args: Any, kwargs: Any) -> Any:
    return eager.call(by_serial[serial], _unpacked(args), _unpacked(kwargs))
