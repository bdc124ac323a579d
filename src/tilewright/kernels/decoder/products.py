"""A few tokens times a layer's weights. A block takes 16 rows at a time, and its warps split the columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add, mul, pos

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder.arguments import Linear, Norm
from tilewright.kernels.decoder.configs import MOST_SEQUENCES, ROWS, WARPS
from tilewright.kernels.decoder.progress import OUT, Count, Done, Step
from tilewright.kernels.decoder.weight_formats import INT4, columns_in, stored_tiles, widened
from tilewright.layouts import Factor, ThreadLayout

_LANES = Factor(4, 1, 2), Factor(MOST_SEQUENCES, 0, 1)
_OPERAND = ThreadLayout((MOST_SEQUENCES, 64), (Factor(2, 1, 1), Factor(8, 1, 8)), _LANES)
Panel = tuple[list[tw.Value], tw.Value]  # a warp's columns of x for each step, and the sum of their squares


def _as_operand(x: tw.Value) -> tw.Value:
    """In the registers that an MMA takes it from. It passes through shared memory, a small piece at a time."""
    pieces = (x.tile(_OPERAND.shape, (0, i)) for i in range(x.shape[1] // _OPERAND.shape[1]))
    return tw.concatenate([tw.convert(piece, like=_OPERAND) for piece in pieces], 1)


@dataclass(frozen=True)
class Product:
    """`norm(x) @ weights.T + bias + addend`. The norm's division is left to the end, so it holds nothing up."""

    step: Step
    layer: Index
    x: tw.Tensor
    linear: Linear
    shape: tuple[int, int]  # of the weights
    norm: Norm | None = None
    addend: tw.Tensor | None = None
    matrices: int = 1  # of that shape, one below another, whose tiles are finished together

    def run(self, after: Count, out: tw.Tensor, done: Done, combine: Callable[..., tw.Value] = pos) -> None:
        """Waits for that count, and stores `combine(*sums)` for each of this block's tiles."""
        count, norm = tw.cdiv(tw.cdiv(self.shape[0], ROWS) - tw.block_index(), tw.block_count()), self.norm
        if count > 0:
            weights = tw.stream(self._load, count * self._steps * self.matrices, ring=self.step.ring)
            gain, is_held = norm.gains[self.layer] if norm else 1.0, self._panels == 1
            norm_weights = self._columns(norm.weights, self.layer, 1, 0) if norm and is_held else None
            self.step.wait(*after)  # the weights are loading meanwhile
            only_panel = self._panel(0, norm_weights) if is_held else None
            for turn in range(count):
                tile = turn * tw.block_count() + tw.block_index()
                lines = [self._factor_and_addend(tile, matrix) for matrix in range(self.matrices)]
                sums = self._sums(weights, only_panel)
                scale = gain * tw.rsqrt(sums.pop() / self.shape[1] + self.step.shape.eps) if norm else 1.0
                result = combine(*(total * (scale * a) + b for total, (a, b) in zip(sums, lines, strict=True)))
                tw.store(out.tile(OUT, (0, tile)), result.astype(out.dtype))
            self.step.signal(done, count)  # once, since each signal waits for the loads that are in flight

    @property
    def _steps(self) -> int:
        return tw.cdiv(self.shape[1], columns_in(self.linear))

    @property
    def _panels(self) -> int:
        """x is held in registers, a panel of its columns at a time."""
        return tw.cdiv(self._steps, self.step.config.held_columns * WARPS // columns_in(self.linear))

    def _load(self, number: tw.Value) -> list[tw.GlobalTile]:
        turn, within = divmod(tw.maximum(number, 0), self._steps * self.matrices)
        row = (turn * tw.block_count() + tw.block_index()) * ROWS + within % self.matrices * self.shape[0]
        return stored_tiles(self.linear, self.layer, row, within // self.matrices)

    def _columns(self, tensor: tw.Tensor, row: Index, height: int, panel: Index) -> list[tw.Value]:
        """A warp's own, for each step. It asks for whole cache lines, since all the blocks want the same ones."""
        held, width = tw.cdiv(self._steps, self._panels), columns_in(self.linear) // WARPS
        lanes, registers = (Factor(8, 1, 8), Factor(4, 0, 1)), (Factor(8, 1, 1), Factor(2, 0, 4))
        like = ThreadLayout((MOST_SEQUENCES, width), (*registers, Factor(width // 64, 1, 64)), lanes)
        with tw.warp_scope():
            places = [(row, (panel * held + i) * WARPS + self.step.warp) for i in range(held)]
            return [tw.load(tensor.tile((height, width), place), like=like) for place in places]

    def _panel(self, panel: Index, norm_weights: list[tw.Value] | None = None) -> Panel:
        parts = self._columns(self.x, 0, MOST_SEQUENCES, panel)
        with tw.warp_scope():
            squares = reduce(add, (part.astype(tw.float32) * part for part in parts)).sum(1, keepdims=True)
            if self.norm:
                parts = list(map(mul, parts, norm_weights or self._columns(self.norm.weights, self.layer, 1, panel)))
            return list(map(_as_operand, parts)), squares

    def _factor_and_addend(self, tile: tw.Value, matrix: int) -> tuple[tw.Value | float, tw.Value]:
        row, bias, factors = tile * ROWS + matrix * self.shape[0], self.linear.bias, self.linear.factors
        total = tw.load(self.addend.tile(OUT, (0, tile))).astype(tw.float32) if self.addend else tw.zeros(OUT)
        total += tw.load(bias.tile((1, ROWS), at=(self.layer, row)), like=total) if bias else 0.0
        if not factors:
            return 1.0, total
        return tw.load(factors.tile((1, ROWS), at=(self.layer, 0, row)), like=total) / INT4.gain(self.x.dtype), total

    def _sums(self, weights: tw.Stream, only_panel: Panel | None) -> list[tw.Value]:
        """Of one tile of each matrix, and last, with a norm, of x's squares."""
        squares: tw.Value | float = 0.0
        with tw.warp_scope():
            totals = [tw.accumulator(OUT, transposed=True) for _ in range(self.matrices)]
            for panel in range(1) if only_panel else tw.loop(self._panels):
                parts, more = only_panel or self._panel(panel)
                squares += more if self.norm else 0.0
                for i, part in enumerate(parts):
                    if self._steps % len(parts) == 0 or panel * len(parts) + i < self._steps:
                        for total in totals:
                            tw.mma(total, part, widened(weights.take(), self.step.warp, part).T)
                            weights.release()
        own: dict[tw.SharedTiles, tw.Value | float] = dict(zip(self.step.shares, totals, strict=False))
        if self.norm:
            own[tw.shared((MOST_SEQUENCES, 1), tw.float32, count=WARPS)] = squares
        tw.sync()  # the last tile's shares have been read
        with tw.warp_scope():
            for share, each in own.items():
                tw.store(share[self.step.warp], each)
        tw.sync()
        return [reduce(add, [tw.load(share[i], like=tw.zeros(OUT)) for i in range(WARPS)]) for share in own]
