"""One call of a kernel, as the kernel object and the autotuner see it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from tilewright.cuda import driver
from tilewright.isa.resources import Argument, TensorArgument
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import arrays
from tilewright.runtime.dlpack import Borrowed
from tilewright.runtime.nesting import Nesting, leaf_names, nested
from tilewright.runtime.places import Place, chosen, place_for
from tilewright.simulator.run import Run
from tilewright.symbols import as_size

NUMBERS = (bool, int, float, np.generic)
NestedArgument = Argument | tuple["NestedArgument", ...]


def with_sizes_from(tensor: TensorArgument, inputs: Iterator[Any]) -> TensorArgument:
    shape, strides = (tuple(islice(inputs, len(tensor.shape))) for _ in range(2))
    return replace(tensor, shape=tuple(map(as_size, shape)), strides=strides)


class Call:
    """The positional arguments, with tuples taken apart."""

    __slots__ = ("arguments", "borrowed", "devices", "leaves", "names", "nesting", "stream")

    def __init__(self, names: tuple[str, ...], nesting: Nesting, leaves: list[Any], needs_data: bool) -> None:
        self.names = leaf_names(names, nesting) if any(nesting) else names
        self.nesting, self.leaves = nesting, leaves
        self.arguments: list[Argument] = []
        self.devices: dict[str, int | None] = {}
        self.borrowed: Borrowed | None = None  # one of the arrays, if they came through DLPack
        for number, (name, leaf) in enumerate(zip(self.names, leaves, strict=True)):
            if leaf is None or isinstance(leaf, NUMBERS):
                self.arguments.append(leaf)
                continue
            if arrays.is_foreign(leaf):
                leaf = leaves[number] = self.borrowed = arrays.held(leaf, name)
            tensor, self.devices[name] = arrays.describe(leaf, name, needs_data=needs_data)
            self.arguments.append(tensor)
        if self.borrowed:
            arrays.check_one_library("A kernel", (leaves[i] for i in self.tensors()))
        device = next(iter(self.devices.values()), None)
        self.stream = self.borrowed.stream if self.borrowed else arrays.current_stream(device)  # the arrays' library's

    def tensors(self) -> dict[int, TensorArgument]:
        """By their numbers among the leaves."""
        return {i: each for i, each in enumerate(self.arguments) if isinstance(each, TensorArgument)}

    def nested(self) -> list[NestedArgument]:
        return nested(self.nesting, iter(self.arguments))

    def as_given(self) -> list[Any]:
        return nested(self.nesting, (leaf.array if isinstance(leaf, Borrowed) else leaf for leaf in self.leaves))

    def place(self) -> Place:
        return place_for(self.devices, self.stream)

    def kinds_and_inputs(self) -> tuple[Hashable, list[Any]]:
        """What a recorded call holds for; and the sizes, strides and numbers, which it takes each time."""
        choice, inputs = chosen.get(), list[Any]()
        context = None if isinstance(choice, Run) or None in self.devices.values() else driver.context_key(self.stream)
        kinds: list[Any] = [choice, context, self.nesting, *self.devices.values()]
        for each in self.arguments:
            if isinstance(each, TensorArgument):
                kinds.append((len(each.shape), each.dtype, each.address % CHUNK, each.peers))
                inputs += each.shape + each.strides
            else:
                kinds.append(type(each))
                inputs += () if each is None else (each,)
        return tuple(kinds), inputs

    def arguments_from(self, inputs: Iterable[Any]) -> list[Argument]:
        left = iter(inputs)
        return [
            with_sizes_from(each, left) if isinstance(each, TensorArgument) else None if each is None else next(left)
            for each in self.arguments
        ]

    def addresses(self) -> tuple[int, ...]:
        return tuple([a.address for a in self.arguments if isinstance(a, TensorArgument)])

    def run(self, launches: Callable[[int], None]) -> None:
        """Gives `launches` the stream."""
        if self.borrowed:
            self.borrowed.run(launches)
        else:
            launches(self.stream)
