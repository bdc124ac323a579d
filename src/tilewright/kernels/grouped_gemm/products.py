"""What the grouped GEMM does with one tile: how it multiplies, and how it stores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.grouped_gemm.row_tiles import Rows
from tilewright.kernels.grouped_gemm.views import GroupMatrix, RowsFrom
from tilewright.kernels.quantized_gemm import main_loop as quantized
from tilewright.kernels.quantized_gemm.formats import Weights

_LEAST_ROWS_FOR_TMA = 64  # a lower tile is seldom full


def store_in_rows(rows: Rows, height: int, store: Callable[[Callable[[tw.Tensor], Any]], None]) -> None:
    """`store` gets a function that gives a tensor's view of those rows. TMA cannot stop where a group ends."""
    if height >= _LEAST_ROWS_FOR_TMA and rows.stop - rows.first >= height:
        store(lambda out: RowsFrom(out, rows.first))
    else:
        store(lambda out: out[rows.first : rows.stop])


class Operands(NamedTuple):
    a: tw.Tensor
    b: Any  # with the groups along the first axis
    sources: tw.Tensor | None = None  # for each row, the row of `a` that it is
    scales: Inputs = ()  # `[rows, blocks]` and `[groups, blocks, columns]`


@dataclass(frozen=True)
class DenseProduct:
    loop: MainLoop
    is_thin: bool = False  # whether most groups have one tile of rows, and so read their matrix once
    pairs: int = 1  # as in `GroupMatrix`

    def multiply(
        self, operands: Operands, rows: Rows, column: Index, await_rows: Callable[[], None] | None = None
    ) -> tw.Accumulator:
        a, b, sources, scales = operands
        own: Any = a[sources[rows.first : rows.stop]] if sources else RowsFrom(a, rows.first)
        matrix: Any = GroupMatrix(b[rows.group], self.is_thin, self.pairs)
        scales = (scales[0][rows.first :], scales[1][rows.group]) if scales else ()
        return self.loop.product(own, matrix, (0, column), scales, await_operands=await_rows)


@dataclass(frozen=True)
class PackedProduct:
    loop: quantized.MainLoop

    def multiply(self, operands: Operands, rows: Rows, column: Index) -> tw.Accumulator:
        own: Any = RowsFrom(operands.a, rows.first)
        weights = Weights._make([None if each is None else each[rows.group] for each in operands.b])
        return self.loop.product(own, weights, (0, column), quantized.Columns(0, own.shape[1]))


class GroupEpilogue(Protocol):
    def store(self, results: Any, rows: Rows, column: Index, total: tw.Value) -> None: ...


class Results(NamedTuple):
    out: tw.Tensor
    inputs: Inputs = ()  # numbers; tensors with a row for each row; and `[groups, 1, columns]`


@dataclass(frozen=True)
class ElementwiseEpilogue:
    """The GEMM's own."""

    epilogue: Epilogue

    def store(self, results: Results, rows: Rows, column: Index, total: tw.Value) -> None:
        inputs = [
            (x[rows.group] if x.ndim == 3 else x[rows.first :]) if isinstance(x, tw.Tensor) else x
            for x in results.inputs
        ]
        place, given = (0, column), tuple(inputs)
        store_in_rows(rows, total.shape[0], lambda own: self.epilogue.store(own(results.out), place, total, given))
