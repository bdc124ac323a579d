"""Finding a function's syntax tree, and the names that statements bind."""

import ast
import inspect
import linecache
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType

from tilewright.errors import SourceLine, UnsupportedError, hint_for_file

Definition = ast.FunctionDef | ast.Lambda
_OWN_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_NO_SOURCE = (
    "`{}` has no source to read, which control flow on the GPU needs. "
    "Define it in a file or a notebook's cell, and not under %%time or in exec. If its file was edited, reload it."
)
_IMPORTED_AT = time.time()
_unreadable: set[str] = set()
_versions: dict[str, dict[str, None]] = {}  # each text that a file has been seen with


def source_of(function: FunctionType) -> str:
    """The whole file, notebook cell or input at a prompt that defines it; empty if that cannot be read."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    if text := "".join(linecache.getlines(file, function.__globals__)):
        versions = _versions.setdefault(file, {})
        versions[text], may_be_older = None, _may_be_older_than_its_file(function)
        if len(versions) == 1 and not may_be_older:
            return text
        # The file has been edited, and its module may or may not have been loaded again.
        own = next((each for each in reversed(versions) if function.__code__ in _compiled(each)), None)
        if own or not may_be_older:
            return own or text
    else:
        with suppress(OSError):  # it knows Python's own prompt
            return "".join(inspect.findsource(function)[0])
    _unreadable.add(file)
    return ""


def _may_be_older_than_its_file(function: FunctionType) -> bool:
    """Only what Python's own import compiled can be told from its text: not pytest's, autoreload's or our code."""
    code, loader = function.__code__, function.__globals__.get("__loader__")
    is_recompiled = code.co_qualname.startswith("outer.<locals>") or code.co_firstlineno == 1
    if type(loader) is not SourceFileLoader or loader.path != code.co_filename or is_recompiled:
        return False
    return os.path.exists(loader.path) and os.path.getmtime(loader.path) > _IMPORTED_AT


@lru_cache(maxsize=32)
def _compiled(source: str) -> list[CodeType]:
    """Its functions' code, at any depth."""
    found = []
    with suppress(SyntaxError):  # saved in the middle of an edit
        found.append(compile(source, "", "exec", dont_inherit=True))
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


@contextmanager
def blaming_missing_source() -> Iterator[None]:
    """Without source, control flow is not rewritten, and the error that follows would point elsewhere."""
    try:
        yield
    except UnsupportedError as error:
        hint_for_file(error, _unreadable, _NO_SOURCE.format)
        raise


@lru_cache(maxsize=32)
def _definitions(source: str) -> list[Definition]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, Definition)]


def definition_of(code: CodeType, source: str) -> Definition | None:
    spans = [span for span in code.co_positions() if None not in span and span[2] != span[3]]
    found = []
    for node in _definitions(source):
        first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
        is_there = first_line == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name
        # One line may hold several lambdas.
        if is_there and (isinstance(node, ast.FunctionDef) or all(_holds(node.body, span) for span in spans)):
            found.append(node)
    if not found and code.co_firstlineno == 1:  # IPython's autoreload compiles a changed function by itself
        namesakes = [node for node in _definitions(source) if getattr(node, "name", None) == code.co_name]
        return namesakes[0] if len(namesakes) == 1 else None
    return found[-1] if found else None


def _holds(node: ast.expr, span: tuple[int | None, ...]) -> bool:
    starts_inside = (node.lineno, node.col_offset) <= (span[0], span[2])
    return starts_inside and (span[1], span[3]) <= (node.end_lineno, node.end_col_offset)


def in_same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those within them, but not the insides of functions, classes and comprehension targets."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_same_scope([node.iter, *node.ifs])
        elif not isinstance(node, _OWN_SCOPE):
            yield from in_same_scope(ast.iter_child_nodes(node))


def bound_names(nodes: Iterable[ast.AST]) -> list[str]:
    names: list[str | None] = []
    for node in in_same_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        else:
            names += [getattr(node, "name", None), getattr(node, "rest", None)]  # definitions and match patterns
    return list(dict.fromkeys(filter(None, names)))


def outer_names(node: ast.AST) -> set[str]:
    """Those that it uses of the scope that it stands in: not the variables of its comprehensions and functions."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in outer_names(child)}
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        own = bound_names(each.target for each in node.generators)
        return names.difference(own) | outer_names(node.generators[0].iter)
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        body: Sequence[ast.AST] = node.body if isinstance(node, ast.FunctionDef) else [node.body]
        shared = {name for each in in_same_scope(body) if isinstance(each, ast.Nonlocal) for name in each.names}
        own = [*bound_names(body), *(each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))]
        return names.difference(own).union(shared, *map(outer_names, (node.args, *getattr(node, "decorator_list", ()))))
    return names


def unsupported_in(definition: Definition) -> tuple[ast.AST, str] | None:
    """The first construct to which rewriting the control flow would give another meaning."""
    body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    for node in in_same_scope(body):
        if isinstance(node, ast.Try | ast.TryStar):
            return node, "try"
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return node, "yield"
        if isinstance(node, ast.Name) and node.id in ("super", "locals"):
            return node, f"{node.id}()"
        for inner in in_same_scope(_worked_out_later(node)):
            if isinstance(inner, ast.NamedExpr):
                return inner, ":= in a part of an expression that may be skipped"
    return None


def _worked_out_later(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp):
        return node.values[1:]
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return node.comparators if isinstance(node, ast.Compare) and len(node.ops) > 1 else []


def check_supported(code: CodeType, source: str) -> None:
    """A helper's control flow may stay plain Python, but a kernel itself is refused."""
    definition = definition_of(code, source)
    if definition and (found := unsupported_in(definition)):
        line = SourceLine(code, 0, getattr(found[0], "lineno", code.co_firstlineno))
        raise UnsupportedError(f"A kernel cannot use {found[1]}.", line=line)
