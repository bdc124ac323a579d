"""A simulation's settings, and what it has counted."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any

from tilewright.caches import cached_property
from tilewright.errors import UnsupportedError
from tilewright.simulator.fabric import Fabric, Link
from tilewright.simulator.turns import Result, own_rank
from tilewright.targets import Feature, Target

_HEADINGS = ("line", "bank conflicts", "extra sectors", "global bytes", "shared bytes", "MMAs")


@dataclass
class LineProfile:
    """What the simulator has counted at one source line."""

    bank_conflicts: int = 0
    """Shared-memory passes beyond the fewest possible."""
    extra_sectors: int = 0
    """32-byte sectors of global memory touched beyond the fewest possible: uncoalesced accesses."""
    global_bytes: int = 0
    shared_bytes: int = 0
    mmas: int = 0
    """Tensor-core instructions, once for each warp that issued one."""


@dataclass(eq=False)
class Run:
    """What `tw.simulate` gives: totals over every kernel launched inside it. Printing it shows the profile."""

    _target: Target
    _exact: bool
    _sms: int
    _spin_limit: int
    _check: bool
    _size_limit: int
    links: list[Link]
    """For each device, the bytes that it has `sent` to the others and `received` from them."""
    _multicast: bool
    _seeds: range
    instructions: Counter[str] = field(default_factory=Counter)
    """PTX opcodes, once for each warp that issued one."""
    _profile: dict[str, LineProfile] = field(default_factory=lambda: defaultdict(LineProfile))
    _timeline: Any = None  # while a tw.profile stands inside it
    _plans: dict[Any, Any] = field(default_factory=dict)  # of the ops that have been called inside it

    @property
    def profile(self) -> dict[str, LineProfile]:
        """By source line, such as "gemm.py:12"."""
        return dict(self._profile)

    @property
    def bank_conflicts(self) -> int:
        """Shared-memory passes beyond the fewest possible."""
        return sum(line.bank_conflicts for line in self.profile.values())

    @cached_property
    def _fabric(self) -> Fabric:
        return Fabric(self.links, multicast=self._multicast and self._target.has(Feature.MULTIMEM), check=self._check)

    def on_each_device(self, function: Callable[[int], Result]) -> list[Result]:
        """Runs `function(rank)` for every rank, as torchrun would in a process for each, and gives the results."""
        if own_rank.get() is not None:
            raise UnsupportedError("on_each_device cannot be called from one of its own ranks.")
        try:
            return self._fabric.start_together().run(function)
        except BaseException:
            del self._fabric  # the ranks stopped at different places
            raise

    def __str__(self) -> str:
        # Shorter names first, so that line 9 of a file comes before line 10.
        lines = sorted(self._profile, key=lambda line: (line.rpartition(":")[0], len(line), line))
        counts = {line: astuple(self._profile[line]) for line in lines}
        counts["total"] = tuple(sum(row[i] for row in counts.values()) for i in range(len(_HEADINGS) - 1))
        rows = [_HEADINGS, *((line, *(f"{count:,}" for count in row)) for line, row in counts.items())]
        widths = [max(len(row[i]) for row in rows) for i in range(len(_HEADINGS))]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def machine_of(run: Run) -> tuple[Target, int]:
    """Its target, and its number of SMs."""
    return run._target, run._sms


def fabric_of(run: Run) -> Fabric:
    return run._fabric
