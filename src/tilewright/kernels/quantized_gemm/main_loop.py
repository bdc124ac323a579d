"""The main loop of a product with packed weights, as a tile function that any kernel may call.

The weights are widened in registers, and only an MMA's first operand can come from there. So the accumulator is
transposed: the weights' rows fill the instruction's long side, and a few rows of activations its short one.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.gemm.tile_scheduler import Place
from tilewright.kernels.quantized_gemm.dequantize import Encoding
from tilewright.kernels.quantized_gemm.formats import Weights

SPLIT_UNIT = 256  # columns. Every step divides it, so a split has the same columns whatever the tile


class Columns(NamedTuple):
    """A part of the depth. It starts at a multiple of the step, and ends at one, or where the weights do."""

    first: Index
    length: Index

    @classmethod
    def of_split(cls, whole: Index, split: Index, splits: Index) -> "Columns":
        if not isinstance(splits, tw.Value) and splits == 1:
            return cls(0, whole)
        each = tw.cdiv(tw.cdiv(whole, SPLIT_UNIT), splits) * SPLIT_UNIT
        return cls(split * each, tw.maximum(tw.minimum(whole - split * each, each), 0))


@dataclass(frozen=True)
class MainLoop:
    encoding: Encoding
    m: int  # rows of activations
    n: int  # rows of weights: a multiple of 64, and of 16 for each warp
    k: int  # columns in a step: 64, 128 or 256
    stages: int | None = None
    depth: int = 32  # columns that are widened for each `tw.mma`
    in_turns: bool = False  # whether two warpgroups alternate, each widening a step's weights under the other's MMAs
    is_thin: bool = False  # whether the product waits for memory, and reads each weight once

    def accumulator(self) -> tw.Accumulator:
        return tw.accumulator((self.m, self.n), warps=(1, tw.warp_count()), transposed=True)

    def product(self, x: tw.Tensor, weights: Weights, place: Place, columns: Columns) -> tw.Accumulator:
        """One tile of `x @ weights.T`. It is yet to be multiplied by the rows' factors, over `encoding.gain`."""
        (i, j), first, evict = place, columns.first // self.k, "first" if self.is_thin else None

        def operands(step: tw.Value) -> tuple[tw.GlobalTile, ...]:
            packed = self.encoding.tiles(weights, (self.n, self.k), (j, first + step), evict)
            return x.tile((self.m, self.k), (i, first + step), unfilled=0), *packed

        total = self.accumulator()
        for activations, *packed in tw.stream(operands, tw.cdiv(columns.length, self.k), stages=self.stages):
            self.add(total, activations, packed)
        return total

    def add(self, total: tw.Accumulator, x: tw.SharedTile, packed: list[tw.SharedTile]) -> None:
        """One step. `packed` is what a stream made of `encoding.tiles`."""
        like = tw.operand_layout(total, self.depth, x.dtype).T
        widened = self.encoding.widened(packed, like, x.dtype)
        operands = list(widened) if self.in_turns else widened
        with tw.in_turns() if self.in_turns else nullcontext():
            for number, weights in enumerate(operands):
                tw.mma(total, x.tile((self.m, self.depth), (0, number)), weights.T)
        if self.is_thin:
            tw.mma_wait(total)  # the stage is then refilled at once, and not a step later

    def prefetch(self, weights: Weights, place: Place, columns: Columns, steps: int) -> None:
        """Brings the first weights into L2, as may be done before the previous kernel ends."""
        for step in tw.loop(steps):
            for tile in self.encoding.tiles(weights, (self.n, self.k), (place[1], columns.first // self.k + step)):
                tw.prefetch(tile)
