"""What the grouped GEMM does with one tile: how it multiplies, and how it stores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.grouped_gemm.row_tiles import Rows
from tilewright.kernels.grouped_gemm.views import GroupMatrix, RowsFrom
from tilewright.kernels.quantized_gemm import main_loop as quantized
from tilewright.kernels.quantized_gemm.formats import Weights

OwnRows = Callable[[tw.Tensor], Any]  # gives a view to store to, which starts at the tile's first row


class Operands(NamedTuple):
    a: tw.Tensor
    b: Any  # with the groups along the first axis
    sources: tw.Tensor | None = None  # for each row, the row of `a` that it is
    scales: Inputs = ()  # `[rows, blocks]` and `[groups, blocks, columns]`


@dataclass(frozen=True)
class DenseProduct:
    loop: MainLoop
    is_thin: bool = False  # whether most groups have one tile of rows, and so read their matrix once

    def multiply(
        self, operands: Operands, rows: Rows, column: Index, await_rows: Callable[[], None] | None = None
    ) -> tw.Accumulator:
        a, b, sources, scales = operands
        own: Any = a[sources[rows.first : rows.stop]] if sources else RowsFrom(a, rows.first)
        matrix: Any = GroupMatrix(b[rows.group], self.is_thin)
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
    def prefetch(self, results: Any, rows: Rows, column: Index, shape: Shape) -> None: ...

    def store(self, results: Any, own: OwnRows, rows: Rows, column: Index, total: tw.Value) -> None: ...


class Results(NamedTuple):
    out: tw.Tensor
    inputs: Inputs = ()  # numbers; tensors with a row for each row; and `[groups, 1, columns]`


@dataclass(frozen=True)
class ElementwiseEpilogue:
    """The GEMM's own."""

    epilogue: Epilogue

    def prefetch(self, results: Results, rows: Rows, column: Index, shape: Shape) -> None:
        """Its inputs are vectors."""

    def store(self, results: Results, own: OwnRows, rows: Rows, column: Index, total: tw.Value) -> None:
        inputs = [
            (x[rows.group] if x.ndim == 3 else x[rows.first :]) if isinstance(x, tw.Tensor) else x
            for x in results.inputs
        ]
        self.epilogue.store(own(results.out), (0, column), total, tuple(inputs))
