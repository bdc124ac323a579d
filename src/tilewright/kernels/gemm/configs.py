"""The tile sizes that the GEMM may use, by target and type."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from math import prod
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.gemm.cluster_split import ClusterSplit, owner_count
from tilewright.language.memory.staged_stores import STAGING_BYTES_PER_WARP
from tilewright.targets import Feature, Target

_MOST_STAGES, _MOST_SHALLOW_STAGES = 8, 12
_ENOUGH_STAGES = 5  # with fewer, one more is worth half of the epilogue's staging memory
_MOST_SUMS_BESIDE_COPIES, _MOST_IN_ONE_WARPGROUP = 160 * 256, 192 * 128
_SCALE_BYTES = 2048  # the most that a step's block scales take of a stage
_OTHER_SHARED_BYTES = 1280  # a block's barriers, and what the driver keeps
_MOST_BOUND_BY_L2 = 128 * 160
_THIN_ROWS, _PREFETCHED_BYTES = 64, 32 * 1024


class Config(NamedTuple):
    m: int
    n: int
    k: int
    split: tuple[int, int]  # how the warps divide the tile
    stages: int | None  # None for as many as fit
    prefetched: int  # steps of B
    speed: float  # of an SM that is kept busy with these tiles, as a share of `peak_rate`
    cluster: tuple[int, int] = (1, 1)  # of blocks with tiles of their own
    blocks_per_sm: int = 1
    transposed: bool = False
    splits: int = 1  # the cluster has this many blocks for each tile, which share its depth
    ping_pong: bool = False
    may_be_cut: bool = True  # whether it is worth more kernels, for a last wave and for split-K through memory

    def name(self, dtype: DType) -> str:
        """The same for any type that has these tiles."""
        words = [f"{self.m}x{self.n}x{self.k * dtype.size}B", "warps {}x{}".format(*self.split)]
        words += ["cluster {}x{}".format(*self.cluster)] * (self.cluster != (1, 1))
        words += [f"splits {self.splits}"] * (self.splits > 1) + ["ping-pong"] * self.ping_pong
        return ", ".join(words + [f"{self.blocks_per_sm} in an SM"] * (self.blocks_per_sm > 1))

    @property
    def group(self) -> tuple[int, int]:
        """What a cluster computes at a time."""
        return self.m * self.cluster[0], self.n * self.cluster[1]

    @property
    def blocks(self) -> int:
        """In a cluster."""
        return prod(self.cluster) * self.splits

    @property
    def part(self) -> tuple[int, int]:
        """A part of the tile that is small in every thread's registers."""
        down, across = self.split
        if self.transposed:
            return (self.m, self.n) if self.m <= 32 else (64, 16 * across)
        return 16 * down, 64 if across == 1 else self.n

    @property
    def goes_by_rows(self) -> bool:
        """Where a cluster shares B, its neighbours should share A: the L2 answers them together."""
        return self.cluster[0] > self.cluster[1] == 1 and self.m * self.n <= _MOST_BOUND_BY_L2 and not self.ping_pong

    @property
    def needs_aligned_operands(self) -> bool:
        """A producer that must copy them itself keeps registers that these sums need, and cannot multicast."""
        most = _MOST_SUMS_BESIDE_COPIES if prod(self.split) > 4 else _MOST_IN_ONE_WARPGROUP
        return self.m * self.n > most or self.ping_pong or prod(self.cluster) > 2

    def loads_whole_lines(self, depth_is_contiguous: tuple[bool, ...]) -> bool:
        """A side that is contiguous in memory is loaded in short runs, and far more slowly, unless lines fill it."""
        sides = zip((self.m, self.n), depth_is_contiguous, strict=True)
        return all(side in (16, 32) or side % 64 == 0 or is_across_rows for side, is_across_rows in sides)

    def keywords(self) -> dict[str, Any]:
        axis = None if self.splits == 1 else int(self.cluster[0] > 1)
        for_planning = "speed", "splits", "may_be_cut"
        return {name: value for name, value in self._asdict().items() if name not in for_planning} | {
            "warps": prod(self.split) * (2 if self.ping_pong else 1),
            "cluster": tuple(self.splits if each == axis else side for each, side in enumerate(self.cluster)),
            "in_cluster": ClusterSplit(axis),
        }


class Tile(NamedTuple):
    """A configuration for any element size, with as many stages as fit."""

    m: int
    n: int
    depth_bytes: int
    split: tuple[int, int]
    speed: float
    cluster: tuple[int, int] = (1, 1)
    blocks_per_sm: int = 1
    transposed: bool = False
    splits: int = 1
    ping_pong: bool = False
    may_be_cut: bool = True

    def on(self, target: Target, dtype: DType, arithmetic: Arithmetic) -> Config:
        # Only a product that is soon over gains from the prefetch.
        is_short = _is_plain_wgmma(target, dtype, arithmetic) and self.m * self.n <= 128 * 128 and not self.ping_pong
        steps = max(_PREFETCHED_BYTES // (self.n * self.depth_bytes), 1) if self.m < _THIN_ROWS else 1
        stages, k = self._stages(target, dtype, arithmetic), self.depth_bytes // dtype.size
        return Config(self.m, self.n, k, self.split, stages, steps * is_short, *self[4:])

    def _stages(self, target: Target, dtype: DType, arithmetic: Arithmetic) -> int | None:
        if target.has(Feature.TCGEN05) and self.cluster == _DOWN:
            return None  # only the compiler knows whether the blocks will pair up, and each hold half of B
        inbox = (self.splits - 1) * self.m * self.n * 4 // owner_count(self[:2], self.transposed, self.splits)
        room = (target.shared_bytes + 1024) // self.blocks_per_sm - _OTHER_SHARED_BYTES - inbox
        row_bytes = self.depth_bytes
        if arithmetic is Arithmetic.MICROSCALED:
            row_bytes += self.depth_bytes // (8 if dtype.is_packed else 32)  # the scales: at most, those of NVFP4
        row_bytes *= 3 if arithmetic is Arithmetic.SPLIT else 1
        is_scaled = arithmetic in (Arithmetic.BLOCK_SCALED, Arithmetic.COLUMN_SCALED) and target.has(Feature.WGMMA)
        stage = (self.m + self.n) * row_bytes + _SCALE_BYTES * is_scaled
        if not (target.has(Feature.WGMMA) or (target.has(Feature.TCGEN05) and self in _TCGEN05)):
            return min(room // stage, 3 if target.has(Feature.CP_ASYNC) else 2)
        staging = STAGING_BYTES_PER_WARP * prod(self.split) * (2 if self.ping_pong else 1)
        if not _is_plain_wgmma(target, dtype, arithmetic):
            return min((room - staging) // stage, _MOST_STAGES)
        stages = (room - staging) // stage
        return min(stages, _MOST_SHALLOW_STAGES) if stages >= _ENOUGH_STAGES else (room - staging // 2) // stage


class Arithmetic(Enum):
    """How the products are summed, which decides how many registers a tile takes."""

    PLAIN = auto()
    TF32 = auto()
    PROMOTED = auto()  # fp8, with a second accumulator
    BLOCK_SCALED = auto()  # and with scales for every step. A tile may not span two blocks of 128 columns
    COLUMN_SCALED = auto()  # and those of B for every column
    SPLIT = auto()  # float32 as three bfloat16 tiles of each operand, with a second accumulator
    MICROSCALED = auto()  # by block-scaled instructions. Sides are multiples of 128, and all tiles have one depth


def _is_plain_wgmma(target: Target, dtype: DType, arithmetic: Arithmetic) -> bool:
    is_plain = arithmetic is Arithmetic.TF32 or (arithmetic is Arithmetic.PLAIN and dtype.size <= 2)
    return is_plain and target.has(Feature.WGMMA)


_ALONE, _DOWN, _ACROSS, _BOTH_WAYS = (1, 1), (2, 1), (1, 2), (2, 2)


def _plain(m: int, n: int, warps: int, cluster: tuple[int, int] = _ALONE, depth_bytes: int = 128, **how: Any) -> Tile:
    """Each warpgroup has all of one side, which may be any multiple of 16. The longer that is, the less A is read."""
    transposed = bool(m % 64)
    split, speed = (1, warps) if transposed else (warps, 1), 1 / (1 + 1.8 / (m if transposed else n))
    return Tile(m, n, depth_bytes, split, speed, cluster, transposed=transposed, may_be_cut=False)._replace(**how)


_WGMMA = {
    # So many, because a product of a wave or two is fast only if its tiles fill the SMs and end near its edges.
    Arithmetic.PLAIN: (
        _plain(128, 256, 8, _DOWN, may_be_cut=True),
        _plain(128, 256, 8),
        *(_plain(m, n, 8, _DOWN) for m, n in ((128, 224), (128, 208), (208, 256), (160, 256))),
        *(_plain(m, 128, 8, _ACROSS) for m in (240, 224, 208)),
        *(_plain(256, n, 8, _ACROSS) for n in (208, 160)),
        _plain(256, 192, 8, _ACROSS, speed=0.97),
        _plain(192, 192, 12),
        *(_plain(m, n, 12, _DOWN) for m, n in ((192, 192), (192, 160), (160, 192), (144, 192))),
        *(_plain(192, n, 12, _ACROSS) for n in (176, 160)),
        _plain(176, 192, 12, _BOTH_WAYS),
        # Up to these sizes, a tile fits one warpgroup. Two then take turns, and so hide each other's epilogues.
        *(_plain(128, n, 4, ping_pong=True) for n in (208, 192, 176, 144, 128, 112)),
        *(_plain(m, 128, 4, ping_pong=True) for m in (176, 160, 144, 112, 96)),
        *(_plain(128, n, 4, _DOWN, ping_pong=True) for n in (208, 192, 176, 160)),
        _plain(128, 192, 4, (2, 4), ping_pong=True),
        _plain(128, 144, 4, _BOTH_WAYS, ping_pong=True),
        *(_plain(m, n, 4) for m, n in ((128, 160), (128, 96), (128, 64), (64, 96), (64, 80))),
        *(_plain(m, 128, 4, may_be_cut=True) for m in (128, 64)),
        # Middling tiles wait for the L2, the more so where rows start off its lines. Clusters ask it for less.
        *(_plain(128, n, 4, _DOWN) for n in (144, 128, 112, 96)),
        *(_plain(m, n, 4, _DOWN) for m, n in ((96, 128), (64, 96))),
        _plain(192, 96, 4, _ACROSS),
        _plain(128, 128, 4, _BOTH_WAYS, may_be_cut=True),
        *(_plain(m, n, 4, (1, 4)) for m, n in ((160, 128), (128, 96), (128, 80), (128, 64), (64, 96))),
        _plain(160, 64, 4, (1, 4), may_be_cut=True),
        *(_plain(m, n, 4, (4, 1)) for m, n in ((128, 128), (80, 128), (64, 128), (64, 112), (64, 96))),
        *(_plain(m, n, 4, (2, 4)) for m, n in ((128, 112), (128, 96), (128, 80), (64, 112), (64, 96))),
        *(_plain(m, n, 4, (2, 4)) for m, n in ((96, 128), (80, 128), (96, 64))),
        *(_plain(m, n, 4, (4, 2)) for m, n in ((128, 96), (64, 112))),
        # With too few tiles for the SMs, the blocks of a cluster share the depth.
        *(_plain(128, n, 4, (1, 4), splits=2) for n in (96, 64)),
        _plain(64, 128, 4, (4, 1), splits=2),
        _plain(64, 128, 4, _DOWN, splits=4),
        _plain(64, 64, 4, splits=4),
        # Thin tiles are bound by reading B. In half an SM, they leave room for the next kernel to start its prefetch.
        *(_plain(m, 64, 4, splits=splits, blocks_per_sm=2) for m in (32, 16) for splits in (4, 8)),
        _plain(8, 64, 4, depth_bytes=256, splits=2, blocks_per_sm=2),
        *(_plain(m, 128, 4, blocks_per_sm=2) for m in (32, 8)),
        *(_plain(m, 64, 4, depth_bytes=256, blocks_per_sm=2) for m in (16, 8)),
        *(_plain(m, 64, 4, (1, 4), depth_bytes=256) for m in (64, 32)),
        *(_plain(m, 64, 4, depth_bytes=256) for m in (32, 16)),
        _plain(64, 64, 4, depth_bytes=256, may_be_cut=True),
    ),
    Arithmetic.PROMOTED: (
        Tile(128, 256, 128, (4, 2), 1.0, _DOWN),
        Tile(256, 128, 128, (8, 1), 0.99, _ACROSS),
        Tile(128, 192, 128, (8, 1), 1.0, _DOWN),
        Tile(128, 128, 128, (8, 1), 0.9),
        Tile(64, 128, 128, (4, 1), 0.49),
        Tile(64, 32, 128, (4, 1), 0.35),
        Tile(32, 64, 128, (1, 4), 0.3, transposed=True),
        Tile(16, 64, 128, (1, 4), 0.2, transposed=True),
        Tile(64, 64, 128, (4, 1), 0.48),
    ),
}
_WGMMA[Arithmetic.TF32] = _WGMMA[Arithmetic.PLAIN]
_WGMMA[Arithmetic.BLOCK_SCALED] = tuple(tile for tile in _WGMMA[Arithmetic.PROMOTED] if tile.n <= 128)
_WGMMA[Arithmetic.COLUMN_SCALED] = _WGMMA[Arithmetic.BLOCK_SCALED][1:]

_SPLIT = (Tile(128, 128, 64, (8, 1), 1.0, _DOWN), Tile(128, 128, 64, (8, 1), 0.97), Tile(64, 64, 64, (4, 1), 0.5))

# These speeds are guesses, from how much of the tensor cores a tile fills and how much shared memory it reads.
_TCGEN05 = (
    Tile(128, 256, 128, (8, 1), 1.0, _DOWN),
    Tile(128, 256, 128, (8, 1), 0.85),
    Tile(128, 192, 128, (8, 1), 0.8),
    Tile(128, 128, 128, (8, 1), 0.7),
    Tile(128, 64, 128, (8, 1), 0.45),
    Tile(32, 128, 128, (1, 4), 0.25, transposed=True),
    Tile(16, 128, 128, (1, 4), 0.15, transposed=True),
    Tile(64, 64, 128, (4, 1), 0.3),
)

_THIN = Tile(16, 128, 128, (1, 4), 0.3, blocks_per_sm=2)
_SQUARE, _SMALL = Tile(128, 128, 128, (2, 4), 1.0), Tile(64, 64, 128, (2, 2), 0.6)
_ROOMY = (Tile(128, 256, 128, (2, 4), 1.0), _SQUARE._replace(speed=0.85), _THIN, _SMALL._replace(blocks_per_sm=3))
_TIGHT = (_SQUARE, _THIN._replace(blocks_per_sm=1), _SMALL)
_OLDEST = tuple(tile._replace(depth_bytes=64) for tile in (_SQUARE, _THIN, _SMALL._replace(blocks_per_sm=2)))
_TURING = (Tile(128, 256, 64, (2, 4), 1.15), *_OLDEST)
_CROWDED = (Tile(64, 64, 128, (4, 2), 1.0), Tile(32, 32, 128, (2, 2), 0.6, blocks_per_sm=2))


def _tiles(target: Target, dtype: DType, arithmetic: Arithmetic) -> tuple[Tile, ...]:
    if arithmetic is Arithmetic.MICROSCALED:
        if target.has(Feature.TCGEN05):
            return tuple(tile for tile in _TCGEN05 if tile.m % 128 == tile.n % 128 == 0)
        return (_SQUARE._replace(depth_bytes=128 // dtype.numbers),)
    if arithmetic is Arithmetic.SPLIT:
        if target.has(Feature.WGMMA) or target.has(Feature.TCGEN05):
            return _SPLIT if target.has(Feature.WGMMA) else _SPLIT[1:]
        return _SQUARE._replace(depth_bytes=64), _SMALL._replace(depth_bytes=64)
    by_fma = dtype is dtypes.float32 and arithmetic is not Arithmetic.TF32
    if target.has(Feature.WGMMA) and dtype.size < 8 and not by_fma:
        return _WGMMA[arithmetic]
    is_scaled = arithmetic in (Arithmetic.BLOCK_SCALED, Arithmetic.COLUMN_SCALED)
    if target.has(Feature.TCGEN05 if dtype.is_float else Feature.TCGEN05_INT8) and dtype.size < 8 and not by_fma:
        return tuple(tile for tile in _TCGEN05 if tile.n <= 128 or not is_scaled)
    if is_scaled or (dtype.size == 8 and not target.has(Feature.TMA)):
        return _CROWDED
    if not target.has(Feature.CP_ASYNC):
        return _TURING if target.has(Feature.MMA_TURING) and dtype is dtypes.float16 else _OLDEST
    is_roomy = target.shared_bytes >= 144 * 1024 and not target.has(Feature.TMA)
    return _ROOMY if is_roomy and dtype.size == 2 else _TIGHT


@cache
def configs_for(target: Target, dtype: DType, arithmetic: Arithmetic = Arithmetic.PLAIN) -> tuple[Config, ...]:
    """The one for large products first, and a small square one last."""
    return tuple(tile.on(target, dtype, arithmetic) for tile in _tiles(target, dtype, arithmetic))


@cache
def stand_in_config(target: Target, dtype: DType, arithmetic: Arithmetic) -> Config:
    """It has room for two accumulators. Its sides divide the first configuration's, and its step every one's."""
    is_wgmma = _is_plain_wgmma(target, dtype, arithmetic)
    tiles = [Tile(128, 128, 128, (8, 1), 1.0)] if is_wgmma else _tiles(target, dtype, arithmetic)
    squares = [tile for tile in tiles if tile[:2] == (128, 128) and dtype.size < 8]
    return (squares or tiles)[-1].on(target, dtype, arithmetic)


def peak_rate(target: Target, dtype: DType, arithmetic: Arithmetic) -> float:
    """Roughly, the multiply-adds that an SM does in a microsecond."""
    if arithmetic is Arithmetic.SPLIT:
        return peak_rate(target, dtype, Arithmetic.PLAIN) / 6
    has_instruction = target.has(Feature.MMA_VOLTA if dtype.size < 2 or dtype is dtypes.float16 else Feature.MMA_AMPERE)
    if not has_instruction or dtype.size == 8 or (dtype.size == 4 and arithmetic is not Arithmetic.TF32):
        return 2.5e5
    if target.has(Feature.TCGEN05_INT8 if dtype.is_integer else Feature.TCGEN05):
        return 1.7e7 / dtype.size
    return (9.34e6 if target.has(Feature.WGMMA) else 3e6) / dtype.size


def l2_rate(target: Target) -> float:
    """The bytes that the L2 gives each SM in a microsecond. It is taken to keep up with tcgen05 as with wgmma."""
    return 110_000 if target.has(Feature.TCGEN05) else 61_300
