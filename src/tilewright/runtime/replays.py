"""The host's work for calls of one kind, as Python functions that are generated from recordings.

Each function checks its guards, allocates and launches. Where a guard fails, it hands the call to the function that
was recorded with that outcome, which repeats none of the guards so far. So they form a tree.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright.symbols import Line, Names, Recording, Symbol

MOST_RECORDINGS = 1024  # in a tree, which then starts anew
Call = tuple[Sequence[Any], Sequence[Any], Sequence[int], int]  # its sizes and numbers; arrays; addresses; stream
Replay = Callable[[*Call], Any]  # which gives the results, or an `Exit`
_RECENT_CALLS = 64
_STATEMENT = object()


class Script(Recording):
    """A recording with statements. They may name the call's `held` arrays, `addresses` and `stream`."""

    def __init__(self, tree: _Tree, call: Call) -> None:
        super().__init__(tree.names)
        self._call = inputs, *_ = call
        self.inputs = [each if i in tree.constants else self.variable(f"s{i}", each) for i, each in enumerate(inputs)]
        self.is_final = True  # whether these inputs will always get this recording
        self.sizes_vary = any(type(each) is int and i not in tree.constants for i, each in enumerate(inputs))

    def asks(self, question: Callable[[*Call], bool]) -> bool:
        """A guard on the call itself, or on the time. Once true, it must stay so."""
        self.is_final &= (answer := question(*self._call))
        return self.guard(answer, "{}(*call)", question)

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
        self.recent: list[Any] | None = None

    def remember(self) -> list[Any]:
        """From now on, `recent[hash(inputs) % len(recent)]` may be `inputs, finish, kept`.

        A call with equal inputs can then skip the guards, with `finish(kept, held, addresses, stream)`.
        """
        self.recent = [(None, None, None)] * _RECENT_CALLS
        return self.recent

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
        replay = _compiled(tree, script, None if exits is None else exits.known_at(left_at.key), self.recent)
        if exits is None:
            self._tree, self.first = tree, replay
        else:
            exits[left_at.key] = replay
        results = replay(*call)
        # The answer to `Script.asks` may have changed meanwhile.
        return self.run_recorded(results, record, *call) if type(results) is Exit else results

    def _constants_among(self, inputs: Sequence[Any]) -> dict[int, Any]:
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


def _in_two(script: Script, passed: frozenset[str]) -> tuple[list[Line], list[str], list[Line]]:
    """The guards and arithmetic; the names that follow from the inputs alone; and the statements, which read those."""
    of_inputs = {f"s{i}" for i in range(len(script.inputs))}
    for line in script.lines:
        if line.name and line.reads and of_inputs.issuperset(line.reads):
            of_inputs.add(line.name)
    work = _needed(
        [x for x in script.lines if (x.name not in of_inputs if x.name else x.outcome is _STATEMENT)], passed
    )
    kept = sorted(of_inputs.intersection(name for line in work for name in line.reads))
    handing_on = Line(f"kept = [{', '.join(kept)}]", tuple(kept), outcome=_STATEMENT)
    return _needed([*(line for line in script.lines if line.outcome is not _STATEMENT), handing_on], passed), kept, work


def _compiled(tree: _Tree, script: Script, passed: frozenset[str] | None, recent: list[Any] | None) -> Replay:
    """`passed` has the guards that a call has met before it gets here; it is None for the tree's root."""
    guards: list[str] = []
    rows = ["inputs, held, addresses, stream = call"]
    rows.append(f"[{', '.join(f's{i}' for i in range(len(script.inputs)))}] = inputs")
    if passed is None and tree.constants:
        # Equal floats may differ, as 0.0 and -0.0 do.
        tests = ((i, "!=" if type(value) is int else "is not", value) for i, value in tree.constants.items())
        differs = " or ".join(f"s{i} {test} {tree.names.of_constant(value)}" for i, test, value in tests)
        rows.append(f"if {differs}: return {tree.names.of_constant(Exit())}")
    checks, kept, work = _in_two(script, passed := passed or frozenset())
    for line in checks:
        if line.name or line.outcome is _STATEMENT:
            rows.append(_text_of(line))
            continue
        if type(line.outcome) is bool:
            rows.append(f"if {'not ' * line.outcome}({line.text}): return exits[{len(guards)}](*call)")
        else:
            differs = f"(found := {line.text}) != {tree.names.of_constant(line.outcome)}"
            rows.append(f"if {differs}: return exits[{len(guards)}, found](*call)")
        guards.append(line.text)
    if recent and script.is_final:
        rows.append(f"{tree.names.of_constant(recent)}[hash(inputs) % {len(recent)}] = inputs, finish, kept")
    functions = {
        "finish(kept, held, addresses, stream)": [f"[{', '.join(kept)}] = kept", *map(_text_of, work)],
        "replay(*call)": [*rows, "return finish(kept, held, addresses, stream)"],
    }
    source = "".join(f" def {head}:\n" + "".join(f"  {row}\n" for row in body) for head, body in functions.items())
    made: dict[str, Any] = {}
    exec(compile(f"def make(exits):\n{source} return replay", "<a recorded call>", "exec"), tree.names.objects, made)
    return made["make"](_Exits(tree, passed, guards))  # type: ignore[no-any-return]


def _text_of(line: Line) -> str:
    return f"{line.name} = {line.text}" if line.name else line.text
