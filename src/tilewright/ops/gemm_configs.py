"""The GEMM's tile sizes for each target, and picking one from the shape."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from tilewright.dtypes import DType, float16
from tilewright.language.functions import cdiv
from tilewright.targets import Feature, Target


class Config(NamedTuple):
    m: int
    n: int
    k: int
    split: tuple[int, int]  # how the warps divide the tile
    stages: int
    speed: float  # of an SM that is kept busy with these tiles, next to the best of its list
    cluster: tuple[int, int] = (1, 1)
    blocks_per_sm: int = 1

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "speed"} | {"warps": prod(self.split)}


_WGMMA = (
    Config(128, 256, 64, (8, 1), 4, 1.0, cluster=(2, 1)),
    Config(128, 128, 64, (8, 1), 6, 0.8),
    Config(64, 64, 64, (4, 1), 8, 0.4),
)
_ROOMY = (Config(128, 256, 64, (2, 4), 3, 1.0), Config(64, 64, 64, (2, 2), 3, 0.5, blocks_per_sm=3))
_TIGHT = (Config(128, 128, 64, (2, 4), 3, 1.0), Config(64, 64, 64, (2, 2), 3, 0.6))
_OLDEST = (Config(128, 128, 32, (2, 4), 2, 1.0), Config(64, 64, 32, (2, 2), 2, 0.6, blocks_per_sm=2))
_TURING = (Config(128, 256, 32, (2, 4), 2, 1.0), _OLDEST[1])


def configs_for(target: Target, dtype: DType) -> tuple[Config, ...]:
    """The largest first."""
    if target.has(Feature.WGMMA):
        return _WGMMA
    if not target.has(Feature.CP_ASYNC):
        return _TURING if target.has(Feature.MMA_TURING) and dtype is float16 else _OLDEST
    return _ROOMY if target.shared_bytes >= 144 * 1024 and not target.has(Feature.TMA) else _TIGHT


def pick_config(target: Target, dtype: DType, sms: int, batch: int, m: int, n: int) -> Config:
    """The one whose busiest SM finishes first."""

    def time(config: Config) -> float:
        x, y = config.cluster
        clusters = batch * cdiv(m, config.m * x) * cdiv(n, config.n * y)
        return cdiv(clusters, max(sms // (x * y), 1)) * config.m * config.n / config.speed

    return min(configs_for(target, dtype), key=time)
