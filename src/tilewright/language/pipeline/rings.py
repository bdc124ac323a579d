"""A stream's ring of stages in shared memory, and what the ways of filling it have in common."""

from collections.abc import Callable
from typing import Any

from tilewright.caches import cached_property
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.passes.allocate import spare_shared_bytes
from tilewright.isa.base import Varies
from tilewright.isa.resources import Buffer
from tilewright.language.core.addresses import buffer_address
from tilewright.language.core.elementwise import where
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Index, Value
from tilewright.language.frontend.control import callee
from tilewright.language.memory.pages import Pages
from tilewright.language.memory.shared import SharedTile, tile_alignment
from tilewright.language.memory.tensors import GlobalTile
from tilewright.language.pipeline.shared_rings import SharedRing
from tilewright.language.sync.scopes import group_index
from tilewright.layouts.memory import MemoryLayout

_USUAL_STAGES = 4


class Ring:
    """Subclasses say how stages are filled. Each method traces the code for one point in the stream's life."""

    most_stages = _USUAL_STAGES  # that are worth having, when the author does not say

    def __init__(
        self, load: Callable[[Value], Any], steps: Value, stages: int | None, shared: SharedRing | None, *, early: bool
    ) -> None:
        self._load, self.steps, self._wanted_stages = load, steps, stages
        self.shared, self._may_start_early = shared, early
        trace = current()
        self.line, self._scope, self._arena = trace.line(), trace.at.scope, shared._arena if shared else trace.at.arena
        self._rings = self._scope.groups
        self.is_left_held = False  # whether its last take has no release
        self.is_used_in_smaller_scopes = False  # than the one that made it
        self.most_held = 1
        self.gives_one_tile = False
        self._example: list[GlobalTile | Pages] = []
        self._halved: dict[int, int] = {}  # the tiles of which a block holds only its half, each with the axis
        self._parts: list[tuple[int, MemoryLayout]] = []  # each tile's offset in a stage, and its layout
        if shared:
            shared._join(self)

    def open(self) -> None:
        """Where the stream is made."""

    def take(self, step: Value) -> list[SharedTile]:
        raise NotImplementedError

    def release(self, *, may_lag: bool) -> None:
        """Of the oldest stage held."""

    def flush(self) -> None:
        """After a loop whose releases may have lagged."""

    def _reserved_bytes(self) -> int:
        """What to leave for the rest of the kernel, when picking the number of stages."""
        return 0

    def tiles_of(self, step: Value) -> list[GlobalTile | Pages]:
        """Traces the author's load function."""
        trace = current()
        with trace.changed(line=None, in_load_function=True):
            given = callee(self._load)(step)
        self.gives_one_tile = isinstance(given, GlobalTile | Pages)
        tiles = list(given) if isinstance(given, tuple | list) else [given]
        if not tiles or not all(isinstance(tile, GlobalTile | Pages) for tile in tiles):
            hint = "tw.concatenate makes several into one." if any(isinstance(t, tuple | list) for t in tiles) else ""
            raise InvalidTypeError(f"A stream's load function must return tiles of tensors, not {given!r}.", hint)
        self._example = self._example or tiles
        if [(t.shape, t.dtype) for t in tiles] != [(t.shape, t.dtype) for t in self._example]:
            raise InvalidValueError("A stream's load function must give the same shapes and types at every step.")
        places = [operand for tile in tiles for operand in tile._whereabouts]

        def check_uniform() -> None:
            if trace.uniformity_in(self._scope).of(self.steps._operand, *places) & Varies.IN_BLOCK:
                raise UnsupportedError(
                    "A stream's tiles and its number of steps must be the same in all threads of its scope.",
                    "tw.broadcast(value) gives them all one thread's value.",
                )

        trace.later("check_uniformity", check_uniform)
        return tiles

    def _own_shape(self, part: int) -> tuple[int, ...]:
        shape = self._example[part].shape
        return tuple(side // 2 if axis == self._halved.get(part) else side for axis, side in enumerate(shape))

    @cached_property
    def buffer(self) -> Buffer:
        """Made once the load function has shown what a stage holds."""
        end, alignment = 0, 1
        for part, tile in enumerate(self._example):
            memory = MemoryLayout.for_tile(self._own_shape(part), tile.dtype.size, along=tile._contiguous_axis)
            start = -(-end // tile_alignment(memory)) * tile_alignment(memory)
            self._parts.append((start, memory))
            end, alignment = start + memory.size_bytes, max(alignment, tile_alignment(memory))
        if self.shared:
            return self.shared._holding(end)
        buffer = Buffer("stream", end, alignment, self.line, copies_are_stages=True, rings=self._rings)
        self._arena.buffers.append(buffer)
        buffer.copies = self._rings * (self._wanted_stages or self.most_stages * (2 if self._halved else 1))
        while not self._wanted_stages and buffer.copies > self._rings and not self._fits(buffer):
            buffer.copies -= self._rings
        return buffer

    def _fits(self, buffer: Buffer) -> bool:
        """Or else takes no more than other scopes have."""
        program, copies = current().program, buffer.copies
        spare, buffer.copies = spare_shared_bytes(program), 0
        without, buffer.copies = spare_shared_bytes(program), copies
        return spare >= min(self._reserved_bytes(), without)

    @property
    def stages(self) -> int:
        return self.buffer.copies // self._rings

    def _place(self, slot: Index) -> Index:
        """Among the stages of all groups."""
        return slot + group_index() * self.stages if self._rings > 1 else slot

    def stage(self, slot: Index) -> list[SharedTile]:
        address = buffer_address(self.buffer, self._place(slot))
        return [
            SharedTile(self.buffer, address + start, tile.dtype, memory, tile.shape, (0,) * len(tile.shape), part)
            for part, ((start, memory), tile) in enumerate(zip(self._parts, self._example, strict=True))
        ]

    def advance(self, slot: Cell) -> Value:
        """Moves a position on by one stage, and says whether it went round."""
        following = slot.get() + 1
        wrapped = following == self.stages
        slot.set(where(wrapped, 0, following))
        return wrapped
