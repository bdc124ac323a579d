"""The activation as the first product's epilogue, and its derivative as that of the first product backwards."""

from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.gemm.epilogues import part_of, parts
from tilewright.kernels.grouped_gemm.products import OwnRows
from tilewright.kernels.grouped_gemm.row_tiles import Rows
from tilewright.kernels.moe.gates import Gate, Settings

Halves = tuple[tw.Tensor, ...]  # the gate's, and the other


class Activated(NamedTuple):
    hidden: tw.Tensor  # [rows, inner]
    kept: Halves  # the same each, before the activation; or none
    biases: Halves  # [experts, inner] each, or none
    settings: Settings


@dataclass(frozen=True)
class GateEpilogue:
    gate: Gate
    part: Shape

    def prefetch(self, results: Activated, rows: Rows, column: Index, shape: Shape) -> None:
        """Its inputs are vectors."""

    def store(self, results: Activated, own: OwnRows, rows: Rows, column: Index, total: tw.Value) -> None:
        width = total.shape[1] // 2
        halves = tw.deinterleave(total, 1) if self.gate.is_interleaved else (total[:, :width], total[:, width:])
        for down, across in parts(halves[0].shape, self.part):
            gate = part_of(halves[0], down, across)
            values = [gate, tw.convert(part_of(halves[1], down, across), like=gate)]
            shape, corner = gate.shape, (down.start, column * width + across.start)
            for side, bias in enumerate(results.biases):
                of_expert = bias.tile((1, shape[1]), at=(rows.group, corner[1]))
                values[side] += tw.load(of_expert, like=gate).astype(tw.float32)
            stored = [*zip(results.kept, values, strict=False)]
            for out, value in (*stored, (results.hidden, self.gate.function(*values, *results.settings)[0])):
                tw.store(own(out).tile(shape, at=corner), value.astype(out.dtype), once=True)


class GateGradients(NamedTuple):
    kept: Halves
    weights: tw.Tensor  # [rows, 1]
    settings: Settings
    of_kept: tuple[tw.Tensor, ...]  # halves; or one tensor, if they are interleaved
    weighted: tw.Tensor  # the activation, times its row's weight
    of_weights: tw.Tensor  # [rows, tiles across]: the terms of each weight's gradient


@dataclass(frozen=True)
class GateGradientEpilogue:
    """`total` is the output's gradient times `w_down`, with no weight yet.

    Its dot product with the activation is the weight's gradient, so the experts' outputs need not be kept.
    """

    gate: Gate
    part: Shape

    def prefetch(self, results: GateGradients, rows: Rows, column: Index, shape: Shape) -> None:
        for kept in results.kept:
            tw.prefetch(kept[rows.first : rows.stop].tile(shape, (0, column)))

    def store(self, results: GateGradients, own: OwnRows, rows: Rows, column: Index, total: tw.Value) -> None:
        sums: dict[int, tw.Value] = {}
        for down, across in parts(total.shape, self.part):
            gradient = part_of(total, down, across)
            shape, (top, left) = gradient.shape, (down.start, column * total.shape[1] + across.start)
            weights = tw.load(own(results.weights).tile((shape[0], 1), at=(top, 0)), like=gradient)
            kept = [tw.load(own(each).tile(shape, at=(top, left)), like=gradient) for each in results.kept]
            hidden, *slopes = self.gate.function(*(each.astype(tw.float32) for each in kept), *results.settings)
            inside = left + tw.indices(gradient)[1] < results.weighted.shape[1]  # past it, `total` is garbage
            terms = tw.where(inside, gradient * hidden, 0).sum(1, keepdims=True)
            sums[top] = sums[top] + terms if top in sums else terms
            dtype, weighted = results.weighted.dtype, gradient * weights
            of_kept = [(weighted * slope).astype(dtype) for slope in slopes]
            tw.store(own(results.weighted).tile(shape, at=(top, left)), (hidden * weights).astype(dtype), once=True)
            if self.gate.is_interleaved:
                of_kept, left = [tw.interleave(*of_kept, 1)], 2 * left
            for out, value in zip(results.of_kept, of_kept, strict=True):
                tw.store(own(out).tile(value.shape, at=(top, left)), value, once=True)
        for top, terms in sums.items():
            tw.store(results.of_weights[rows.first : rows.stop].tile(terms.shape, at=(top, column)), terms)
