"""What the host must know of a program to launch it. Unlike the program, it is small, and can be stored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from tilewright.errors import SourceLine
from tilewright.ir.grid import asks_for_its_block
from tilewright.ir.program import Program
from tilewright.ir.sizes import SizeArithmetic
from tilewright.isa.resources import Parameter


@dataclass(frozen=True)
class LaunchFacts:
    name: str
    line: SourceLine | None
    parameters: list[Parameter]
    written: list[int]  # the arguments
    threads: int
    shared_bytes: int
    cluster: tuple[int, int]
    sizes: SizeArithmetic
    is_persistent: bool
    asks_for_its_block: list[SourceLine | None]  # where it first does, if it does
    steals_tasks: bool
    idle_clusters: int
    only_tested: dict[int, SourceLine | None]
    waits: list[tuple[SourceLine | None, bool]]

    @classmethod
    def of(cls, program: Program) -> LaunchFacts:
        asking = asks_for_its_block(program)
        return cls(
            program.name,
            program.line,
            program.parameters(),
            sorted(program.written_tensors()),
            program.threads,
            program.shared_bytes,
            program.cluster,
            program.sizes,
            bool(program.task_counts),
            [asking.line] if asking else [],
            program.steals_tasks,
            program.idle_clusters,
            program.only_tested,
            program.waits,
        )

    @property
    def cluster_size(self) -> int:
        return prod(self.cluster)

    def without_lines(self) -> LaunchFacts:
        """A line holds its code object."""
        return replace(
            self,
            line=None,
            sizes=replace(self.sizes, checks=[check._replace(line=None) for check in self.sizes.checks]),
            asks_for_its_block=[None] * len(self.asks_for_its_block),
            only_tested=dict.fromkeys(self.only_tested),
            waits=[(None, is_grid_sync) for _, is_grid_sync in self.waits],
        )
