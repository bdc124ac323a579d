"""Which tiles of which sequence each of attention's tasks computes."""

from dataclasses import dataclass

import tilewright as tw
from tilewright.kernels.attention.varlen import Span, last_at_most
from tilewright.kernels.common.types import Index


@dataclass(frozen=True)
class TileScheduler:
    """Under a causal mask, a late tile has more keys than an early one. So a sequence's tiles go to its tasks in a
    zigzag: with 4 tasks and 8 tiles, task 0 gets tiles 0 and 7, task 1 gets 1 and 6, and all have equal work.
    """

    tensor: tw.Tensor
    offsets: tw.Tensor | None
    side: int
    per_task: int = 1
    per_sequence: int | None = None  # a fixed number of tasks, in place of a number of tiles for each task

    def tasks(self, heads: Index) -> tuple[Index, Index, Index]:
        sequences, tokens, most = self.tensor.shape[0], self.tensor.shape[2], self.side * self.per_task
        if not self.offsets:
            return sequences, heads, self.per_sequence or tw.cdiv(tokens, most)
        sequences = self.offsets.shape[0] + 1
        return (sequences, heads, self.per_sequence) if self.per_sequence else (1, heads, tokens // most + sequences)

    def find(self, number: tw.Value, task: tw.Value) -> tuple[Index, Index]:
        """The sequence, and the task's number within it, from the first and last index that `tw.tasks` gives."""
        if not self.offsets or self.per_sequence:
            return number - 1 if self.offsets else number, task
        most = self.side * self.per_task
        return last_at_most(task, lambda own, start: start // most + own + 1, self.offsets, self.tensor.shape[2])

    def rounds(self, span: Span, task: Index) -> Index:
        """How many tiles a task gets."""
        tiles, tasks = span.tiles(self.side), self._tasks_of(span)
        rounds = tiles // self.per_sequence if self.per_sequence else self.per_task - 1
        return tw.where(task < tasks, rounds + (self.tile(span, task, rounds) < tiles), 0)

    def tile(self, span: Span, task: Index, round_: Index) -> Index:
        tasks = self._tasks_of(span)
        return round_ * tasks + tw.where(round_ % 2 == 0, task, tasks - 1 - task)

    def _tasks_of(self, span: Span) -> Index:
        return self.per_sequence or tw.cdiv(span.tiles(self.side), self.per_task)
