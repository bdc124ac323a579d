"""Walks the public face: what each module's `__all__` lists, those classes' members, and the command."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import typer.main

import tilewright
from tilewright import atoms, distributed, layouts, models, ops
from tilewright.cli import app

MODULES = {
    "tw": tilewright, "ops": ops, "models": models, "atoms": atoms, "layouts": layouts, "distributed": distributed,
}  # fmt: skip
# The other classes are there for annotations and isinstance.
MADE_BY_USERS = (tilewright.Complex, layouts.Factor, layouts.MemoryLayout, layouts.ThreadLayout)
_PROTOCOLS = ("__call__", "__getitem__", "__setitem__", "__len__")


class Entry(NamedTuple):
    name: str
    signature: str
    doc: str
    members: tuple[Entry, ...] = ()


def _signature(function: Any, *, is_method: bool = False) -> str:
    """Without annotations, which may name internal types and may change."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def _fields(kind: type) -> Iterator[tuple[str, str]]:
    """Those that the class's body or `__init__` sets, each with the string that follows it."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    inits = [node.body for node in tree.body if getattr(node, "name", "") == "__init__"]
    for body in (tree.body, *inits):
        for node, following in pairwise([*body, None]):
            targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
            doc = getattr(getattr(following, "value", None), "value", "") if isinstance(following, ast.Expr) else ""
            for target in (each for group in targets for each in getattr(group, "elts", [group])):
                if isinstance(target, ast.Attribute) or body is tree.body:
                    yield ast.unparse(target).removeprefix("self."), doc if isinstance(doc, str) else ""


def _members(kind: type) -> tuple[Entry, ...]:
    """With those of its internal bases."""
    found: dict[str, Entry] = {}
    for base in kind.__mro__:
        is_public = any(base is getattr(module, base.__name__, None) for module in MODULES.values())
        if is_public and base is not kind:
            break
        if not base.__module__.startswith("tilewright"):
            continue
        for name, doc in _fields(base):
            found.setdefault(name, Entry(name, "", doc))
        for name, member in vars(base).items():
            if inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
                signature = _signature(getattr(base, name), is_method=inspect.isfunction(member))
                found.setdefault(name, Entry(name, signature, inspect.cleandoc(member.__doc__ or "")))
            elif isinstance(member, property | cached_property):
                found.setdefault(name, Entry(name, "", inspect.cleandoc(member.__doc__ or "")))
    return tuple(found[name] for name in sorted(found) if not name.startswith("_") or name in _PROTOCOLS)


def entries(prefix: str) -> Iterator[Entry]:
    module = MODULES[prefix]
    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        doc = inspect.cleandoc(thing.__doc__ or "")
        if not inspect.isclass(thing):
            yield Entry(f"{prefix}.{name}", _signature(thing) if callable(thing) else "", doc)
        else:
            signature = _signature(thing) if thing in MADE_BY_USERS else ""
            yield Entry(f"{prefix}.{name}", signature, doc, _members(thing))


def bases_of(entry: Entry) -> list[str]:
    """Of a class: the public and the built-in ones."""
    prefix, name = entry.name.split(".")
    bases = getattr(getattr(MODULES[prefix], name), "__bases__", ())
    builtin = [base.__name__ for base in bases if base.__module__ == "builtins" and issubclass(base, BaseException)]
    return [f"tw.{base.__name__}" for base in bases if base.__name__ in tilewright.__all__] + builtin


def commands() -> Iterator[Entry]:
    for name, command in typer.main.get_command(app).commands.items():
        flags = []
        for each in command.params:
            is_option = each.param_type_name == "option"
            spelling = " / ".join([*each.opts, *each.secondary_opts]) if is_option else each.name.upper()
            default = " (required)" if each.required else "" if each.default is None else f" = {each.default}"
            flags.append(Entry(spelling, default, each.help or ""))
        yield Entry(f"tilewright {name}", "", inspect.cleandoc(command.help), tuple(flags))
