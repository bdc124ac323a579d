"""The host's work for calls of one kind, as Python functions that are generated from recordings.

Each function checks its guards, allocates and launches. Where a guard fails, it hands the call to the function that
was recorded with that outcome, which repeats none of the guards so far. So they form a tree.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright.symbols import Line, Names, Recording, Symbol

MOST_RECORDINGS = 1024  # in a tree, which then starts anew
Call = tuple[list[Any], list[Any], Sequence[int], int]  # its sizes and numbers, its arrays, their addresses, the stream
Replay = Callable[[*Call], Any]  # which gives the results, or an `Exit`
_STATEMENT = object()


class Script(Recording):
    """A recording with statements. They may name the call's `inputs`, `held` arrays, `addresses` and `stream`.

    A call that fails a guard starts again elsewhere, so none may follow a launch.
    """

    def __init__(self, tree: _Tree, call: Call) -> None:
        super().__init__(tree.names)
        self._call = inputs, *_ = call
        self.inputs = [each if i in tree.constants else self.variable(f"s{i}", each) for i, each in enumerate(inputs)]
        self.sizes_vary = any(type(each) is int and i not in tree.constants for i, each in enumerate(inputs))

    def asks(self, question: Callable[[*Call], bool]) -> bool:
        """A guard on the call itself, or on the time. Once true, it must stay so."""
        return self.guard(question(*self._call), "{}(*call)", question)

    def variable(self, name: str, value: object = 0) -> Any:
        """For what the function has by that name. With no value, it may only be added to and passed on."""
        return Symbol(value, name, self)

    def state(self, template: str, *operands: object) -> None:
        self.lines.append(Line(*self.spelt(template, operands), outcome=_STATEMENT))

    def call(self, function: Callable[..., object], arguments: Sequence[object]) -> None:
        self.state(f"{{}}({'{}, ' * len(arguments)})", function, *arguments)


class _Tree:
    def __init__(self, constants: dict[int, Any]) -> None:
        """The inputs that have never changed are constants, which need only one guard between them."""
        self.constants, self.names, self.recordings = constants, Names(), 0


class Exit:
    """Where a call has left the tree. It stands in for the function that is missing there."""

    def __init__(self, exits: _Exits | None = None, key: Hashable = None) -> None:
        self.exits, self.key = exits, key

    def __call__(self, *_: object) -> Exit:
        return self


class _Exits(dict[Hashable, Replay]):
    """Of one function, by the guard's number; and for a guard on a value, by that too."""

    def __init__(self, tree: _Tree, passed: frozenset[str], guards: list[str]) -> None:
        self.tree, self._passed, self._guards = tree, passed, guards

    def __missing__(self, key: Hashable) -> Exit:
        return Exit(self, key)

    def known_at(self, key: Any) -> frozenset[str]:
        return self._passed.union(self._guards[: (key if isinstance(key, int) else key[0]) + 1])


class Replays:
    """`first` takes every call. If it gives an `Exit`, `run_recorded` adds the function that the call needs."""

    def __init__(self, *, has_constants: bool = True) -> None:
        self.first: Replay = Exit()
        self._tree: _Tree | None = None
        self._has_constants = has_constants

    def run_recorded(self, left_at: Exit, record: Callable[[Script], None], *call: *Call) -> Any:
        inputs = call[0]
        exits = left_at.exits if left_at.exits is not None and left_at.exits.tree.recordings < MOST_RECORDINGS else None
        tree = _Tree(self._constants_among(inputs)) if exits is None else exits.tree
        script = Script(tree, call)
        try:
            record(script)
        finally:
            script.is_open = False
            del script._call  # its symbols and it are a cycle, which must not hold the caller's arrays
        tree.recordings += 1
        replay = _compiled(tree, script, None if exits is None else exits.known_at(left_at.key))
        if exits is None:
            self._tree, self.first = tree, replay
        else:
            exits[left_at.key] = replay
        results = replay(*call)
        # The answer to `Script.asks` may have changed meanwhile.
        return self.run_recorded(results, record, *call) if type(results) is Exit else results

    def _constants_among(self, inputs: list[Any]) -> dict[int, Any]:
        if not self._tree:
            return dict(enumerate(inputs)) if self._has_constants else {}
        kept = self._tree.constants.items()
        return {i: value for i, value in kept if inputs[i] is value or (type(value) is int and inputs[i] == value)}


def _needed(lines: Sequence[Line], passed: frozenset[str]) -> list[Line]:
    names, kept = set[str](), []
    for line in reversed(lines):
        if line.name in names if line.name else line.text not in passed:
            kept.append(line)
            names.update(line.reads)
    return kept[::-1]


def _compiled(tree: _Tree, script: Script, passed: frozenset[str] | None) -> Replay:
    """`passed` has the guards that a call has met before it gets here; it is None for the tree's root."""
    guards: list[str] = []
    rows = [
        "inputs, held, addresses, stream = call",
        f"[{', '.join(f's{i}' for i in range(len(script.inputs)))}] = inputs",
    ]
    if passed is None and tree.constants:
        # Equal floats may differ, as 0.0 and -0.0 do.
        tests = ((i, "!=" if type(value) is int else "is not", value) for i, value in tree.constants.items())
        differs = " or ".join(f"s{i} {test} {tree.names.of_constant(value)}" for i, test, value in tests)
        rows.append(f"if {differs}: return {tree.names.of_constant(Exit())}")
    passed = passed or frozenset()
    for line in _needed(script.lines, passed):
        if line.name or line.outcome is _STATEMENT:
            rows.append(f"{line.name} = {line.text}" if line.name else line.text)
            continue
        if type(line.outcome) is bool:
            rows.append(f"if {'not ' * line.outcome}({line.text}): return exits[{len(guards)}](*call)")
        else:
            differs = f"(found := {line.text}) != {tree.names.of_constant(line.outcome)}"
            rows.append(f"if {differs}: return exits[{len(guards)}, found](*call)")
        guards.append(line.text)
    source = "def replay(*call, exits=exits):\n" + "".join(f" {row}\n" for row in rows)
    made: dict[str, Any] = {"exits": _Exits(tree, passed, guards)}
    exec(compile(source, "<a recorded call>", "exec"), tree.names.objects, made)
    return made["replay"]  # type: ignore[no-any-return]
