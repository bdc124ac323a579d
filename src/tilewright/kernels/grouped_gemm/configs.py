"""The grouped GEMM's tile sizes. The host knows only the groups' mean size, and chooses by that."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tilewright.dtypes import DType
from tilewright.kernels.gemm.configs import Arithmetic, Config, Tile, configs_for
from tilewright.targets import Feature, Target

BAND = 8  # tiles of rows that a wave goes down, before it goes across
THIN_ROWS = 32


def _wgmma(m: int, n: int, warps: int, depth_bytes: int = 128, **how: Any) -> Tile:
    transposed = m % 64 != 0  # the instruction's other side may be any multiple of 8
    return Tile(m, n, depth_bytes, (1, warps) if transposed else (warps, 1), 1.0, transposed=transposed, **how)


# Thin tiles are bound by reading the matrices, so two in an SM keep loads in flight between tasks.
_LOW = _wgmma(64, 128, 4), _wgmma(32, 128, 4, blocks_per_sm=2), _wgmma(16, 64, 4, 256, blocks_per_sm=2)
# Blocks side by side share their rows by multicast. Blocks one above the other would round each group up to 256 rows.
WGMMA_TILES = {
    "rows": (_wgmma(128, 256, 8, cluster=(1, 2)), *_LOW),
    "gathered rows": (_wgmma(128, 256, 8), *_LOW),
    "outer products": (_wgmma(128, 256, 8, cluster=(2, 1)),),
}


@cache
def configs(target: Target, dtype: DType, use: str, arithmetic: Arithmetic = Arithmetic.PLAIN) -> tuple[Config, ...]:
    """`use` is a key of `WGMMA_TILES`. The one for large groups comes first."""
    if target.has(Feature.WGMMA) and dtype.size == 2:
        return tuple(tile.on(target, dtype, arithmetic) for tile in WGMMA_TILES[use])
    return tuple(config for config in configs_for(target, dtype, arithmetic) if config.blocks == 1)


def pairs_of_strips(config: Config) -> int:
    """For a `GroupMatrix` in two halves: one for each warp across."""
    return 1 if config.transposed else config.split[1]


def for_groups(choices: Sequence[Any], rows: int, groups: int) -> Any:
    """The lowest tile with room for twice the mean, so that most groups read their matrix once."""
    for config in sorted(choices, key=lambda each: each.m):
        if config.m < choices[0].m and config.m * groups >= 2 * rows:
            return config
    return choices[0]
