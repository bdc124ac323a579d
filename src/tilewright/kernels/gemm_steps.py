"""What a product's main loop does with each pair of tiles."""

from dataclasses import dataclass
from typing import Literal

import tilewright as tw
from tilewright.kernels.gemm_finishes import Inputs
from tilewright.kernels.gemm_schedules import Index, Place, Shape

SCALE_BLOCK = 128


@dataclass(frozen=True)
class Step:
    precision: Literal["ieee", "tf32"] = "ieee"

    def sum_type(self, operand: tw.DType) -> tw.DType:
        return {tw.int8: tw.int32, tw.float64: tw.float64}.get(operand, tw.float32)

    def add(
        self,
        total: tw.Accumulator,
        x: tw.SharedTile,
        y: tw.SharedTile,
        split: tuple[int, int] | None,
        scales: Inputs,
        at: Place,
    ) -> None:
        """`at` is the tile's row, its step along the depth, and its column."""
        tw.mma(total, x, y, precision=self.precision)


@dataclass(frozen=True)
class PromotedStep(Step):
    """Sums each step apart and adds that in float32: Ada's and Hopper's own fp8 sums keep only 13 bits.

    Scales that change along the depth, `[rows, blocks]` and `[blocks, columns]`, are applied in that addition.
    """

    rows: int | None = None  # summed at a time, if the second accumulator must be smaller than the first
    scale_spans: Shape = (1, 1)  # the rows of A, and the columns of B, that share a scale

    def add(
        self,
        total: tw.Accumulator,
        x: tw.SharedTile,
        y: tw.SharedTile,
        split: tuple[int, int] | None,
        scales: Inputs,
        at: Place,
    ) -> None:
        (m, k), n = x.shape, y.shape[1]
        rows = self.rows or m
        for number in range(m // rows):
            part = total.tile((rows, n), (number, 0))
            partial = tw.dot(x.tile((rows, k), (number, 0)), y, warps=split, transposed=total.transposed)
            if scales:
                block = at[1] * k // SCALE_BLOCK
                of_a = _scales(scales[0], part, at[0] * m + number * rows, block, self.scale_spans[0])
                of_b = _scales(scales[1].T, part.T, at[2] * n, block, self.scale_spans[1]).T
                part += partial * (of_a * of_b) if self.scale_spans[1] > 1 else partial * of_a * of_b
            else:
                part += partial


def _scales(scales: tw.Tensor, like: tw.Value, first_row: Index, block: Index, span: int) -> tw.Value:
    """A column of scales, or just one if the tile's rows all share it."""
    if span == 1:
        return tw.load(scales.tile((like.shape[0], 1), at=(first_row, block)), like=like)
    return tw.load(scales.tile((1, 1), at=(first_row // span, block)), like=like)
