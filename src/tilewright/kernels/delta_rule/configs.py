"""The delta rule's tile sizes, by target, type and head size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError
from tilewright.kernels.delta_rule.chunks import Tiling
from tilewright.kernels.delta_rule.gradients import GradientTiling
from tilewright.kernels.delta_rule.inverse import BLOCK
from tilewright.language.core.elementwise import cdiv
from tilewright.language.memory.staged_stores import STAGING_BYTES_PER_WARP
from tilewright.targets import Feature, Target

DEPTHS = 64, 128, 256
_LINE_BYTES = 1024  # what a vector or the barriers come to, at most

# Cutting sequences into spans costs two more passes over the keys.
SMS_FOR_A_CUT_TASK = 4  # at least
SHORTEST_CUT_SEQUENCE, SHORTEST_SPAN, MOST_SPANS = 32, 4, 32  # the first two in chunks


class Fading(NamedTuple):
    n: int
    depth: int
    stages: int
    blocks_per_sm: int

    def keywords(self) -> dict[str, Any]:
        return self._asdict() | {"warps": self.n // BLOCK}


class Config(NamedTuple):
    scan: Tiling
    gradients: GradientTiling
    fading: Fading | None = None


def keywords(tiling: Tiling | GradientTiling) -> dict[str, Any]:
    return {"tiling": tiling, "warps": tiling.split[0] * tiling.split[1], "blocks_per_sm": tiling.blocks_per_sm}


def padded_depth(depth: int) -> int:
    return next(padded for padded in DEPTHS if padded >= depth)


def config_for(target: Target, dtype: DType, depth: int, width: int, *, by_channel: bool) -> Config:
    scans = (each._replace(stages=stages) for each in _scans(target, dtype, depth, width) for stages in (3, 2, 1))
    scan = next((each for each in scans if _shared_bytes(each, target, dtype, by_channel) <= target.shared_bytes), None)
    if not scan:
        raise UnsupportedError(
            f"{dtype} keys of size {depth} do not fit {target}'s {target.shared_bytes // 1024} KB of shared memory.",
            "float16 does, and so do keys of size 128.",
        )
    n, stages = scan.chunk, 2 if dtype.size == 2 and target.shared_bytes >= 2**16 else 1
    if by_channel:
        side = min(scan.depth, 128) if n == 64 else 64 if _chains(target, dtype) else n
        gradients = GradientTiling(n, side, min(n, 32), (n // BLOCK, side // n), stages)
        return Config(scan, gradients, Fading(n, min(n, 32), *((3, 2) if n == 64 else (stages, 4 if side > n else 1))))
    if n == 64:
        return Config(scan, GradientTiling(n, min(scan.depth, 128), 64, (4, 2)))
    return Config(scan, GradientTiling(n, 64 if _chains(target, dtype) else n, n, (n // 16, n // 16), stages))


def _chains(target: Target, dtype: DType) -> bool:
    """Whether a product's result lies as the next one's left operand must."""
    return dtype.size == 2 and target.has(Feature.MMA_TURING if dtype is dtypes.float16 else Feature.BF16)


def _scans(target: Target, dtype: DType, depth: int, width: int) -> Iterator[Tiling]:
    """The fastest first."""
    depth, warps = padded_depth(depth), 8 if width > 64 else 4
    if _chains(target, dtype):
        for n in (64, 32) if target.has(Feature.WGMMA) or target.has(Feature.TCGEN05) else (32,):
            down = n // 16
            if depth == 64 and warps == 4 and n == 64 and target.has(Feature.WGMMA):
                yield Tiling(n, depth, 64, (1, 4), (4, 1), blocks_per_sm=2)
            if depth <= 128:
                yield Tiling(n, depth, 16 * warps, (1, warps), (down, warps // down))
            else:
                yield Tiling(n, depth, 64, (2, 4), (down, 8 // down))
    yield Tiling(32, depth, 32, (2, 2), (2, 2))
    yield Tiling(16, depth, 16, (1, 1), (1, 1))


def _shared_bytes(tiling: Tiling, target: Target, dtype: DType, by_channel: bool) -> int:
    """At most, in one SM."""
    (n, depth, width), warps = tiling[:3], tiling.split[0] * tiling.split[1]
    stage, pairs = (n * (3 * depth + width + 2 * n), 0) if by_channel else (n * (2 * depth + width), n * (3 * n + 16))
    passed = 0 if tiling.split[0] == 1 and _chains(target, dtype) else (depth + 2 * n) * width
    staging = STAGING_BYTES_PER_WARP // 2 * warps * target.has(Feature.TMA)
    own = (tiling.stages * stage + pairs + passed) * dtype.size + (2 * tiling.stages + 1) * _LINE_BYTES + staging
    return own * tiling.blocks_per_sm


def span_for(chunks: int, tasks: int, sms: int) -> int:
    """How many chunks a task should have, if whole sequences would make that many `tasks`."""
    if tasks * SMS_FOR_A_CUT_TASK > sms or chunks < SHORTEST_CUT_SEQUENCE:
        return chunks
    return max(cdiv(chunks, min(sms // tasks, MOST_SPANS)), SHORTEST_SPAN)
