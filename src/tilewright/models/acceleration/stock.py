"""Telling for certain what a module of transformers computes.

A class's name proves nothing: a library may have patched it, and a new release may have changed it. So a function that
we stand in for is known by a fingerprint of its source, and one that we only run must be transformers' own.
"""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

FAMILIES = (
    "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "gemma2", "gemma3", "phi3",
    "gpt_oss",
)  # fmt: skip
_SOURCES = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}
_DECORATING_PACKAGES = "transformers", "torch", "kernels"


class NotKnownError(Exception):
    """Says why a module is left as it is."""


def is_of_known_family(module: nn.Module) -> bool:
    return any(kind.__module__ in _SOURCES for kind in type(module).__mro__)


def stock_class(module: nn.Module) -> Any:
    """The module's class, without the subclasses that FSDP2 and we put around it."""
    kind: Any = type(module)
    while "stock" in vars(kind) or (kind.__name__.startswith("FSDP") and is_from_fsdp(kind.__bases__[0])):
        kind = kind.__bases__[-1]
    return kind


def is_from_fsdp(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.distributed.fsdp")


def check_instance(module: nn.Module, may_be_wrapped: Callable[[Any], bool] = lambda forward: False) -> None:
    """That no method was replaced on the module itself. A `device_map` hook keeps the forward that it wraps."""
    kind, own = type(module), dict(vars(module))
    if "_hf_hook" in own and getattr(own.get("_old_forward"), "__func__", None) is kind.forward:
        own.pop("forward", None)
    for name, value in own.items():
        if inspect.isfunction(getattr(kind, name, None)) and not (name == "forward" and may_be_wrapped(value)):
            raise NotKnownError(f"its `{name}` has been replaced")


def own_forward(module: nn.Module) -> FunctionType:
    """The forward pass of the module's class, if transformers defined both, for one of the families."""
    kind = stock_class(module)
    if kind.__module__ not in _SOURCES or kind not in vars(sys.modules[kind.__module__]).values():
        raise NotKnownError(f"{kind.__name__} is not a class of the known families")
    forward = undecorated(kind.forward, f"{kind.__name__}.forward")
    if forward.__globals__["__name__"] != kind.__module__ or forward.__qualname__ != f"{kind.__name__}.forward":
        raise NotKnownError(f"`{kind.__name__}.forward` has been patched")
    return forward


def undecorated(function: Any, name: str) -> FunctionType:
    if isinstance(function, nn.Module):  # with `kernels` installed, a function that a hub kernel may replace is one
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    while inspect.isfunction(function) and package_of(function) in _DECORATING_PACKAGES:
        if not hasattr(function, "__wrapped__"):
            return function
        function = function.__wrapped__
    raise NotKnownError(f"`{name}` has been patched")


def package_of(function: Any) -> str:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def fingerprint(function: FunctionType, kind: Any = None) -> str:
    """Of its body, and of the functions beside it and the methods of `kind` that it calls."""
    text = _text(function)
    for name in function.__code__.co_names:
        helper = vars(kind).get(name) if kind and name in vars(kind) else function.__globals__.get(name)
        if callable(helper) and not isinstance(helper, type):
            text += fingerprint(undecorated(helper, name), kind)
    return _digest(text)


def fingerprint_of_uses(function: FunctionType, variable: str) -> str:
    """Of the statements that have that variable, without the return, and without what they pass to submodules."""
    uses = [
        statement
        for statement in _body(function)
        if not isinstance(statement, ast.Return)
        and any(isinstance(node, ast.Name) and node.id == variable for node in ast.walk(statement))
    ]
    for call in [node for statement in uses for node in ast.walk(statement) if isinstance(node, ast.Call)]:
        if ast.unparse(call.func).startswith("self."):
            call.args, call.keywords = [], []
    return _digest("\n".join(map(ast.unparse, uses)))


def known(found: str, meanings: dict[str, Any], what: str) -> Any:
    if found not in meanings:
        version = sys.modules["transformers"].__version__
        raise NotKnownError(f"the code of {what} in transformers {version} is new to us (fingerprint {found})")
    return meanings[found]


@functools.cache
def _text(function: FunctionType) -> str:
    """Without comments, layout, or the keywords that it only hands on, which each release renames."""
    body = _body(function)
    for call in [node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Call)]:
        if ast.unparse(call.func) in ("self.self_attn", "self.linear_attn"):
            call.keywords = [each for each in call.keywords if each.arg != ast.unparse(each.value)]
    return "\n".join(map(ast.unparse, body))


def _body(function: FunctionType) -> list[ast.stmt]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except OSError:
        raise NotKnownError(f"the source of `{function.__qualname__}` is not installed") from None
    assert isinstance(definition, ast.FunctionDef)
    return definition.body[ast.get_docstring(definition) is not None :]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
