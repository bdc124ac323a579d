"""The tile sizes that the GEMM may use, by target and type."""

from __future__ import annotations

from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.language.staging import STAGING_BYTES_PER_WARP
from tilewright.targets import Feature, Target

_MOST_STAGES = 8
_OTHER_SHARED_BYTES = 1280  # a block's barriers, and what the driver keeps


class Config(NamedTuple):
    m: int
    n: int
    k: int
    split: tuple[int, int]  # how the warps divide the tile
    stages: int
    speed: float  # of an SM that is kept busy with these tiles, next to the best of its list
    cluster: tuple[int, int] = (1, 1)
    blocks_per_sm: int = 1
    transposed: bool = False

    @property
    def group(self) -> tuple[int, int]:
        """What a cluster computes at a time."""
        return self.m * self.cluster[0], self.n * self.cluster[1]

    @property
    def part(self) -> tuple[int, int]:
        """A part of the tile that is small in every thread's registers."""
        down, across = self.split
        if self.transposed:
            return self.m, self.n
        return (self.m, gcd(self.n, 64)) if across == 1 else (16 * down, self.n)

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "speed"} | {"warps": prod(self.split)}


class _Tile(NamedTuple):
    """A configuration for any element size, with as many stages as fit."""

    m: int
    n: int
    depth_bytes: int
    split: tuple[int, int]
    speed: float
    cluster: tuple[int, int] = (1, 1)
    blocks_per_sm: int = 1
    transposed: bool = False

    def on(self, target: Target, dtype: DType) -> Config:
        room = (target.shared_bytes + 1024) // self.blocks_per_sm - _OTHER_SHARED_BYTES
        most = 3 if target.has(Feature.CP_ASYNC) else 2
        if target.has(Feature.WGMMA):
            room, most = room - STAGING_BYTES_PER_WARP * prod(self.split), _MOST_STAGES
        stages = min(room // ((self.m + self.n) * self.depth_bytes), most)
        return Config(self.m, self.n, self.depth_bytes // dtype.size, self.split, stages, *self[4:])


_PAIR = (2, 1)
_WGMMA = (
    _Tile(128, 256, 128, (8, 1), 1.0, _PAIR),
    _Tile(128, 192, 128, (8, 1), 0.95, _PAIR),
    _Tile(128, 128, 128, (8, 1), 0.8),
    _Tile(64, 64, 128, (4, 1), 0.4),
)
_PROMOTED = (
    _Tile(256, 128, 128, (8, 1), 1.0, (1, 2)),
    _Tile(128, 128, 128, (8, 1), 0.8),
    _Tile(64, 64, 128, (4, 1), 0.4),
)
_SMALL = _Tile(64, 64, 64, (2, 2), 0.6, blocks_per_sm=2)
_ROOMY = (
    _Tile(128, 256, 128, (2, 4), 1.0),
    _Tile(128, 128, 128, (2, 4), 0.85),
    _Tile(64, 64, 128, (2, 2), 0.5, blocks_per_sm=3),
)
_TIGHT = (_Tile(128, 128, 128, (2, 4), 1.0), _Tile(64, 64, 128, (2, 2), 0.6))
_OLDEST = (_Tile(128, 128, 64, (2, 4), 1.0), _SMALL)
_TURING = (_Tile(128, 256, 64, (2, 4), 1.0), _OLDEST[0]._replace(speed=0.85), _SMALL)
_OLDEST_FLOAT64 = (_Tile(64, 64, 128, (4, 2), 1.0), _Tile(32, 32, 128, (2, 2), 0.6, blocks_per_sm=2))


def _tiles(target: Target, dtype: DType, on_tensor_cores: bool, promotes: bool) -> tuple[_Tile, ...]:
    if target.has(Feature.WGMMA) and on_tensor_cores and dtype.size < 8:
        return _PROMOTED if promotes else _WGMMA
    if not target.has(Feature.CP_ASYNC):
        if dtype.size == 8:
            return _OLDEST_FLOAT64
        return _TURING if target.has(Feature.MMA_TURING) and dtype is dtypes.float16 else _OLDEST
    is_roomy = target.shared_bytes >= 144 * 1024 and not target.has(Feature.TMA)
    return _ROOMY if is_roomy and dtype.size == 2 else _TIGHT


@cache
def configs_for(target: Target, dtype: DType, tf32: bool = False, promotes: bool = False) -> tuple[Config, ...]:
    """The one for large products first."""
    tiles = _tiles(target, dtype, tf32 or dtype is not dtypes.float32, promotes)
    return tuple(tile.on(target, dtype) for tile in tiles)
