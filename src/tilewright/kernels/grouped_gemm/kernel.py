"""The grouped GEMM, and the gradient of its matrices. Both run the GEMM's main loop."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright.kernels.common.types import place_of
from tilewright.kernels.gemm.epilogues import Epilogue
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.gemm.tile_scheduler import in_bands
from tilewright.kernels.grouped_gemm.products import DenseProduct, GroupEpilogue, Operands, PackedProduct
from tilewright.kernels.grouped_gemm.row_tiles import RowTiles
from tilewright.kernels.grouped_gemm.views import GatheredColumns


@dataclass(frozen=True)
class GroupedGemm:
    """Its `RowTiles` are as high as a whole cluster's tiles, so that a cluster's blocks share a group."""

    shape: tuple[int, int]
    product: DenseProduct | PackedProduct
    epilogue: GroupEpilogue
    band: int = 8
    ping_pong: bool = False


@tw.kernel(warps=8)
def grouped_gemm(tiles: RowTiles, operands: Operands, results: Any, width: tw.Value, *, gemm: GroupedGemm) -> None:
    """`width` is that of the product, in columns."""
    down, across = tw.cluster_shape()
    count, columns = tw.maximum(tiles.listed[0], 0), tw.maximum(tw.cdiv(width, gemm.shape[1] * across), 0)
    with tw.warpgroup_scope() if gemm.ping_pong else nullcontext():
        among: Any = "groups" if gemm.ping_pong else "blocks"
        for number, i, j in tw.tasks((count * columns, down, across), band=1, among=among):
            tile, column = in_bands(tw.maximum(number, 0), count, columns, gemm.band)
            rows, column = tiles.rows(tile), column * across + j if across > 1 else column
            if down > 1:
                rows = rows._replace(first=tw.minimum(rows.first + i * gemm.shape[0], rows.stop))
            gemm.epilogue.store(results, rows, column, gemm.product.multiply(operands, rows, column))


def _back_and_forth(task: tw.Value, tasks: tw.Value, wave: tw.Value) -> tw.Value:
    """Tasks get ever shorter, so every other wave is reversed: the first block would get the longest of each."""
    number, within = place_of(task, (tasks, wave))
    first = task - within
    return tw.where(number % 2 == 1, tw.minimum(first + wave, tasks) - 1 - within, task)


@tw.kernel(warps=8)
def grouped_outer_products(
    bounds: tw.Tensor, order: tw.Tensor, a: tw.Tensor, sources: tw.Tensor | None, b: tw.Tensor, out: tw.Tensor,
    *, loop: MainLoop, epilogue: Epilogue,
) -> None:  # fmt: skip
    """`out[g] = a[rows].T @ b[rows]` over each group's rows. With `sources`, it is `a[sources[rows]]`."""
    down, across = tw.cluster_shape()
    groups, tall, wide = (tw.maximum(count, 0) for count in out.grid(loop.m * down, loop.n * across))
    for task, i, j in tw.tasks((groups * tall * wide, down, across), band=1):
        turned = _back_and_forth(task, groups * tall * wide, tw.block_count() // down)
        number, within = place_of(turned, (groups, tall * wide))
        top, left = in_bands(tw.maximum(within, 0), tall, wide)
        group, i, j = order[number], top * down + i if down > 1 else top, left * across + j if across > 1 else left
        rows = slice(bounds[group], bounds[group + 1])
        own: Any = GatheredColumns(a.T, sources[rows]) if sources else a[rows].T
        epilogue.store(out, (group, i, j), loop.product(own, b[rows], (i, j)), ())
