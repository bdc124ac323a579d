"""How weights of 16 bits and of four are loaded, and become an MMA's operand."""

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder.arguments import Linear
from tilewright.kernels.decoder.configs import INT4_GROUP, INT4_IN_A_WORD, ROWS


def columns_in(linear: Linear, tile_bytes: int) -> int:
    return tile_bytes // ROWS * 8 // (4 if linear.scales else 16)


def stored_tiles(linear: Linear, layer: Index, row: Index, number: Index, columns: int) -> list[tw.GlobalTile]:
    """Weights are read once for each token, so L2 is to give them up before the activations."""
    stored, groups = columns // (INT4_IN_A_WORD if linear.scales else 1), columns // INT4_GROUP
    weights = linear.weights.tile((ROWS, stored), at=(layer, row, number * stored), evict="first")
    of_groups = [each for each in (linear.scales, linear.zeros) if each]
    return [weights, *(each.tile((groups, ROWS), at=(layer, number * groups, row)) for each in of_groups)]


def widened(tiles: tuple[tw.SharedTile, ...], part: Index, columns: int) -> tw.SharedTile | tw.Value:
    """That part of a step's weights."""
    weights, *of_groups = tiles
    if not of_groups:
        return weights.tile((ROWS, columns), (0, part))
    codes = tw.packed(weights.tile((ROWS, columns // INT4_IN_A_WORD), (0, part)), tw.uint4, interleaved=True)
    scales, zeros = (each.tile((columns // INT4_GROUP, ROWS), (part, 0)).T for each in of_groups)
    return tw.dequantize(codes, scales, zeros)
