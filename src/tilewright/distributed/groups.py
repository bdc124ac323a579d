"""The ranks that an op spans, as one of them sees it: their signals, and their room for what is on its way."""

from collections.abc import Callable, Hashable
from typing import Any

from tilewright import dtypes
from tilewright.caches import cached_property
from tilewright.dtypes import DType
from tilewright.isa.signals import FIRST_SLOT, MOST_RANKS
from tilewright.kernels.common.repacking import LINE_BYTES
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.symmetric import Symmetric

SLOTS_PER_SM = 4  # one for each block that the ops can have there


class Group:
    """Every rank makes the same calls on its own, in the same order."""

    least_room = 0
    why_no_peers = ""  # if the ranks cannot map each other's memory

    def __init__(self, rank: int, size: int, sms: int) -> None:
        self.rank, self.size, self.sms = rank, size, sms
        self._rooms: dict[int, Symmetric] = {}  # by size. All are kept, since plans and graphs point into them

    def zeros(self, shape: tuple[int, ...], dtype: DType, *, as_torch: bool = False) -> Symmetric:
        raise NotImplementedError

    def new_signals(self, slots: int) -> Symmetric:
        return self.zeros((FIRST_SLOT + slots, MOST_RANKS), dtypes.int64)

    @cached_property
    def signals(self) -> Symmetric:
        return self.new_signals(SLOTS_PER_SM * self.sms)

    def room(self, size: int, agree: Callable[[], None]) -> Symmetric:
        """The first that has this many bytes, which is the same one whenever a rank asks.

        Making one takes all the hosts, so `agree` first shows that all ranks are in this same call.
        """
        if (largest := max(self._rooms, default=0)) < size:
            agree()
            lines = cdiv(max(size, self.least_room, 2 * largest), LINE_BYTES)  # one axis would end at 2 GiB
            self._rooms[lines * LINE_BYTES] = self.zeros((lines, LINE_BYTES), dtypes.uint8)
        return next(room for own, room in self._rooms.items() if own >= size)

    def describe(self, key: int, call: str) -> None:
        """For the error, should another rank not meet this one with the same key."""
        raise NotImplementedError

    def run(self, op: str, planner: Callable[..., None], given: dict[str, Any], *constants: Hashable) -> list[Any]:
        """As `run_planned`. The planner gets the group before the constants."""
        return run_planned(op, planner, given, self, *constants)
