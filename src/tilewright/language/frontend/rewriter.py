"""Rewrites a function's control flow into calls of `control`, and leaves the rest of it as it is.

Each body becomes a nested function that shares the author's variables through `nonlocal`.
"""

from __future__ import annotations
import __future__

import ast
import copy
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tilewright.language.core.authors import GENERATED_PREFIX
from tilewright.language.frontend.source import (
    bound_names,
    definition_of,
    in_same_scope,
    outer_names,
    source_of,
    unsupported_in,
)
from tilewright.language.frontend.watch import names_in

_CONTROL = GENERATED_PREFIX
_ITEM = GENERATED_PREFIX + "item"
_FUTURE_ANNOTATIONS = __future__.annotations.compiler_flag


def rewritten(function: FunctionType, control: ModuleType, source: str | None = None) -> FunctionType:
    """The function itself if it is rewritten already, or has no source."""
    original = function.__code__
    if _CONTROL in original.co_freevars:
        return function
    code = _rewritten_code(original, original.co_filename, source_of(function) if source is None else source)
    if code is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True)) | {_CONTROL: CellType(control)}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@lru_cache(maxsize=1024)
def _rewritten_code(code: CodeType, file: str, source: str) -> CodeType | None:
    found = definition_of(code, source)
    if found is None:
        return None
    definition = copy.deepcopy(found)
    # Defaults, annotations and decorators were worked out when the function was made.
    definition.args.defaults, definition.args.kw_defaults = [], [None] * len(definition.args.kwonlyargs)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    if isinstance(definition, ast.FunctionDef):
        definition.name, definition.decorator_list, definition.returns = "_tw_function", [], None
    _mangle_private_names(definition, code)
    inner = _Rewriter().visit(definition)
    # The outer function makes the original's free variables free here too.
    outer = _define("outer", [_CONTROL, *code.co_freevars], [inner if isinstance(inner, ast.stmt) else ast.Expr(inner)])
    module = ast.fix_missing_locations(ast.Module([ast.copy_location(outer, found)], []))
    compiled = _only_inner(_only_inner(compile(module, file, "exec", flags=code.co_flags & _FUTURE_ANNOTATIONS)))
    return compiled.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _mangle_private_names(definition: ast.AST, code: CodeType) -> None:
    """Python did so in the method's class, and it is now compiled outside."""
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and node.attr.startswith("__") and node.attr not in names_in(code):
            mangled = (f"_{owner.lstrip('_')}{node.attr}" for owner in reversed(code.co_qualname.split(".")))
            node.attr = next((name for name in mangled if name in names_in(code)), node.attr)


def _only_inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _arguments(names: Sequence[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _define(name: str, arguments: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    fields: dict[str, Any] = {"name": name, "args": _arguments(arguments), "body": body, "decorator_list": []}
    return ast.FunctionDef(**fields)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _later(expression: ast.expr) -> ast.Lambda:
    return ast.copy_location(ast.Lambda(_arguments([]), expression), expression)


def _closure_over(names: Sequence[str]) -> ast.Lambda:
    return ast.Lambda(_arguments([]), ast.Tuple([_load(name) for name in names], ast.Load()))


def _call(name: str, at: ast.AST, /, *arguments: ast.expr, **keywords: ast.expr) -> ast.Call:
    called = ast.copy_location(ast.Attribute(_load(_CONTROL), name, ast.Load()), at)
    return ast.copy_location(ast.Call(called, list(arguments), [ast.keyword(*pair) for pair in keywords.items()]), at)


def _statement(name: str, at: ast.AST, /, *arguments: ast.expr, **keywords: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(_call(name, at, *arguments, **keywords)), at)


class _Expressions(ast.NodeTransformer):
    """Calls, and whatever would take a stand-in for the value. It suits any function, since no code moves."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        if isinstance(node.func, ast.Name) and node.func.id == "print":
            _describing_stand_ins(node)
        self.generic_visit(node)
        node.func = _call("callee", node.func, node.func)
        return node

    def visit_Raise(self, node: ast.Raise | ast.Assert) -> ast.AST:
        _describing_stand_ins(node if isinstance(node, ast.Raise) else node.msg)
        return self.generic_visit(node)

    visit_Assert = visit_Raise

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return _comparison(node.left, node.ops[0], node.comparators[0], node) if len(node.ops) == 1 else node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        patterns = [inner for case in node.cases for inner in ast.walk(case.pattern)]
        classes = [copy.deepcopy(each.cls) for each in patterns if isinstance(each, ast.MatchClass)]
        if any(isinstance(each, ast.MatchSingleton) and each.value is not None for each in patterns):
            classes.append(ast.Attribute(ast.Constant(True), "__class__", ast.Load()))
        self.generic_visit(node)
        if classes:
            at = node.subject
            node.subject = _call("subject", at, at, _later(ast.copy_location(ast.Tuple(classes, ast.Load()), at)))
        return node

    def visit_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> ast.stmt:
        return node

    visit_AsyncFunctionDef = visit_ClassDef


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr, at: ast.AST) -> ast.expr:
    if isinstance(op, ast.Is | ast.IsNot) and not (isinstance(right, ast.Constant) and right.value is None):
        return _call("is_" if isinstance(op, ast.Is) else "is_not", at, left, right)
    return ast.copy_location(ast.Compare(left, [op], [right]), at)


def _describing_stand_ins(message: ast.AST | None) -> None:
    for node in list(ast.walk(message)) if message else ():
        if isinstance(node, ast.FormattedValue):
            node.value = _call("shown", node.value, node.value)


class _Rewriter(_Expressions):
    """Control flow too."""

    def __init__(self) -> None:
        self._numbers = count()
        self._globals: list[str] = []

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        holder = self.generic_visit(ast.Module(list(statements), []))
        assert isinstance(holder, ast.Module)
        return holder.body

    def _assigned(self, *nodes: ast.AST) -> list[str]:
        return [name for name in bound_names(nodes) if name not in self._globals and name != _ITEM]

    def _body(self, into: list[ast.stmt], statements: Sequence[ast.stmt], at: ast.AST, *arguments: str) -> ast.Name:
        """Adds to `into` a function that runs the statements, and gives its name."""
        name, assigned = f"{GENERATED_PREFIX}{next(self._numbers)}", self._assigned(*statements)
        shared: list[ast.stmt] = [ast.Nonlocal(assigned)] if assigned else []
        shared += [ast.Global(self._globals)] if self._globals else []
        into.append(ast.copy_location(_define(name, arguments, [*shared, *self._block(statements), ast.Pass()]), at))
        return _load(name)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if unsupported_in(node):
            return _Expressions().generic_visit(node)
        own = list(in_same_scope(node.body))
        outer_globals, self._globals = self._globals, [n for s in own if isinstance(s, ast.Global) for n in s.names]
        nonlocals = [name for statement in own if isinstance(statement, ast.Nonlocal) for name in statement.names]
        parameters = [argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
        local = [name for name in self._assigned(*node.body) if name not in nonlocals + parameters]
        read = {name for statement in node.body for name in outer_names(statement)}
        # An annotation makes a name local without giving it a value.
        body: list[ast.stmt] = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1) for name in local
        ]
        body += [ast.Nonlocal(nonlocals)] if nonlocals else []
        body += [ast.Global(self._globals)] if self._globals else []
        run = self._body(body, node.body, node)
        outside = _closure_over(sorted(read.difference(local)))
        node.body = [*body, ast.Return(_call("function", node.body[0], run, outside))]
        self._globals = outer_globals
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return (_Expressions() if unsupported_in(node) else self).generic_visit(node)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.Pass()  # each body declares these for itself

    visit_Nonlocal = visit_Global

    def _condition(self, test: ast.expr) -> ast.expr:
        """Only its truth matters, so the parts of `and` and `or` need not have one type."""
        if not isinstance(test, ast.BoolOp):
            return _call("truth", test, self.visit(test))
        return self._chain(test, [self._condition(value) for value in test.values])

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = _call("and_" if isinstance(node.op, ast.And) else "or_", node, value, _later(result))
        return result

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        assigned = _closure_over(self._assigned(*node.body, *node.orelse))
        raises = ast.Constant(any(isinstance(statement, ast.Raise) for statement in node.body + node.orelse))
        arms = self._body(made, node.body, node), self._body(made, node.orelse, node)
        return [*made, _statement("if_", node.test, self._condition(node.test), *arms, assigned, raises)]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        assigned = _closure_over(self._assigned(node.target, *node.body, *node.orelse))
        breaks = ast.Constant(any(isinstance(inner, ast.Break) for inner in in_same_scope(node.body)))
        sources = _closure_over([inner.id for inner in ast.walk(node.iter) if isinstance(inner, ast.Name)])
        bind = ast.copy_location(ast.Assign([node.target], _load(_ITEM)), node.target)
        bodies = self._body(made, [bind, *node.body], node, _ITEM), self._body(made, node.orelse, node)
        return [*made, _statement("for_", node.iter, self.visit(node.iter), *bodies, assigned, sources, breaks)]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        assigned, in_test = _closure_over(self._assigned(node)), self._assigned(node.test)
        shared: list[ast.stmt] = [ast.Nonlocal(in_test)] if in_test else []
        test = f"{GENERATED_PREFIX}{next(self._numbers)}"
        made.append(ast.copy_location(_define(test, [], [*shared, ast.Return(self._condition(node.test))]), node))
        bodies = self._body(made, node.body, node), self._body(made, node.orelse, node)
        return [*made, _statement("while_", node.test, _load(test), *bodies, assigned)]

    def visit_With(self, node: ast.With) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        item, *others = node.items
        body: list[ast.stmt] = [ast.copy_location(ast.With(others, node.body), node)] if others else node.body
        if item.optional_vars:
            body = [ast.copy_location(ast.Assign([item.optional_vars], _load(_ITEM)), item.optional_vars), *body]
        assigned = _closure_over(self._assigned(*body))
        run = self._body(made, body, node, _ITEM)
        return [*made, _statement("with_", item.context_expr, self.visit(item.context_expr), run, assigned)]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return _statement("return_", node, *([self.visit(node.value)] if node.value else []))

    def visit_Break(self, node: ast.Break) -> ast.stmt:
        return _statement("break_", node)

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return _statement("continue_", node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        # A nonlocal name cannot be annotated.
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self._block([ast.copy_location(plain, node)])

    def visit_Assign(self, node: ast.Assign | ast.AugAssign | ast.Expr | ast.Delete) -> list[ast.stmt]:
        names = {name: _load(name) for name in bound_names(node.targets)} if isinstance(node, ast.Assign) else {}
        self.generic_visit(node)
        return [node, _statement("checkpoint", node, **names)]

    visit_AugAssign = visit_Expr = visit_Delete = visit_Assign

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._chain(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return (
            _call("not_", node, self._condition(node.operand))
            if isinstance(node.op, ast.Not)
            else self.generic_visit(node)
        )

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _call(
            "if_", node, self._condition(node.test), _later(self.visit(node.body)), _later(self.visit(node.orelse))
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return super().visit_Compare(node)
        self.generic_visit(node)
        relations = (ast.Lambda(_arguments("ab"), _comparison(_load("a"), op, _load("b"), node)) for op in node.ops)
        links = (
            ast.Tuple([relation, _later(right)], ast.Load())
            for relation, right in zip(relations, node.comparators, strict=True)
        )
        return _call("compare", node, node.left, *links)
