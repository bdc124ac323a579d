"""Printing from a kernel, on the GPU and in the simulator alike; and checks, which only the simulator makes."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, ResourceError
from tilewright.ir.nodes import AwaitReads
from tilewright.ir.values import Operand
from tilewright.isa.debug import (
    MOST_SCALARS,
    CheckCondition,
    Print,
    printed_type,
)
from tilewright.isa.machine import Space
from tilewright.isa.memory import Load, Store
from tilewright.language.core.branches import counting_to, when
from tilewright.language.core.trace import current
from tilewright.language.core.values import Value, as_value, constants, repeated, spread_over
from tilewright.language.memory.load_store import indices
from tilewright.language.memory.shared import SharedTile, SharedTiles, scratch
from tilewright.language.memory.tensors import GlobalTile, Tensor
from tilewright.language.sync.scopes import is_first_copy, sync, sync_threads, thread_index
from tilewright.layouts.thread import thread_factors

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


def check(condition: Value | bool, *things: object) -> None:
    """In the simulator, a thread in which the scalar `condition` is false raises what `print(*things)` would write.

    On the GPU it does nothing, so the kernel must be safe either way.
    """
    tiles: list[_Tile] = []
    holds, parts = as_value(condition), _joined((_parts_of(thing, tiles, str) for thing in things), " ")
    if tiles or holds.layout or holds.dtype is not dtypes.bool_:
        raise InvalidTypeError("tw.check takes a boolean scalar, and then text and scalars.", "Reduce a tile first.")
    kinds, values = _kinds_and_values(parts or ["A check failed."])
    current().run(CheckCondition(kinds), holds._operand, *values)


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
        raise InvalidTypeError(f"tw.print takes a tile, not all of {thing._source}.", "x.tile(shape, index) makes one.")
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


def _kinds_and_values(parts: Sequence[_Part]) -> tuple[tuple[str | dtypes.DType, ...], list[Operand]]:
    values = [part.astype(printed_type(part.dtype))._operand for part in parts if isinstance(part, Value)]
    return tuple(part if isinstance(part, str) else part.dtype for part in parts), values


def _print_line(parts: Sequence[_Part]) -> None:
    kinds, values = _kinds_and_values(parts)
    current().run(Print(kinds), *values)


def _print_row(row: Sequence[Value], width: int, read: Callable[[Value], Value]) -> None:
    """`row` is the row's index, or empty for a vector. `read` gives the elements at some columns."""

    def print_line(start: Value, count: int) -> None:
        elements = read(constants(range(count)) + start)
        place: list[_Part] = [*row, ", " if row else "", start, ":", start + count]
        _print_line(["[", *place, "] ", *_joined(([elements._pick([i])] for i in range(count)), " ")])

    whole_lines, rest = divmod(width, ELEMENTS_PER_LINE)
    if whole_lines:
        with counting_to(whole_lines) as line:
            print_line(line * ELEMENTS_PER_LINE, ELEMENTS_PER_LINE)
    if rest:
        print_line(as_value(width - rest), rest)


def _read_elements(tile: SharedTile | GlobalTile, within: Sequence[Value]) -> Value:
    count, inside = within[-1]._operand.count, as_value(True)
    if isinstance(tile, SharedTile):
        space, addresses = Space.SHARED, tile._address_of(within)
        touched: dict[str, Any] = {"buffers": (tile._buffer,)}
    else:
        position, source = tile._position(within), tile._source
        for axis in tile._axes:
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
    trace, layout, width = current(), tile._tile_layout("print"), tile.shape[-1]
    staged, position = scratch((width,), tile.dtype), indices(tile)
    addresses = spread_over(staged._address_of([position[-1]]), layout)
    trace.add(AwaitReads(staged._buffer))
    with counting_to(prod(tile.shape[:-1])) as index:
        row = [index] * (len(layout.shape) - 1)
        writes = as_value(is_first_copy(thread_factors(layout))) & (position[0] == index if row else True)
        inputs = addresses, tile._operand, spread_over(writes, layout)
        trace.run(Store(Space.SHARED, tile.dtype), *inputs, repeat=layout.register_count, buffers=(staged._buffer,))
        sync_threads()
        with when(thread_index() == 0):
            _print_row(row, width, lambda columns: _read_elements(staged, [columns]))
        sync_threads()
