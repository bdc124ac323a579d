"""A row as one block sees it. Run `r` belongs to cell `r % cells`, so a row of any length fits the block.

The threads hold each cell's greatest logit, so a pass that wants only the logits above some floor reads only the cells
that have any. Masses are added as integers, whose sum is the same in any order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

import tilewright as tw
from tilewright.kernels.common.types import LOWEST, Index
from tilewright.kernels.sampling.configs import RUN, DrawConfig
from tilewright.kernels.sampling.ordering import next_above
from tilewright.kernels.sampling.summaries import Summary
from tilewright.layouts import Factor, ThreadLayout

TOP_MASS = 2**32  # of the greatest logit. A row has under 2^31 logits, so its mass fits an int64
IN_A_WARP = ThreadLayout.spread((RUN,), warps=1, vector=4)
_COPIES = (Factor(32),)


def as_mass(weight: tw.Value) -> tw.Value:
    return (weight * float(TOP_MASS)).astype(tw.int64)


def zero_mass() -> tw.Value:
    """Typed from the start, so that a loop that carries it is traced only once."""
    return tw.lane_index().astype(tw.int64) * 0


def block_layout(length: int) -> ThreadLayout:
    """Each thread has neighbours, which makes a scan short."""
    return ThreadLayout.spread((length,), warps=tw.warp_count(), vector=length // (32 * tw.warp_count()))


def _power(logits: tw.Value, top: tw.Value, scale: tw.Value) -> tw.Value:
    """Of two, for a weight. The minimum makes it 0 where both are the same infinity."""
    return tw.minimum((logits - top) * scale, 0.0)


@dataclass(frozen=True)
class Cells:
    logits: tw.Tensor  # a vector
    config: DrawConfig
    scale: tw.Value
    tops: tw.Value  # of each cell
    top: tw.Value  # of the row
    listed: tw.SharedTile  # the cells that a pass reads, in order
    ends: tw.SharedTile  # for each cell, its mass and that of all before it

    @property
    def runs(self) -> tw.Value:
        return (self.logits.shape[0] + (RUN - 1)) // RUN

    def power(self, logits: tw.Value) -> tw.Value:
        return _power(logits, self.top, self.scale)

    def weight(self, logits: tw.Value) -> tw.Value:
        return tw.exp2(self.power(logits), fast=True)

    def least_with_power(self, power: tw.Value | float) -> tw.Value:
        """The least logit that has at least that power. It is never -inf."""
        reach = tw.maximum(power / self.scale, LOWEST[tw.float32])
        edge = self.top + reach
        return tw.where(edge - self.top < reach, next_above(edge), edge)

    def load(self, run: Index) -> tw.Value:
        """In a warp's scope. Past the row's end, the logits are -inf."""
        return tw.load(self.logits.tile(RUN, run), like=IN_A_WARP, fill=-inf)

    def list_cells(self, is_wanted: tw.Value) -> tw.Value:
        """Gives their count. The block must have synced since it last read the list."""
        (cell,), counts = tw.indices(is_wanted), tw.cumsum(is_wanted, 0)
        self.listed[tw.where(is_wanted, counts - 1, -1)] = cell
        self.listed[tw.where(cell == self.config.cells - 1, self.config.cells, -1)] = counts
        tw.sync()
        count: tw.Value = self.listed[self.config.cells]
        return count

    def own_steps(self, count: tw.Value, worker: Index, workers: int) -> Iterable[tw.Value]:
        """Each has the same cells of the list, however many warps share the steps."""
        return tw.loop(worker, tw.cdiv(count, self.config.loads), workers)

    def cells_of(self, step: tw.Value, count: tw.Value) -> tw.Value:
        """A vector that each lane has all of. Past the list's end, a cell that has no runs."""
        loads = self.config.loads
        cells = tw.load(self.listed.tile(loads, step), like=ThreadLayout((loads,), (Factor(loads, 0, 1),), _COPIES))
        return tw.where(tw.indices(cells)[0] < count - step * loads, cells, self.runs)

    def offsets(self, cell: Index) -> Iterable[tw.Value]:
        """From a cell's number to those of its runs."""
        return tw.loop(0, self.runs - cell, self.config.cells)

    def load_each(self, cells: tw.Value, offset: tw.Value) -> tw.Value:
        """A row for each cell."""
        runs = tw.minimum(cells + offset, self.runs)
        return tw.concatenate([self.load(runs[i])[None] for i in range(self.config.loads)]).astype(tw.float32)

    def accumulate(self, masses: tw.Value) -> tw.Value:
        """Sets `ends`, and gives the total."""
        tw.store(self.ends, tw.cumsum(masses, 0))
        tw.sync()
        total: tw.Value = self.ends[-1]
        return total

    def masses_from(self, floor: tw.Value) -> tw.Value:
        """Each cell's, counting only the logits that are at least `floor`. It spoils `ends`."""
        count = self.list_cells(self.tops >= floor)
        with tw.warp_scope() as warp:
            for step in self.own_steps(count, warp, self.config.warps):
                cells = self.cells_of(step, count)
                sums = tw.zeros(cells.shape, like=cells)
                for offset in self.offsets(cells[0]):
                    logits = self.load_each(cells, offset)
                    sums += tw.where(logits >= floor, self.weight(logits), 0.0).sum(1)
                self.ends[tw.where(cells < self.runs, cells, -1)] = as_mass(sums)
        tw.sync()
        return tw.where(self.tops >= floor, tw.load(self.ends, like=self.tops), 0)


def read_cells(logits: tw.Tensor, summary: Summary, scale: tw.Value, config: DrawConfig) -> tuple[Cells, tw.Value]:
    """Of one row. Also gives each cell's weight, which is NaN if the cell holds a NaN or +inf."""
    layout = block_layout(config.cells)

    def layer(number: Index) -> tuple[tw.Value, tw.Value]:
        tops, masses = [each.tile(config.cells, number) for each in summary]
        return tw.load(tops, like=layout, fill=-inf), tw.load(masses, like=layout)

    def rescaled(masses: tw.Value, tops: tw.Value, new_tops: tw.Value) -> tw.Value:
        return masses * tw.exp2(_power(tops, new_tops, scale), fast=True)

    tops, masses = layer(0)
    for number in range(1, summary.tops.grid(config.cells)[0]):
        other_tops, others = layer(number)
        greater = tw.maximum(tops, other_tops)
        # An explicit FMA, so that the compiler has no choice of which product to round.
        masses = tw.fma(masses, tw.exp2(_power(tops, greater, scale), fast=True), rescaled(others, other_tops, greater))
        tops = greater
    top = tops.max()
    listed, ends = tw.shared(config.cells + config.loads, tw.int32), tw.shared(config.cells, tw.int64)
    return Cells(logits, config, scale, tops, top, listed, ends), rescaled(masses, tops, top)
