"""Streams: tiles that are loaded into shared memory ahead of the code that uses them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.isa.special import CheckIndex
from tilewright.language.core.indices import positive_int
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Index, Value, as_index, as_value
from tilewright.language.frontend.joins import cleaning_up
from tilewright.language.frontend.loops import RunTimeIterable
from tilewright.language.frontend.watch import Watch
from tilewright.language.pipeline.rings import Ring
from tilewright.language.pipeline.rings_inline import AsyncCopyRing, RegisterRing
from tilewright.language.pipeline.rings_producer import ProducerRing
from tilewright.language.pipeline.shared_rings import SharedRing
from tilewright.targets import Feature


class Stream(RunTimeIterable[Any]):
    """Tiles that are loaded ahead, from `tw.stream`. Loop over it with `for`, or call `take` and `release`."""

    _drains = True

    def __init__(
        self, load: Callable[[Value], Any], steps: Index, stages: int | None, ring: SharedRing | None, *, early: bool
    ) -> None:
        trace = current()
        if not callable(load):
            raise InvalidTypeError(f"A stream takes a function from a step to tiles, not {load!r}.")
        if not isinstance(ring, SharedRing | None):
            raise InvalidTypeError(f"ring= takes a tw.shared_ring, not {ring!r}.")
        if ring and stages is not None:
            raise InvalidValueError("A stream takes stages= or ring=, but not both: a shared ring has its own stages.")
        kind: type[Ring] = RegisterRing
        if trace.target.has(Feature.CP_ASYNC):
            kind = ProducerRing if trace.target.has(Feature.TMA) else AsyncCopyRing
        count = as_value(as_index(steps, "A stream's number of steps"), dtypes.int32)
        stages = None if stages is None else positive_int(stages, "stages")
        self._ring = kind(load, count, stages, ring, early=bool(early))
        self._step, self._is_looping = Cell.holding(0, "step"), False
        self._scope, self._turn = trace.at.scope, trace.at.turn
        self._watch = Watch([("the load function", load)])
        self._ring.open()

    @contextmanager
    def _in_own_scope(self, doing: str) -> Iterator[None]:
        trace = current()
        scope = trace.at.scope
        extents = {(each.first_warp, each.warps * each.groups) for each in (scope, self._scope)}
        if len(extents) > 1 or scope.warps > self._scope.warps:
            raise UnsupportedError(f"All the warps that made a stream, and no others, must {doing} its stages.")
        if self._turn and trace.at.turn is not self._turn:
            raise UnsupportedError(f"A stream that is made in a turn must {doing} its stages in that turn.")
        if self._is_looping:
            raise InvalidValueError(f"A for loop over a stream will {doing} its stages itself.")
        if self._ring.shared:
            self._ring.shared._note_use(self._ring)
        self._ring.is_used_in_smaller_scopes |= scope.warps < self._scope.warps
        with trace.changed(scope=self._scope):
            yield

    def take(self) -> Any:
        """Waits for the next step, and gives its tiles in shared memory. They are good until released."""
        trace, ring = current(), self._ring
        if name := self._watch.changed():
            raise UnsupportedError(
                f"This stream's load function uses `{name}`, which has changed since the stream was made.",
                "Loads run ahead of the code around them, so they may depend only on their step.",
            )
        with self._in_own_scope("take"):
            step = self._step.get()
            trace.run(CheckIndex("the stream's steps"), step._operand, ring.steps._operand)
            tiles = ring.take(step)
            self._step.set(step + 1)
        held = trace.at.held[self] = trace.at.held.get(self, 0) + 1
        if held > ring.stages:
            raise InvalidValueError(
                f"This take would hold {held} stages of a stream that has {ring.stages}.",
                "Release one first, or ask for more with stages=.",
            )
        ring.most_held, ring.is_left_held = max(ring.most_held, held), True
        return tiles[0] if ring.gives_one_tile else tuple(tiles)

    def release(self) -> None:
        """Gives back the oldest stage held, once the MMAs that read it are done."""
        self._release(may_lag=False)

    def _release(self, *, may_lag: bool) -> None:
        trace = current()
        with self._in_own_scope("release"):
            if not trace.at.held.get(self):
                raise InvalidValueError("This stream has no stage that is taken and not yet released.")
            self._ring.release(may_lag=may_lag)
        trace.at.held[self] -= 1
        self._ring.is_left_held = bool(trace.at.held[self])

    def _has_more(self) -> Value:
        return self._step.get() < self._ring.steps

    @contextmanager
    def _iteration(self) -> Iterator[Any]:
        if current().at.held.get(self) and not self._is_looping:
            raise InvalidValueError(
                "A stream's stages are released in order, so a for loop cannot start while one is held.",
                "Release it first, or give the tile that is to stay a stream or shared tile of its own.",
            )

        def leave() -> None:
            with current().changed(scope=self._scope):
                self._ring.flush()
                self._ring.release(may_lag=False)
            current().at.held[self] -= 1

        tiles = self.take()
        self._is_looping = True
        try:
            with cleaning_up(leave):
                yield tiles
        finally:
            self._is_looping = False
        self._release(may_lag=True)

    def _end(self) -> None:
        with current().changed(scope=self._scope):
            self._ring.flush()


def stream(
    load: Callable[[Value], Any],
    steps: Index,
    *,
    stages: int | None = None,
    ring: SharedRing | None = None,
    early: bool = False,
) -> Stream:
    """Loads the tiles `load(0)`, `load(1)`, ... into a ring of shared memory, as early as there is room.

    `load` gives one tile of a tensor, or a tuple of them, and may depend only on its step and on values that
    exist when the stream is made. `stages` defaults to as many as fit, up to four; or it uses the stages of a `ring`.
    `early` promises that its loads need not see what the block writes before the stream is made.
    """
    return Stream(load, steps, stages, ring, early=early)
