"""The nodes of a program. A finished program has only `Op`, `If`, `Loop`, `Block` and `Exit`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from tilewright.errors import SourceLine
from tilewright.ir.values import Operand, Registers, Variable
from tilewright.isa.base import Instruction
from tilewright.isa.resources import Buffer


class Scope(NamedTuple):
    """Who runs a tile operation together: each of `groups` groups of `warps` warps, side by side."""

    first_warp: int
    warps: int
    groups: int = 1


class Producer(NamedTuple):
    """The warps that fill the streams of a scope. Each of its groups has one."""

    first_warp: int
    serves: Scope


@dataclass(eq=False)
class Node:
    line: SourceLine | None = field(default=None, kw_only=True)

    body_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def bodies(self) -> list[Body]:
        return [getattr(self, name) for name in self.body_fields] if self.body_fields else []

    @property
    def reads(self) -> tuple[Operand, ...]:
        return ()

    @property
    def writes(self) -> tuple[Registers, ...]:
        return ()

    def variables(self) -> list[Variable]:
        """Those that this node itself reads or writes."""
        return [operand.variable for operand in self.reads + self.writes if isinstance(operand, Registers)]


Body = list[Node]


@dataclass(eq=False)
class Op(Node):
    """An instruction, `repeat` times over. Each repetition takes an equal share of every operand."""

    instruction: Instruction
    outputs: tuple[Registers, ...]
    inputs: tuple[Operand, ...]
    repeat: int = 1
    buffers: tuple[Buffer, ...] = ()  # the shared memory that it touches
    tensor: int | None = None  # the argument whose memory it touches
    awaited: str = ""  # what a wait is for, if its instruction does not say

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[Registers, ...]:
        return self.outputs


@dataclass(eq=False)
class If(Node):
    condition: Operand
    then: Body = field(default_factory=list)
    otherwise: Body = field(default_factory=list)

    body_fields = ("then", "otherwise")

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.condition,)


@dataclass(eq=False)
class Compound(Node):
    body: Body = field(default_factory=list)

    body_fields = ("body",)


@dataclass(eq=False)
class Loop(Compound):
    """Repeats until an `Exit` leaves it."""


@dataclass(eq=False)
class Block(Compound):
    """Runs its body once. An `Exit` goes to its end: that is `break`, `continue` and `return`."""

    label: object = field(default_factory=object, repr=False)


Awaits = Literal["check_uniformity", "lower_streams", "choose_stores", "place_syncs"]


@dataclass(eq=False)
class Gap(Block):
    """A place that the pass which it `awaits` fills, since what goes there depends on the rest of the kernel."""

    what: str = ""
    awaits: Awaits | None = None


@dataclass(eq=False)
class Exit(Node):
    label: object


@dataclass(eq=False)
class Role(Compound):
    """Only these warps run the body, each thread with `registers` registers if that is given."""

    warps: range = range(0)
    registers: int | None = None


@dataclass(eq=False)
class ProducerSection(Compound):
    """Runs in the first `warps` warps of a producer, and not in the consumer warps."""

    producer: Producer | None = None
    warps: int = 1


@dataclass(eq=False)
class SchedulerSection(Compound):
    """Runs in a warp of its own, which fetches the block's tasks."""


@dataclass(eq=False)
class InEveryRole(Compound):
    """Runs in the consumers, the producers and the MMA warp, each with registers of its own."""


@dataclass(eq=False)
class MmaSection(Compound):
    """Runs in the MMA warp, and not in the consumer warps."""


HelperSection = ProducerSection | MmaSection | SchedulerSection


@dataclass(eq=False)
class Refill(Compound):
    """Starts copies that nothing waits for soon, so it may be put off until some MMAs are under way."""


@dataclass(eq=False)
class Broadcast(Node):
    """The consumers, and the producer and the MMA warp if they need to, read what one thread has left in `buffer`."""

    result: Registers
    buffer: Buffer

    @property
    def writes(self) -> tuple[Registers, ...]:
        return (self.result,)


@dataclass(eq=False)
class Rendezvous(Node):
    """All producers and these consumer warps wait for each other, so that they see what these have written."""

    warps: range


@dataclass(eq=False)
class MmaGroup(Compound):
    """Asynchronous MMAs and their commit. Their waits are placed by the compiler."""

    accumulator: Variable | None = None
    operands: tuple[Variable, ...] = ()
    buffers: tuple[Buffer, ...] = ()


@dataclass(eq=False)
class AwaitReads(Node):
    """MMAs that read `buffer` must have finished; with no buffer, all that read outside a stream's ring.

    With `lagging`, only those that read a stage whose `Release` lagged.
    """

    buffer: Buffer | None = None
    lagging: bool = False


@dataclass(eq=False)
class Release(Node):
    """Gives a stage back: `prompt` if no MMA is reading it, else `lagging`, which gives back the one before."""

    buffer: Buffer
    prompt: Body = field(default_factory=list)
    lagging: Body = field(default_factory=list)

    body_fields = ("prompt", "lagging")


@dataclass(eq=False)
class LastRelease(Compound):
    """Waits for a loop's last MMAs and gives their stage back. It may be put off until their result is needed."""


@dataclass(eq=False)
class EndOfTurn(Compound):
    """Lets the next warpgroup start its MMAs. It need not wait for this one's to finish."""


@dataclass(eq=False)
class Publish(Node):
    """Ordinary writes to `buffer` are done. Becomes a proxy fence if TMA or wgmma reads that buffer."""

    buffer: Buffer


@dataclass(eq=False)
class FinishReads(Node):
    """Ordinary reads of `buffer` are done; with none, of all buffers but a stream's ring. TMA could still overtake
    them, so this becomes a proxy fence if it loads into one that they read.
    """

    buffer: Buffer | None = None


def walk(body: Body) -> Iterator[Node]:
    """Every node, in program order, parents first."""
    stack = [iter(body)]
    while stack:
        for node in stack[-1]:
            yield node
            if node.body_fields:
                stack += map(iter, reversed(node.bodies))
                break
        else:
            stack.pop()


def all_bodies(body: Body) -> list[Body]:
    """It and every body within it, as a list, so that a pass may change them."""
    return [body, *(inner for node in walk(body) for inner in node.bodies)]


def ops(body: Body) -> Iterator[Op]:
    return (node for node in walk(body) if isinstance(node, Op))


def consumer_ops(body: Body) -> Iterator[Op]:
    """Without those of the producer and the MMA warp."""
    elsewhere = set(ops([node for node in walk(body) if isinstance(node, HelperSection)]))
    return (op for op in ops(body) if op not in elsewhere)


def labels_used(body: Body) -> set[object]:
    return {node.label for node in walk(body) if isinstance(node, Exit)}


def labels_left(body: Body) -> set[object]:
    """Those outside `body` that it jumps to."""
    return labels_used(body) - {node.label for node in walk(body) if isinstance(node, Block)}


def rewrite(body: Body, change: Callable[[Node], Body | None]) -> None:
    """Replaces each node, children first, by what `change` returns for it; `None` keeps it."""
    changed: Body = []
    for node in body:
        for inner in node.bodies:
            rewrite(inner, change)
        replacement = change(node)
        changed.extend([node] if replacement is None else replacement)
    body[:] = changed
