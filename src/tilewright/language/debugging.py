"""Looking inside a running kernel: `print` and `breakpoint`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from math import prod
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import InvalidTypeError, InvalidValueError, ResourceError, SourceLine
from tilewright.ir.nodes import AwaitReads
from tilewright.ir.values import Operand, Registers
from tilewright.isa.base import reinterpret
from tilewright.isa.debug import (
    MOST_SCALARS,
    BlockIndex,
    BringRegisters,
    Gathering,
    Print,
    ShowRegisters,
    block_of,
    printed_type,
)
from tilewright.isa.machine import Array, Machine, Space
from tilewright.isa.memory import Load, Store
from tilewright.isa.resources import Buffer
from tilewright.language.loops import counting_to, when
from tilewright.language.scopes import is_first_copy, sync, sync_threads, thread_index
from tilewright.language.shared import SharedTile, SharedTiles, buffer_address, scratch
from tilewright.language.tensors import GlobalTile, Tensor
from tilewright.language.tiles import indices
from tilewright.language.trace import GENERATED_PREFIX, current, is_ours
from tilewright.language.tracing import trace_kernel
from tilewright.language.values import Index, Value, as_value, constants, repeated, spread_over
from tilewright.layouts.thread import WARP

ELEMENTS_PER_LINE = 16  # a line is one printf, so that other threads' output cannot land inside it
MOST_LINES = 1024  # of one tile: the GPU's buffer for printf is small, and drops what overflows it

_Tile = Value | SharedTile | GlobalTile
_Part = str | Value


def print(*things: object) -> None:
    """Prints Python values, scalars and tiles, with the same text on the GPU and in the simulator.

    Each thread that runs it prints a line. With a tile among `things`, the scope syncs and prints once.
    """
    tiles: list[_Tile] = []
    parts = _joined((_parts_of(thing, tiles, str) for thing in things), " ")
    if (scalars := sum(isinstance(part, Value) for part in parts)) > MOST_SCALARS:
        raise ResourceError(f"One tw.print takes at most {MOST_SCALARS} scalars, not {scalars}.", "Split it in two.")
    if not tiles:
        return _print_line(parts)
    sync()
    with when(thread_index() == 0):
        _print_line(parts)
    for tile in tiles:
        if isinstance(tile, Value):
            _print_registers(tile)
        else:
            _print_memory(tile)
    return sync_threads()  # nobody overwrites a tile while it is being printed


def _joined(groups: Iterable[list[_Part]], separator: str) -> list[_Part]:
    return [part for group in groups for part in (separator, *group)][1:]


def _parts_of(thing: object, tiles: list[_Tile], as_text: Callable[[object], str] = repr) -> list[_Part]:
    """What stands for `thing` in the first line. Its tiles are added to `tiles`."""
    if isinstance(thing, Value) and not thing.layout:
        return [thing]
    if isinstance(thing, _Tile):
        _check_size(thing)
        tiles.append(thing)
        return [f"<{thing.dtype} tile {thing.shape}>"]
    if isinstance(thing, Tensor):
        raise InvalidTypeError(f"tw.print takes a tile, not all of {thing.source}.", "x.tile(shape, index) makes one.")
    if isinstance(thing, SharedTiles):
        raise InvalidTypeError(f"These are {len(thing)} shared tiles, and tw.print takes one.", "Index them.")
    if isinstance(thing, tuple | list):
        brackets = "[]" if isinstance(thing, list) else ("(", ",)" if len(thing) == 1 else ")")
        return [brackets[0], *_joined((_parts_of(item, tiles) for item in thing), ", "), brackets[1]]
    if isinstance(thing, dict):
        entries = ([*_parts_of(key, tiles), ": ", *_parts_of(item, tiles)] for key, item in thing.items())
        return ["{", *_joined(entries, ", "), "}"]
    text = as_text(thing)
    if bad := [character for character in text if character == "\0" or "\ud800" <= character <= "\udfff"]:
        raise InvalidValueError(f"The GPU cannot print the character {bad[0]!r}, in {text!r}.")
    return [text]


def _check_size(tile: _Tile) -> None:
    lines = prod(tile.shape[:-1]) * -(-tile.shape[-1] // ELEMENTS_PER_LINE)
    if lines > MOST_LINES:
        raise ResourceError(
            f"A tile of shape {tile.shape} is too large to print: it takes {lines:,} lines, of at most {MOST_LINES:,}.",
            "Print a part of it, or look at it with tw.breakpoint.",
        )


def _print_line(parts: Sequence[_Part]) -> None:
    values = [part.astype(printed_type(part.dtype)).operand for part in parts if isinstance(part, Value)]
    current().run(Print(tuple(part if isinstance(part, str) else part.dtype for part in parts)), *values)


def _print_row(row: Sequence[Value], width: int, read: Callable[[Value], Value]) -> None:
    """`row` is the row's index, or empty for a vector. `read` gives the elements at some columns."""

    def print_line(start: Value, count: int) -> None:
        elements = read(constants(range(count)) + start)
        place: list[_Part] = [*row, ", " if row else "", start, ":", start + count]
        _print_line(["[", *place, "] ", *_joined(([elements.pick([i])] for i in range(count)), " ")])

    whole_lines, rest = divmod(width, ELEMENTS_PER_LINE)
    if whole_lines:
        with counting_to(whole_lines) as line:
            print_line(line * ELEMENTS_PER_LINE, ELEMENTS_PER_LINE)
    if rest:
        print_line(as_value(width - rest), rest)


def _read_elements(tile: SharedTile | GlobalTile, within: Sequence[Value]) -> Value:
    count, inside = within[-1].operand.count, as_value(True)
    if isinstance(tile, SharedTile):
        space, addresses = Space.SHARED, tile.address_of(within)
        touched: dict[str, Any] = {"buffers": (tile.buffer,)}
    else:
        position, source = tile.position(within), tile.source
        for axis in tile.axes:
            inside &= (as_value(position[axis]) >= 0) & (position[axis] < source.sizes[axis])
        space, addresses, touched = Space.GLOBAL, source.address + source.offset(position), {"tensor": source.argument}
    inputs = repeated(addresses, count), repeated(inside, count)
    return Value(current().compute(Load(space, tile.dtype), tile.dtype, count, *inputs, repeat=count, **touched))


def _print_memory(tile: SharedTile | GlobalTile) -> None:
    with when(thread_index() == 0), counting_to(prod(tile.shape[:-1])) as index:
        row = [index] * (len(tile.shape) - 1)
        _print_row(row, tile.shape[-1], lambda columns: _read_elements(tile, [*row, columns]))


def _print_registers(tile: Value) -> None:
    """Goes through shared memory a row at a time, since a kernel may have little of it to spare."""
    trace, layout, width = current(), tile.tile_layout("print"), tile.shape[-1]
    staged, position = scratch((width,), tile.dtype), indices(tile)
    addresses = spread_over(staged.address_of([position[-1]]), layout)
    trace.add(AwaitReads(staged.buffer))
    with counting_to(prod(tile.shape[:-1])) as index:
        row = [index] * (layout.rank - 1)
        writes = as_value(is_first_copy(layout.threads)) & (position[0] == index if row else True)
        inputs = addresses, tile.operand, spread_over(writes, layout)
        trace.run(Store(Space.SHARED, tile.dtype), *inputs, repeat=layout.register_count, buffers=(staged.buffer,))
        sync_threads()
        with when(thread_index() == 0):
            _print_row(row, width, lambda columns: _read_elements(staged, [columns]))
        sync_threads()


class Stop(NamedTuple):
    """What a breakpoint's handler is given."""

    variables: dict[str, Any]
    block: BlockIndex
    threads: range  # those of the scope, numbered within the block
    line: SourceLine


def breakpoint(handler: Callable[[Stop], object] | None = None) -> None:
    """Syncs the scope and stops the simulator, with the function's variables as NumPy arrays. An error on the GPU.

    It opens Python's debugger, or calls `handler` with `.variables`, `.block`, `.threads` and `.line`.
    """
    trace, views = current(), _Views()
    if handler is not None and not callable(handler):
        raise InvalidTypeError(f"A breakpoint's handler is a function of one argument, not {handler!r}.")
    line, frames = trace.line(), _frames_of_caller()
    assert line
    named = {name: thing for frame in reversed(frames) for name, thing in frame.f_locals.items()}
    shown = {
        name: views.of(thing)
        for name, thing in named.items()
        if name.isidentifier() and not name.startswith(GENERATED_PREFIX) and _is_whole_here(thing)
    }
    function, author_globals = frames[-1].f_code.co_name, frames[-1].f_globals

    def show(machine: Machine, threads: range, inputs: list[Array]) -> None:
        stop = Stop({name: view(machine, inputs) for name, view in shown.items()}, block_of(machine), threads, line)
        if handler is None:
            _open_debugger(stop, function, author_globals)
        else:
            handler(stop)

    gathering = Gathering(line, trace.at.scope.warps * WARP, show)
    trace.run(BringRegisters(gathering), *views.operands)
    sync()
    with when(thread_index() == 0):
        trace.run(ShowRegisters(gathering), buffers=tuple(views.buffers))
    sync_threads()


def _frames_of_caller() -> list[FrameType]:
    """The author's innermost function, last, after the bodies and expressions of it that have frames of their own."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not trace_kernel.__code__:
        if not is_ours(frame.f_code.co_filename):
            frames.append(frame)
            if not frame.f_code.co_name.startswith((GENERATED_PREFIX, "<")):
                break
        frame = frame.f_back
    return frames


def _is_whole_here(thing: object) -> bool:
    """False for what may not exist at this point, and for a tile that is spread over some other scope."""
    trace = current()
    if isinstance(thing, Value):
        exists = not isinstance(thing.operand, Registers) or trace.is_visible(thing.operand.variable)
        return exists and (not thing.layout or thing.layout.warp_count == trace.at.scope.warps)
    if isinstance(thing, SharedTile):
        return not thing.buffer.has_ended and all(map(_is_whole_here, (thing.address, *thing.origin)))
    return not (isinstance(thing, SharedTiles) and thing.buffer.has_ended)


# Makes what the author sees of one variable, from the operands that the threads have brought.
_View = Callable[[Machine, list[Array]], Any]


class _Views:
    """Collects the operands that it takes to show some variables."""

    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.buffers: dict[Buffer, None] = {}

    def of(self, thing: object, inside: tuple[int, ...] = ()) -> _View:
        """`inside` has the containers around `thing`, in case one holds itself."""
        if _is_whole_here(thing) and id(thing) not in inside:
            if isinstance(thing, Value):
                return self._registers(thing)
            if isinstance(thing, SharedTile):
                return self._shared(thing)
            if isinstance(thing, SharedTiles):
                first = SharedTile.whole(thing.buffer, buffer_address(thing.buffer), thing.dtype, thing.memory)
                return self._shared(first, np.arange(len(thing)) * thing.buffer.stride)
            if type(thing) is dict:
                entries = {key: self.of(item, (*inside, id(thing))) for key, item in thing.items()}
                return lambda *state: {key: view(*state) for key, view in entries.items()}
            if isinstance(thing, tuple | list) and (type(thing) in (tuple, list) or hasattr(thing, "_make")):
                make, items = getattr(thing, "_make", type(thing)), [self.of(x, (*inside, id(thing))) for x in thing]
                return lambda *state: make(view(*state) for view in items)
        return lambda *state: thing

    def _bring(self, value: Index) -> int:
        self.operands.append(as_value(value).operand)
        return len(self.operands) - 1

    def _registers(self, value: Value) -> _View:
        number, layout = self._bring(value), value.layout

        def view(machine: Machine, inputs: list[Array]) -> Array:
            if layout is None:
                return inputs[number][:, 0]
            tile = np.empty(layout.shape, inputs[number].dtype)
            tile[tuple(np.moveaxis(layout.owners(), -1, 0))] = inputs[number]
            return tile

        return view

    def _shared(self, tile: SharedTile, copies: Array | int = 0) -> _View:
        """`copies` is the offset of each tile, if there are several alike."""
        numbers = [self._bring(index) for index in (tile.address, *tile.origin)]
        self.buffers[tile.buffer] = None

        def view(machine: Machine, inputs: list[Array]) -> Array:
            address, *origin = (int(inputs[number][0, 0]) for number in numbers)
            offsets = tile.memory.offset([o + i for o, i in zip(origin, np.indices(tile.shape), strict=True)])
            data = machine.peek(address + np.add.outer(copies, offsets), tile.dtype.size)
            return reinterpret(data, tile.dtype.numpy)[..., 0]

        return view


def _open_debugger(stop: Stop, function: str, author_globals: dict[str, Any]) -> None:
    """Calls Python's hook from a frame that has the variables as its locals, and the kernel's file and line."""
    variables = {"tw_block": stop.block, "tw_threads": stop.threads} | stop.variables
    hook = GENERATED_PREFIX + "hook"
    source = "\n" * (stop.line.number - 1) + f"def stopped({', '.join(variables)}): {hook}()"
    module = compile(source, stop.line.code.co_filename, "exec")
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    sys.stdout.write(f"Stopped at {stop.line} in block {stop.block}, threads {stop.threads[0]} to {stop.threads[-1]}\n")
    FunctionType(code.replace(co_name=function), author_globals | {hook: sys.breakpointhook})(*variables.values())
