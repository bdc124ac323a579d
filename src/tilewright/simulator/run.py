"""A simulation's settings, and what it has counted."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tilewright.targets import Target


@dataclass(eq=False)
class Run:
    """What `tw.simulate` gives: totals over every kernel launched inside it."""

    target: Target
    exact: bool
    sms: int
    spin_limit: int
    instructions: Counter[str] = field(default_factory=Counter)
    """PTX opcodes, once for each warp that issued one."""
    bank_conflicts: int = 0
    """Shared-memory passes beyond the fewest possible."""
