"""Linear attention's tile sizes, by target, type and head size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.linear_attention import Split, Tiling
from tilewright.language.functions import cdiv
from tilewright.language.staging import STAGING_BYTES_PER_WARP
from tilewright.targets import Feature, Target

LARGEST_HEAD, LARGEST_CHUNK = 256, 64
_DEPTHS = (32, 64, 128, 256)
_LINE_BYTES = 1024  # what a vector, the barriers or the driver's share of a block comes to, at most

# A sequence is cut into spans only if that pays for a second pass over its keys and values, and two more launches.
FEWEST_SPANS, MOST_SPANS, SHORTEST_SPAN = 4, 64, 4  # the last in chunks


class Config(NamedTuple):
    tiling: Tiling
    blocks_per_sm: int = 1

    @property
    def warps(self) -> int:
        return self.tiling.state_split[0] * self.tiling.state_split[1]

    def keywords(self) -> dict[str, Any]:
        return {"tiling": self.tiling, "warps": self.warps, "blocks_per_sm": self.blocks_per_sm}

    def fits(self, target: Target, dtype: DType) -> bool:
        (n, depth, width), tiling = self.tiling[:3], self.tiling
        tiles = tiling.stages * n * (2 * depth + width) + n * n + (0 if tiling.transposed else (depth + n) * width)
        staging = STAGING_BYTES_PER_WARP * self.warps * (tiling.transposed and target.has(Feature.TMA))
        size = tiles * dtype.size + staging + (tiling.stages + 3) * _LINE_BYTES
        return size * self.blocks_per_sm <= target.shared_bytes


def in_registers(chunk: int, depth: int, warps: int, stages: int, blocks: int = 1) -> Config:
    """Each warp has 16 columns of the state."""
    across, down = (1, warps), min(chunk // 16, warps)
    return Config(Tiling(chunk, depth, 16 * warps, across, across, (down, warps // down), stages, True), blocks)


def through_shared(chunk: int, depth: int, width: int, split: Split, stages: int) -> Config:
    return Config(Tiling(chunk, depth, width, split, split, split, stages))


def _candidates(target: Target, dtype: DType, depth: int, width: int) -> Iterator[Config]:
    """The fastest first."""
    is_async = target.has(Feature.WGMMA) or target.has(Feature.TCGEN05)
    chains_products = dtype.size == 2 and target.has(Feature.MMA_TURING if dtype is dtypes.float16 else Feature.BF16)
    if chains_products and is_async:
        if depth > 128:
            yield through_shared(64, depth, 64, (4, 2), 2)
        elif width > 64 or not target.has(Feature.WGMMA):
            yield in_registers(64, depth, 8 if width > 64 else 4, 3)
        else:
            yield from (in_registers(64, depth, 4, stages, blocks=2) for stages in (3, 2))
    elif chains_products and depth <= 128:
        blocks = 1 if width > 64 or target.has(Feature.TMA) else 2
        yield from (in_registers(32, depth, 8 if width > 64 else 4, stages, blocks) for stages in (3, 2, 1))
    if width > 32 and depth <= 128:
        yield from (through_shared(32, depth, 64, (2, 2), stages) for stages in (2, 1))
    yield from (through_shared(32, depth, 32, (2, 2), stages) for stages in (2, 1))
    if target.has(Feature.MMA_VOLTA) and not target.has(Feature.MMA_TURING):  # whose warps have 16 x 16 at least
        yield through_shared(16, depth, 16, (1, 1), 1)
    yield through_shared(16, depth, 16, (1, 2), 1)
    yield through_shared(16, depth, 8, (1, 1), 1)


def config_for(target: Target, dtype: DType, depth: int, width: int, chunk: int = LARGEST_CHUNK) -> Config:
    """With chunks of `chunk` tokens, or if those do not fit, shorter ones."""
    candidates = _candidates(target, dtype, next(padded for padded in _DEPTHS if padded >= depth), width)
    return next(each for each in candidates if each.tiling.chunk <= chunk and each.fits(target, dtype))


def span_for(chunks: int, tasks: int, blocks: int) -> int:
    """How many chunks a task should have, if whole sequences make `tasks` and the GPU holds `blocks`."""
    spans = min(blocks // tasks, chunks // SHORTEST_SPAN, MOST_SPANS)
    return cdiv(chunks, spans) if spans >= FEWEST_SPANS else chunks


def decay_gradient_keywords(target: Target, dtype: DType, chunk: int) -> dict[str, Any]:
    split = {64: (4, 1), 32: (2, 2), 16: (1, 1)}[chunk]
    stages = 2 if dtype.size == 2 or target.has(Feature.CP_ASYNC) else 1
    blocks = 2 if target.has(Feature.WGMMA) else 1
    return {
        "n": chunk,
        "side": chunk,
        "split": split,
        "stages": stages,
        "warps": split[0] * split[1],
        "blocks_per_sm": blocks,
    }
