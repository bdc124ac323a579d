"""The tile sizes that a product with packed weights may use, by target. Only Hopper's have been timed."""

from typing import Any, NamedTuple

from tilewright.kernels.gemm.cluster_split import ClusterSplit, owner_count
from tilewright.kernels.quantized_gemm.dequantize import Encoding
from tilewright.kernels.quantized_gemm.formats import SLAB
from tilewright.kernels.quantized_gemm.main_loop import MainLoop
from tilewright.language.core.elementwise import cdiv
from tilewright.language.memory.staged_stores import STAGING_BYTES_PER_WARP
from tilewright.targets import Feature, Target

_THIN_ROWS = 32
_PREFETCHED_BYTES = 32 * 1024
_OTHER_SHARED_BYTES, _STAGE_ALIGNMENT = 1280, 1024  # the first is a block's barriers, and what the driver keeps


class Config(NamedTuple):
    m: int
    n: int
    k: int  # for four-bit weights. Eight-bit ones take half, down to 64
    warps: int
    blocks_per_sm: int = 1
    depth: int = 32
    in_turns: bool = False
    sharers: int = 1  # blocks in a cluster that have other rows of weights, and get the same activations by multicast
    splits: int = 1  # or blocks in a cluster that share a tile's depth

    @property
    def group(self) -> tuple[int, int]:
        """What a cluster computes at a time."""
        return self.m, self.n * self.sharers

    @property
    def part(self) -> tuple[int, int]:
        """What the epilogue stores at a time."""
        return (self.m, self.n) if self.m <= _THIN_ROWS else (64, max(16 * self.warps, min(self.n, 128)))

    def keywords(self, target: Target, encoding: Encoding, group_bytes: int) -> dict[str, Any]:
        """For a launch. `group_bytes` are those of one stored scale and its zero point."""
        k, is_thin = max(self.k * 4 // encoding.format.bits, SLAB), self.m <= _THIN_ROWS
        weight_bytes = self.n * k * encoding.format.bits // 8
        stages = self._stages(target, weight_bytes + 2 * self.m * k, self.n * group_bytes, cdiv(k, encoding.span))
        is_short = target.has(Feature.DEPENDENT_LAUNCH) and self.m <= 2 * _THIN_ROWS
        return {
            "loop": MainLoop(encoding, self.m, self.n, k, stages, min(self.depth, k), self.in_turns, is_thin),
            "in_cluster": ClusterSplit(0 if self.splits > 1 else None),
            "prefetched": _PREFETCHED_BYTES // weight_bytes * is_short,
            "warps": self.warps,
            "blocks_per_sm": self.blocks_per_sm,
            "cluster": (self.splits, self.sharers),
        }

    def _stages(self, target: Target, operand_bytes: int, span_bytes: int, spans: int) -> int:
        stage = operand_bytes + (cdiv(span_bytes * spans, _STAGE_ALIGNMENT) + 1) * _STAGE_ALIGNMENT
        inbox = (self.splits - 1) * self.m * self.n * 4 // owner_count((self.m, self.n), True, self.splits)
        staging = STAGING_BYTES_PER_WARP // 2 * self.warps * (self.m > _THIN_ROWS and target.has(Feature.TMA))
        whole = target.shared_bytes + 1024 * target.has(Feature.CP_ASYNC)
        room = whole // self.blocks_per_sm - _OTHER_SHARED_BYTES - inbox - staging
        return min(room // stage, 8 if target.has(Feature.TMA) else 4 if target.has(Feature.CP_ASYNC) else 2)


def _split(config: Config, *counts: int) -> list[Config]:
    return [config._replace(splits=count) for count in counts]


# Each table starts with a tile that leaves room for a second accumulator, and so can take the splits in turn.
_WGMMA = (
    Config(128, 128, 128, 8, in_turns=True, sharers=2),
    # The more rows of activations, the fewer times a weight is widened. wgmma takes up to 256.
    *(Config(m, 128, 64, 8, in_turns=True, sharers=2) for m in (256, 192)),
    Config(128, 256, 64, 8, in_turns=True),
    Config(128, 192, 128, 12, sharers=2),
    *_split(Config(128, 128, 64, 8), 2, 4),
    *(Config(m, 256, 128, 16) for m in (96, 64)),
    *_split(Config(64, 128, 128, 8), 1, 2, 4),
    # In half an SM, thin tiles leave room for the next kernel to start its prefetch.
    *(each for m, k in ((32, 128), (16, 256), (8, 256)) for each in _split(Config(m, 128, k, 8, 2), 1, 2, 4)),
    *(each for m, k in ((32, 128), (16, 256), (8, 256)) for each in _split(Config(m, 64, k, 4, 3), 2, 4, 8)),
)
_TCGEN05 = (
    Config(128, 128, 128, 8, depth=64),
    Config(256, 128, 64, 8, depth=64),
    *(Config(m, n, 128, n // 16, depth=128) for m in (64, 16) for n in (256, 128)),
)
_AMPERE = (
    Config(64, 128, 64, 4, 2),
    Config(128, 256, 64, 8),
    Config(64, 256, 64, 8),
    *(Config(m, n, 128, 4, 2) for m in (32, 16) for n in (128, 64)),
)
_TURING = (
    Config(64, 128, 64, 8),
    Config(128, 256, 64, 8),
    Config(64, 256, 64, 8),
    Config(32, 128, 64, 4, 2),
    *(Config(16, n, 128, 4, 2) for n in (128, 64)),
)
# Volta's threads hold twice as much of the weights, so its tallest tile would spill.
_VOLTA = tuple(config._replace(m=min(config.m, 96)) for config in _TURING)
_FMA = Config(32, 128, 64, 4, depth=16), Config(16, 64, 64, 4, 2, depth=16)


class Rates(NamedTuple):
    """Roughly, what an SM does in a microsecond."""

    multiplying: float  # multiply-adds
    issuing: float  # instructions of one thread


def tiles_for(target: Target) -> tuple[tuple[Config, ...], Rates]:
    if not target.has(Feature.MMA_VOLTA):
        return _FMA, Rates(1e5, 1e5)
    if target.has(Feature.WGMMA):
        return _WGMMA, Rates(3.6e6, 1.6e5)
    if target.has(Feature.TCGEN05):
        return _TCGEN05, Rates(7e6, 1.6e5)
    if target.has(Feature.CP_ASYNC):
        return _AMPERE, Rates(1.3e6, 1.4e5)
    return (_TURING, Rates(6e5, 1.2e5)) if target.has(Feature.MMA_TURING) else (_VOLTA, Rates(6e5, 7e4))
