"""The activation as the epilogue of one product with both weights, and its gradient as that of another."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Shape, corner_of
from tilewright.kernels.gated_mlp.gates import GateFunction
from tilewright.kernels.gemm.epilogues import part_of, parts
from tilewright.kernels.gemm.tile_scheduler import Place
from tilewright.kernels.grouped_gemm.views import halves_of

_MOST_LIVE_REGISTERS = 160  # of sums and of loaded pairs


class BothWeights(NamedTuple):
    """A product's B, each `[hidden, inner]`. A tile has the same columns of both, in a pair of strips for each warp."""

    strips: tuple[tw.Tensor, ...]  # the gate's weight and the other, in turns

    def tile(self, shape: Shape, index: Place, **_: Any) -> Any:
        (depth, j), count = index, len(self.strips)
        strip, first = (shape[0], shape[1] // count), j * (count // 2)
        return tw.concatenate([each.tile(strip, (depth, first + i // 2)) for i, each in enumerate(self.strips)], 1)


class Activated(NamedTuple):
    hidden: tw.Tensor
    kept: tw.Tensor | None  # [tokens, 2 * inner]. Gate and up alternate, so that the backward pass loads whole sectors


@dataclass(frozen=True)
class ActivationEpilogue:
    gate: GateFunction
    part: Shape
    pairs: int

    def prefetch(self, c: tw.Tensor, shape: Shape, place: Place, inputs: Activated) -> None:
        """It loads nothing."""

    def store(self, c: tw.Tensor, place: Place, total: tw.Value, inputs: Activated) -> None:
        halves = halves_of(total, self.pairs)
        top, left = corner_of(halves[0].shape, place)
        for rows, columns in parts(halves[0].shape, self.part):
            gate, row, column = part_of(halves[0], rows, columns), top + rows.start, left + columns.start
            up = tw.convert(part_of(halves[1], rows, columns), like=gate)
            if inputs.kept:
                _store(inputs.kept, (row, 2 * column), tw.interleave(gate, up))
            _store(inputs.hidden, (row, column), self.gate(gate, up)[0])


class Gradients(NamedTuple):
    kept: tw.Tensor
    d_gate: tw.Tensor
    d_up: tw.Tensor
    hidden: tw.Tensor | None  # worked out again for the gradient of `w_down`, so that it need not be kept


@dataclass(frozen=True)
class GradientEpilogue:
    gate: GateFunction
    part: Shape

    def prefetch(self, c: tw.Tensor, shape: Shape, place: Place, inputs: Gradients) -> None:
        """Fetched a whole tile ahead, gate and up would be pushed out of the L2 by the results, and read twice."""

    def store(self, c: tw.Tensor, place: Place, total: tw.Value, inputs: Gradients) -> None:
        (top, left), cuts = corner_of(total.shape, place), parts(total.shape, self.part)
        corners = [(top + rows.start, left + columns.start) for rows, columns in cuts]
        gradients, loaded = [part_of(total, *cut) for cut in cuts], dict[int, tw.Value]()

        def load(number: int) -> None:
            if number < len(cuts) and number not in loaded:
                like, (row, column) = tw.interleave(gradients[number], gradients[number]), corners[number]
                loaded[number] = tw.load(inputs.kept.tile(like.shape, at=(row, 2 * column), evict="first"), like=like)

        for number, gradient in enumerate(gradients):
            load(number)
            assert gradient.layout
            if (len(cuts) - number + inputs.kept.dtype.size) * gradient.layout.register_count <= _MOST_LIVE_REGISTERS:
                load(number + 1)
            hidden, *slopes = self.gate(*tw.deinterleave(loaded[number].astype(tw.float32)))
            results = [each.astype(inputs.kept.dtype) for each in (*(gradient * slope for slope in slopes), hidden)]
            for out, values in zip(inputs[1:], results, strict=True):
                if out:
                    _store(out, corners[number], values, evict="first")


def _store(out: tw.Tensor, corner: Place, values: tw.Value, **hints: Any) -> None:
    tw.store(out.tile(values.shape, at=corner, **hints), values.astype(out.dtype), once=True)
