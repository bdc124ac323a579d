"""How weights of 16 bits and of four are loaded, and become an MMA's operand."""

from collections.abc import Iterator

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder.arguments import Linear
from tilewright.kernels.decoder.configs import INT4_GROUP, ROWS, TILE_BYTES, WARPS
from tilewright.kernels.quantized_gemm.dequantize import Encoding
from tilewright.kernels.quantized_gemm.formats import FORMATS, PANEL_ROWS, ROW_WORDS
from tilewright.layouts import Factor, ThreadLayout


class _OfOneWarp(Encoding):
    """For a tile that has a row for each chunk, with only the words of 16 rows of the panel."""

    def _chunks(self, words: tw.SharedTile, _: ThreadLayout) -> Iterator[tw.Value]:
        like = ThreadLayout(words.shape, (Factor(2, 1, 32), Factor(words.shape[0], 0, 1)), (Factor(32, 1, 1),))
        loaded = tw.load(words, like=like)
        return (tw.reshape(loaded[chunk : chunk + 1], (ROWS, ROW_WORDS)) for chunk in range(words.shape[0]))


INT4 = _OfOneWarp(FORMATS["int4"], INT4_GROUP)


def columns_in(linear: Linear) -> int:
    return TILE_BYTES // ROWS * 8 // (4 if linear.scales else 16)


def stored_tiles(linear: Linear, layer: Index, row: Index, number: Index) -> list[tw.GlobalTile]:
    """Weights are read once for each token, so L2 is to give them up before the activations."""
    columns, of_groups = columns_in(linear), [each for each in (linear.scales, linear.zeros) if each]
    if not of_groups:
        return [linear.weights.tile((ROWS, columns), at=(layer, row, number * columns), evict="first")]
    place, groups = (layer, row // PANEL_ROWS, number, row % PANEL_ROWS // ROWS), columns // INT4_GROUP
    words = linear.weights.tile((columns // INT4.format.chunk, ROWS * ROW_WORDS), place, evict="first")
    return [words, *(each.tile((groups, ROWS), at=(layer, number * groups, row)) for each in of_groups)]


def widened(tiles: tuple[tw.SharedTile, ...], warp: Index, x: tw.Value) -> tw.SharedTile | tw.Value:
    """That warp's columns of a step's weights, for its columns of x."""
    if len(tiles) == 1:
        return tiles[0].tile((ROWS, x.shape[1]), (0, warp))
    own = [tile.tile((tile.shape[0] // WARPS, tile.shape[1]), (warp, 0)) for tile in tiles]
    return next(INT4.widened(own, ThreadLayout.spread((ROWS, x.shape[1]), 1), x.dtype))
