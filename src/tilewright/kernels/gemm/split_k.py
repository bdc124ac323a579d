"""Split-K: with fewer tiles than SMs, several tasks share each tile's depth.

A second kernel adds their partial sums in a fixed order, and with no atomics, so a product repeats bit for bit.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.gemm.cluster_split import ClusterSplit, Task
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.main_loop import Share
from tilewright.kernels.gemm.tile_scheduler import Place, Schedule
from tilewright.layouts import Factor, ThreadLayout

_IN_FLIGHT = 8
ADDED_TILE = 16, 32
# Four by four in each thread, so that a mirror's stores fill whole sectors too.
_LAYOUT = ThreadLayout(ADDED_TILE, (Factor(4, 1, 1), Factor(4, 0, 1)), (Factor(8, 1, 4), Factor(4, 0, 4)))


class Work(NamedTuple):
    """The groups of tiles that one launch computes. With `partial_sums`, each group is `splits` tasks."""

    first: Index
    groups: Index
    splits: Index = 1
    partial_sums: tw.Tensor | None = None  # [group, split * rows of a group, columns of a group]
    is_wanted: tw.Tensor | None = None  # if the GPU decides that: one element, 1 or 0

    def wanted_groups(self) -> Index:
        return self.groups if self.is_wanted is None else self.groups * self.is_wanted[0]

    def tasks(self) -> Place:
        return self.wanted_groups() * self.splits, *tw.cluster_shape()

    def locate(self, task: Task) -> tuple[Index, Index]:
        """The split and the group. Neighbouring tasks are at the same depth, and so share operands."""
        return divmod(tw.maximum(task[0], 0), tw.maximum(self.groups, 0)) if self.partial_sums else (0, task[0])

    def first_task(self) -> Task:
        return *divmod(tw.block_index(0), tw.cluster_shape()[0]), tw.block_index(1)

    def is_blocks_last(self, task: Task) -> tw.Value:
        return task[0] >= self.tasks()[0] - tw.block_count(0) // tw.cluster_shape()[0]

    def place(self, schedule: Schedule, c: tw.Tensor, tile: Shape, task: Task, in_cluster: ClusterSplit) -> Place:
        (down, across), (u, v) = in_cluster.group((1, 1)), in_cluster.within_group(task)
        *batch, row, column = schedule.place_of_group(c, in_cluster.group(tile), self.first + self.locate(task)[1])
        return *batch, row * down + u, column * across + v

    def share(self, task: Task, in_cluster: ClusterSplit) -> Share:
        if in_cluster.axis is not None:
            return Share(task[1 + in_cluster.axis], in_cluster.splits, in_step=in_cluster.group((1, 1)) != (1, 1))
        return Share(self.locate(task)[0], self.splits if self.partial_sums else 1)

    def store_partial_sum(self, task: Task, total: tw.Value) -> None:
        assert self.partial_sums
        split, group = self.locate(task)
        place = group, split * tw.cluster_shape()[0] + task[1], task[2]
        tw.store(self.partial_sums.tile(total.shape, place), total, once=True)


@tw.kernel(warps=1)
def add_partial_sums(
    c: tw.Tensor, inputs: Inputs, work: Work, *, group: Shape, schedule: Schedule, epilogue: Epilogue
) -> None:
    assert work.partial_sums
    assert group[0] % ADDED_TILE[0] == group[1] % ADDED_TILE[1] == 0
    down, across = group[0] // ADDED_TILE[0], group[1] // ADDED_TILE[1]
    for number, u, v in tw.tasks((work.wanted_groups(), down, across)):
        *batch, row, column = schedule.place_of_group(c, group, work.first + number)
        total: Any = 0
        for first in range(0, work.splits, _IN_FLIGHT):
            # Past the last split, these are zeros.
            tiles = [work.partial_sums.tile(ADDED_TILE, (number, (first + i) * down + u, v)) for i in range(_IN_FLIGHT)]
            total = sum([tw.load(tile, like=_LAYOUT) for tile in tiles], total)
        epilogue.store(c, (*batch, row * down + u, column * across + v), total, inputs)
