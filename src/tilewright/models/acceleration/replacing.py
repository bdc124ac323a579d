"""How one module comes to run other code, while its parameters, its hooks and the other instances stay as they are."""

import functools
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from tilewright.models.attention_backend import register_with_transformers


class Replacement(nn.Module):
    """Is mixed into a subclass of a module's own class.

    A method set on the instance would tie it in a cycle, and would still point at it from a DataParallel replica.
    """

    stock: Any

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        """What the subclass of `stock` has besides."""
        return {}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would look the class up by its name, and find the stock one."""
        return _new, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


def _new(replacement: Any, stock: Any) -> Any:
    register_with_transformers()
    return object.__new__(_subclass(replacement, stock))


@functools.cache
def _subclass(replacement: type[Replacement], stock: Any) -> Any:
    """It keeps the name, which checkpoints, wrapping policies and transformers' own tables go by."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (replacement, stock), names | {"stock": stock} | replacement.members_for(stock))


def replace(module: Any, replacement: Any) -> None:
    if isinstance(module, replacement):
        return
    module.__class__ = _subclass(replacement, module.__class__)
    if "_old_forward" in vars(module):  # of a `device_map` hook
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def with_globals(function: Any, **instead: Any) -> Any:
    """A copy of a function, decorators and all, in which some global names mean something else."""
    names, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copy = with_globals(inner, **instead)
        closure = tuple(CellType(copy) if cell.cell_contents is inner else cell for cell in closure)
    else:  # given a module's name, torch.compile would look the globals up there
        names = {name: value for name, value in names.items() if name != "__name__"} | instead
    # torch.compile keeps its graphs with the code object, so the copy has its own.
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Overlay:
    """Stands for a module in its stock forward pass, with some attributes changed for that call alone."""

    def __init__(self, module: nn.Module) -> None:
        self.overlaid = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.overlaid, name)


def hooks_of(module: nn.Module) -> list[Any]:
    tables = (
        module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks,
        every_module._global_forward_pre_hooks, every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks, every_module._global_backward_hooks,
    )  # fmt: skip
    return [hook for table in tables for hook in table.values()]


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs its class's forward and no more, so that a fused op may take its weights and skip the call.

    Every call asks again, because adapters, sharding and hooks may come after `accelerate`.
    """
    return "forward" not in module.__dict__ and not hooks_of(module)
