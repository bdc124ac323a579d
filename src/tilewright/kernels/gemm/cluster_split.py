"""Split-K within a cluster: its blocks share a tile's depth, and add up through distributed shared memory.

Each block owns a part of the tile, and is sent the others' partial sums of it. That needs no scratch memory and no
second launch, and the sums are added in the same order as by `add_partial_sums`.
"""

from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.tile_scheduler import Place

Task = tuple[tw.Value, ...]  # a number, then the block's row and column in its cluster


def owner_count(shape: Shape, transposed: bool, splits: int) -> int:
    """The blocks that own a part. A thin tile has too few rows to give each one."""
    units = shape[0] // 8 if transposed else shape[1] // 16
    return max(count for count in range(1, splits + 1) if units % count == 0)


@dataclass(frozen=True)
class ClusterSplit:
    axis: int | None = None  # of the cluster. Along the other, blocks have tiles of their own, and multicast

    @property
    def splits(self) -> int:
        return 1 if self.axis is None else tw.cluster_shape()[self.axis]

    def group(self, tile: Shape) -> Shape:
        """What the cluster computes at a time."""
        return tuple(side * (1 if axis == self.axis else tw.cluster_shape()[axis]) for axis, side in enumerate(tile))

    def within_group(self, task: Task) -> Place:
        return tuple(0 if axis == self.axis else task[1 + axis] for axis in (0, 1))

    def add_and_store(
        self,
        c: tw.Tensor,
        place: Place,
        total: tw.Accumulator,
        inputs: Inputs,
        epilogue: Epilogue,
        task: Task,
        is_last: tw.Value,
    ) -> None:
        assert self.axis is not None
        splits, own_split, cut = self.splits, task[1 + self.axis], int(not total.transposed)
        owners = owner_count(total.shape, total.transposed, splits)
        shape = tuple(side // owners if axis == cut else side for axis, side in enumerate(total.shape))
        parts = [total.tile(shape, (0, owner) if cut else (owner, 0)) for owner in range(owners)]
        # In panels of 32 bytes, what a warp sends with one instruction lies together.
        inbox = tw.shared(shape, total.dtype, count=splits - 1, order="row" if cut else "column", swizzle=32)
        filled, emptied = tw.barrier(), tw.barrier(owners * tw.warp_count())
        clusters = tw.block_count(0) // tw.cluster_shape()[0]
        lap: Index = 0
        if task[0] >= clusters:
            lap = task[0] // clusters
            emptied.wait(lap - 1)

        def rank_of(split: int) -> tw.Value:
            return tw.cluster_rank() + (split - own_split) * (tw.cluster_shape()[0] if self.axis else 1)

        own = +parts[0]
        for owner in range(1, owners):
            own = tw.where(own_split == owner, parts[owner], own)
        for owner in range(owners):
            if own_split != owner:
                slot = tw.where(own_split > owner, own_split - 1, own_split)
                tw.send(inbox[slot].in_block(rank_of(owner)), parts[owner], filled)
        if own_split < owners:
            filled.expect(*[inbox[slot] for slot in range(splits - 1)])
            filled.wait(lap)
            sent = [tw.load(inbox[slot], like=own) for slot in range(splits - 1)]
            summed: Any = 0
            for split in range(splits):
                other = tw.where(split < own_split, sent[min(split, splits - 2)], sent[max(split - 1, 0)])
                summed = summed + tw.where(split == own_split, own, other)
            if not is_last:
                for split in range(splits):
                    emptied.arrive(block=rank_of(split))
            *batch, i, j = place
            within = (i, j * owners + own_split) if cut else (i * owners + own_split, j)
            epilogue.store(c, (*batch, *within), summed, inputs)
