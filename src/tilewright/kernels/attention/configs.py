"""Attention's tile sizes, by target and head size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.attention.gradient_sums import BackwardTiling
from tilewright.kernels.attention.query_tiles import Tiling
from tilewright.targets import Feature, Target

LARGEST_HEAD = 512
_MOST_HELD_COLUMNS = 416  # in registers: of the sums, the scores and the weights before them
_BARRIER_BYTES, _RESERVED_BYTES = 256, 1024


class Forward(NamedTuple):
    tiling: Tiling
    warps: int
    blocks_per_sm: int = 1
    speed: float = 1.0  # next to the others for its head size

    def keywords(self) -> dict[str, Any]:
        return {"tiling": self.tiling, "warps": self.warps, "blocks_per_sm": self.blocks_per_sm}


class Backward(NamedTuple):
    tiling: BackwardTiling
    blocks_per_sm: int = 1

    def keywords(self) -> dict[str, Any]:
        down, across = self.tiling.key_split
        return {"tiling": self.tiling, "warps": down * across, "blocks_per_sm": self.blocks_per_sm}


def padded_size(size: int, sizes: tuple[int, ...]) -> int:
    return next(padded for padded in sizes if padded >= size)


def fits_shared(target: Target, size: int, blocks_per_sm: int) -> bool:
    """The driver keeps some shared memory for each block after the first."""
    barriers = _BARRIER_BYTES * target.has(Feature.TMA)
    return (size + barriers) * blocks_per_sm + _RESERVED_BYTES * (blocks_per_sm - 1) <= target.shared_bytes


def relays_weights(target: Target, dtype: DType) -> bool:
    """Whether a product's result must pass through shared memory to be the next one's operand."""
    if dtype in dtypes.FP8:
        return not target.has(Feature.MMA_FP8)
    return not target.has(Feature.MMA_TURING if dtype is dtypes.float16 else Feature.MMA_AMPERE)


def _narrower(width: int) -> Iterator[int]:
    """Values that are too wide are taken some columns at a time, each with a launch of its own."""
    return (side for side in dict.fromkeys((min(width, 256), min(width, 128), min(width, 64))))


def _general_forward(target: Target, depth: int, width: int, dtype: DType) -> Forward:
    """For float32, fp8 and the largest heads: the first that fits."""
    relays, is_fp8 = relays_weights(target, dtype), dtype in dtypes.FP8
    shapes = [(64, 32, 2), (64, 32, 1), (32, 32, 1)] + [(32, 16, 1), (16, 16, 1)] * (not is_fp8)
    if is_fp8:
        shapes[:0] = [(128, 128 if width <= 128 else 64, 2)] * target.has(Feature.WGMMA) + [(64, 64, 2)]
    widths = [side for side in _narrower(width) if side <= 128 or not (relays or dtype is dtypes.float32)]
    candidates = [Tiling(m, n, depth, side, stages) for side in widths for m, n, stages in shapes]

    def fits(each: Tiling) -> bool:
        m, n, _, side, stages = each[:5]
        return fits_shared(target, dtype.size * (m * depth + stages * n * (depth + side) + relays * m * n), 1)

    tiling = next(filter(fits, candidates), candidates[-1])
    return Forward(tiling, tiling.m // 16)


def forward_configs(
    target: Target, depth: int, width: int, dtype: DType, *, is_plain: bool, is_masked: bool
) -> list[Forward]:
    """The one for long sequences first.

    `is_plain`: no additive mask, score function or dropout takes registers. `is_masked`: a boolean mask or a mask
    function takes some in a few tiles, which must also divide its blocks.
    """
    depth, width = (padded_size(size, (32, 64, 96, 128, 192, 256, 384, 512)) for size in (depth, width))
    largest, relays = max(depth, width), relays_weights(target, dtype)
    if dtype in dtypes.FP8 and largest <= 256 and target.has(Feature.WGMMA) and is_plain and not is_masked:
        # The softmax takes longer than the products, and only a third warpgroup fills the gaps in its instructions.
        m, n, stages = (192, 128, 3) if width <= 128 else (128, 128, 2)
        return [Forward(Tiling(m, n, depth, width, stages, sums_by_mma=True), m // 16)]
    if dtype.size != 2 or largest > 256:
        return [_general_forward(target, depth, width, dtype)]
    is_plain = is_plain and (target.has(Feature.WGMMA) or not is_masked)

    def config(m: int, n: int, warps: int, stages: int = 2, blocks: int = 1, speed: float = 1.0, **how: Any) -> Forward:
        overlaps = target.has(Feature.WGMMA) or target.has(Feature.TCGEN05)
        return Forward(Tiling(m, n, depth, width, stages, overlaps, **how), warps, blocks, speed)

    if target.has(Feature.TCGEN05):
        n = 128 if largest <= 128 and is_plain else 64
        return [config(128, n, 8), config(64, n, 4, speed=0.6)]
    if target.has(Feature.WGMMA):
        if largest > 128 or not is_plain:
            n = 64 if is_plain or width <= 128 else 32
            longer = [
                keys for keys in (128, 96, 80) if is_plain and not is_masked and width + 2 * keys <= _MOST_HELD_COLUMNS
            ]
            fitting = (keys for keys in longer if fits_shared(target, 256 * depth + 4 * keys * (depth + width), 1))
            return [config(128, next(fitting, n), 8), config(64, n, 4, speed=0.7)]
        if is_masked:
            return [config(128, 128, 8), config(64, 128, 4, speed=0.7)]
        if largest > 64:
            return [config(128, 128, 8, holds_queries=True), config(64, 128, 4, 3, speed=0.7, holds_queries=True)]
        return [
            config(192, 128, 12, speed=1.1, ping_pong=True),
            config(256, 64, 16, 4, ping_pong=True),
            config(64, 128, 4, blocks=2, speed=0.95, holds_queries=True),
            config(64, 64, 4, 3, blocks=3, speed=0.92, holds_queries=True),
        ]
    small = [config(64, 32, 4, speed=0.7), config(64, 32, 4, 1, speed=0.7), config(32, 16, 2, 1, speed=0.7)]
    large = []
    if target.has(Feature.CP_ASYNC) and is_plain and largest <= 128:
        # With a producer's warps beside them, two blocks would leave each thread too few registers.
        blocks = (1,) if target.has(Feature.TMA) else (2, 1)
        n, holds = (64, True) if largest <= 64 else (32, False)
        large = [config(128, n, 4, blocks=count, holds_queries=holds) for count in blocks]
    if largest <= 128 and is_plain and not relays:
        small.insert(0, config(64, 64, 4, speed=0.7))
    if relays and largest > 128:
        small = [config(64, 16, 4, 1), small[-1]]

    def fits(each: Forward) -> bool:
        m, n, _, _, stages = each.tiling[:5]
        return fits_shared(target, 2 * (m * depth + stages * n * (depth + width) + relays * m * n), each.blocks_per_sm)

    return [*list(filter(fits, large))[:1], next(filter(fits, small), small[-1])]


def _backward_fits(target: Target, dtype: DType, each: Backward) -> bool:
    m, n, depth, width, key_split, _, stages, exchanges = each.tiling[:8]
    relays = relays_weights(target, dtype) or key_split[1] > 1
    tiles = (n + stages * m) * (depth + width) + (exchanges + relays) * m * n
    return fits_shared(target, dtype.size * tiles + stages * 1024, each.blocks_per_sm)


def _general_backward(target: Target, depth: int, width: int, dtype: DType, exchanges: int) -> Backward:
    """For float32 and the largest heads: the first that fits."""
    shapes = [(32, 32, (2, 4), (2, 4)), (32, 16, (1, 4), (2, 2)), (16, 16, (1, 2), (1, 2))]
    if not target.has(Feature.MMA_TURING):  # a warp's share is 16 x 16 there
        shapes = [(32, 32, (2, 2), (2, 2)), (16, 16, (1, 1), (1, 1))]
    elif depth + width <= 256:
        shapes = [(32, 64, (4, 2), (2, 4)), *shapes]
    candidates = [
        Backward(BackwardTiling(m, n, depth, side, keys, queries, 1, exchanges))
        for side in _narrower(min(width, 512 // dtype.size))
        for m, n, keys, queries in shapes
    ]
    return next((each for each in candidates if _backward_fits(target, dtype, each)), candidates[-1])


def _hopper_backward(depth: int, width: int, is_plain: bool, is_masked: bool) -> BackwardTiling:
    """Each warpgroup has keys of its own, if its registers hold their gradients."""
    largest, lagging = max(depth, width), BackwardTiling(64, 128, depth, width, (8, 1), (4, 2), 2, 3, True, lags=True)
    if largest == 64 and is_plain and not is_masked:
        return lagging._replace(m=128, query_split=(8, 1), overlaps=False)
    if largest == 64 or (largest == 128 and is_plain):
        return lagging
    if (depth, width) == (192, 128) and is_plain and not is_masked:
        return lagging._replace(exchanges=2, parts=2)
    # One exchange leaves room for a second stage. It is enough, since the weights' relay syncs.
    return BackwardTiling(64, 64, depth, width, (4, 2), (4, 2), 2, 1 if largest > 192 else 2, overlaps=True)


def backward_config(
    target: Target, depth: int, width: int, dtype: DType, *, is_plain: bool, is_masked: bool
) -> Backward:
    sizes: tuple[int, ...] = (64, 128, 256, 512) if max(depth, width) > 64 else (32, 64)
    sizes = (64, 128, 192, 256, 512) if target.has(Feature.WGMMA) else sizes
    depth, width = padded_size(depth, sizes), padded_size(width, sizes)
    largest, exchanges = max(depth, width), 2 if target.has(Feature.TMA) else 1
    if dtype.size != 2 or largest > 256:
        return _general_backward(target, depth, width, dtype, exchanges)
    is_plain = is_plain and (target.has(Feature.WGMMA) or not is_masked)

    def config(
        m: int, n: int, key_split: tuple[int, int], query_split: tuple[int, int], stages: int = 2, blocks: int = 1
    ) -> Backward:
        return Backward(BackwardTiling(m, n, depth, width, key_split, query_split, stages, exchanges), blocks)

    if target.has(Feature.TCGEN05) and largest <= 128:  # above that, two of the gradients fill tensor memory
        return config(128, 128, (8, 1), (8, 1)) if largest <= 64 and is_plain else config(64, 128, (8, 1), (4, 2))
    if target.has(Feature.WGMMA):
        return Backward(_hopper_backward(depth, width, is_plain, is_masked))
    candidates = []
    if target.has(Feature.CP_ASYNC) and is_plain and largest <= 128:
        blocks = 1 if target.has(Feature.TMA) else 2
        candidates = [
            config(32, 128, (4, 1), (2, 2), blocks=blocks) if largest <= 64 else config(64, 128, (8, 1), (2, 4))
        ]
    for stages in (2, 1):
        if largest <= 64:
            candidates.append(config(32, 64, (4, 1), (2, 2), stages))
        elif largest <= 128:
            candidates.append(config(32, 64, (4, 2), (2, 4), stages))
    if largest > 64:
        candidates += [config(32, 32, (2, 2), (2, 2), 1), config(16, 32, (2, 2), (1, 4), 1)]
    candidates += [config(16, 32, (2, 1), (1, 2), 1), config(16, 16, (1, 1), (1, 1), 1)]
    return next((each for each in candidates if _backward_fits(target, dtype, each)), candidates[-1])
