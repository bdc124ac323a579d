"""The biases and the activation, as the first product's epilogue."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.gemm.epilogues import part_of, parts
from tilewright.kernels.gemm.tile_scheduler import Place
from tilewright.kernels.grouped_gemm.products import store_in_rows
from tilewright.kernels.grouped_gemm.row_tiles import Rows
from tilewright.kernels.grouped_gemm.views import halves_of
from tilewright.kernels.moe.gates import Gate, Settings


class Activated(NamedTuple):
    hidden: tw.Tensor  # [rows, inner]
    kept: tuple[tw.Tensor, ...]  # the gate and the other half before the activation, each like `hidden`; or none
    biases: tuple[tw.Tensor, ...]  # theirs, each [experts, inner]; or none
    settings: Settings


@dataclass(frozen=True)
class GateEpilogue:
    gate: Gate
    part: Shape
    pairs: int  # as in `GroupMatrix`

    def store(self, results: Activated, rows: Rows, column: Index, total: tw.Value) -> None:
        height, width = total.shape[0], total.shape[1] // 2
        halves = tw.deinterleave(total, 1) if self.gate.is_interleaved else halves_of(total, self.pairs)
        for down, across in parts((height, width), self.part):
            gate, corner = part_of(halves[0], down, across), (down.start, column * width + across.start)
            values = [gate, tw.convert(part_of(halves[1], down, across), like=gate)]
            for side, bias in enumerate(results.biases):
                of_expert = bias.tile((1, gate.shape[1]), at=(rows.group, corner[1]))
                values[side] += tw.load(of_expert, like=gate).astype(tw.float32)
            hidden = self.gate.function(*values, *results.settings)[0]
            stores = *zip(results.kept, values, strict=False), (results.hidden, hidden)
            store_in_rows(rows, height, partial(_store, [(out, x.astype(out.dtype)) for out, x in stores], corner))


def _store(stores: list[tuple[tw.Tensor, tw.Value]], corner: Place, own: Callable[[tw.Tensor], Any]) -> None:
    for out, value in stores:
        tw.store(own(out).tile(value.shape, at=corner), value, once=True)
