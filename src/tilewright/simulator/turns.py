"""Each simulated rank's Python runs in a thread of its own. Only one runs at a time, so a simulation repeats."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

Result = TypeVar("Result")
own_rank: ContextVar[int | None] = ContextVar("own_rank", default=None)


class _Abandoned(BaseException):
    """Another rank has failed. Not an Exception, so that the rank's own `except` lets it pass."""


class Turns:
    def __init__(self, count: int) -> None:
        self.running = list(range(count))
        self.stalled: dict[int, Any] = {}  # the ranks that have waited since any last moved, each with its blocks
        self._gates = [threading.Semaphore(0) for _ in range(count)]
        self._failure: BaseException | None = None

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        results: dict[int, Result] = {}

        def work(rank: int) -> None:
            try:
                own_rank.set(rank)
                self._await_turn(rank)
                results[rank] = function(rank)
            except BaseException as error:
                if self._failure is None:
                    error.add_note(f"On rank {rank} of {len(self._gates)}.")
                    self._failure = error
            finally:
                self.running.remove(rank)
                self._wake_after(rank)

        threads = [threading.Thread(target=copy_context().run, args=(work, r), daemon=True) for r in self.running]
        for thread in threads:
            thread.start()
        self._gates[0].release()
        try:
            for thread in threads:
                thread.join()
        except KeyboardInterrupt as interrupt:
            self._failure = interrupt
        if self._failure:
            raise self._failure
        return [results[rank] for rank in sorted(results)]

    def let_others_run(self, rank: int) -> None:
        self._wake_after(rank)
        self._await_turn(rank)

    def _wake_after(self, rank: int) -> None:
        if self.running:
            self._gates[next((other for other in self.running if other > rank), self.running[0])].release()

    def _await_turn(self, rank: int) -> None:
        self._gates[rank].acquire()
        if self._failure:
            raise _Abandoned
