"""One ring for several streams in turn, so that the loads do not stop between the stages of a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilewright.errors import InvalidValueError, UnsupportedError
from tilewright.isa.resources import Buffer
from tilewright.language.core.indices import positive_int
from tilewright.language.core.trace import current
from tilewright.language.frontend.joins import Join, flow

if TYPE_CHECKING:
    from tilewright.language.pipeline.rings import Ring

_ALIGNMENT = 1024  # the period of the widest swizzle, so that a stage can hold any tile
_ONE_AT_A_TIME = "Streams use a shared ring one after another: each is made, and then used up, before the next is made."


def _open_loops() -> set[Join]:
    """Those that run on the GPU."""
    return {join for join in flow().joins if join.kind == "finished"}


class SharedRing:
    """Stages of shared memory that streams use one after another, from `tw.shared_ring`."""

    def __init__(self, stages: int, stage_bytes: int, in_flight: int | None) -> None:
        trace = current()
        self._scope, self._arena, groups = trace.at.scope, trace.at.arena, trace.at.scope.groups
        size, copies = positive_int(stage_bytes, "stage_bytes"), groups * positive_int(stages, "stages")
        self._in_flight = stages if in_flight is None else positive_int(in_flight, "in_flight")
        self._buffer = Buffer("ring", size, _ALIGNMENT, trace.line(), copies, copies_are_stages=True, rings=groups)
        self._arena.buffers.append(self._buffer)
        self._users: list[Ring] = []
        self._made_in, self._used_in = set[Join](), set[Join]()  # the loops around the latest stream

    def _join(self, user: Ring) -> None:
        at = current().at
        if at.scope != self._scope or at.turn:
            raise UnsupportedError("A stream must be made in the scope of its shared ring, and outside tw.in_turns.")
        if self._buffer.has_ended:
            raise InvalidValueError("This ring was made in a shared scope that has ended.")
        if self._users and (self._users[-1].is_left_held or _open_loops() & self._used_in - self._made_in):
            raise UnsupportedError(f"The stream at {self._users[-1].line} is still using this ring.", _ONE_AT_A_TIME)
        self._users.append(user)
        self._made_in, self._used_in = _open_loops(), set()

    def _note_use(self, user: Ring) -> None:
        if user is not self._users[-1]:
            raise UnsupportedError(f"The stream at {self._users[-1].line} has taken over this ring.", _ONE_AT_A_TIME)
        self._used_in |= _open_loops()

    def _holding(self, step_bytes: int) -> Buffer:
        if step_bytes > self._buffer.part_bytes:
            raise InvalidValueError(
                f"A step of this stream takes {step_bytes:,} bytes, and a stage of its ring has "
                f"{self._buffer.part_bytes:,}."
            )
        return self._buffer


def shared_ring(stages: int, stage_bytes: int, *, in_flight: int | None = None) -> SharedRing:
    """A ring for `tw.stream(..., ring=)`. Its streams may have tiles of any shapes and types that fit a stage.

    With a producer, each stream's first loads follow the last loads of the one before, whatever the consumers wait for.
    It has at most `in_flight` steps on their way at once, since the block's own loads and signals wait behind them.
    """
    return SharedRing(stages, stage_bytes, in_flight)
