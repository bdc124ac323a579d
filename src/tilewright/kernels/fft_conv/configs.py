"""The blocks that `fft_conv` cuts a sequence into, by target and type."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.fft_conv.butterflies import Radices
from tilewright.kernels.fft_conv.fourier import Blocking
from tilewright.language.core.elementwise import cdiv
from tilewright.targets import Feature, Target


class Config(NamedTuple):
    shape: tuple[int, int]  # a block, as a matrix. Each warp has a multiple of 16 of its rows
    warps: int
    blocks_per_sm: int
    shares_twiddles: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    def keywords(self) -> dict[str, Any]:
        blocking = Blocking(self.shape, self.shares_twiddles)
        return {"blocking": blocking, "warps": self.warps, "blocks_per_sm": self.blocks_per_sm}


_SMALL = Config((16, 16), 1, 12), Config((32, 16), 2, 6), Config((32, 32), 2, 4)
_WITHOUT_TENSOR_CORES = Config((16, 16), 1, 8), Config((32, 16), 2, 4), Config((32, 32), 2, 4)


SHORT_ROWS = 8, 16, 32, 64  # the sizes of the plain sum
_MOST_IN_THREAD, _WARPS = 32, 4


def _has_tensor_cores(target: Target, dtype: DType) -> bool:
    needs = Feature.MMA_TURING if dtype is dtypes.float16 else Feature.MMA_AMPERE
    return dtype is not dtypes.float32 and target.has(needs)


def configs_for(target: Target, dtype: DType, *, keeps_filter: bool) -> tuple[Config, ...]:
    """The shortest first. `keeps_filter`: for `convolve_rows`, which has no sums to hold."""
    if not _has_tensor_cores(target, dtype):
        return _WITHOUT_TENSOR_CORES
    if not target.has(Feature.CP_ASYNC):
        return (*_SMALL, Config((64, 32), 4, 1))
    small = (*_SMALL[:2], Config((32, 32), 2, 6)) if keeps_filter else _SMALL
    longest = [Config((64, 64), 4, 2 if target.has(Feature.MULTICAST) else 1, shares_twiddles=True)]
    return (*small, Config((64, 32), 4, 2), *longest * keeps_filter)


def most_pairs(target: Target, dtype: DType) -> int:
    """How many blocks may reach each one, on average, before it is quicker to pass their spectra through memory."""
    return 4 if _has_tensor_cores(target, dtype) else 2


def long_row_config(target: Target, dtype: DType) -> Config:
    """Its kernels hold no filter, which leaves registers for the twiddles."""
    return configs_for(target, dtype, keeps_filter=True)[-1]._replace(shares_twiddles=False)


def spectrum_type(dtype: DType) -> DType:
    """Of the rows' spectra in memory, which can lie far outside float16's range. A filter's are always float32."""
    return dtype if dtype is dtypes.bfloat16 else dtypes.float32


def butterfly_keywords(blocks: int, *, holds_sums: bool) -> dict[str, Any]:
    points = next(points for points in (4, 8, 16, 32, 64, 128) if points >= 2 * blocks)
    in_thread = points if points <= _MOST_IN_THREAD // (1 + holds_sums) else _MOST_IN_THREAD // 2
    warps = max(points // in_thread, _WARPS)
    radices = Radices(in_thread, points // in_thread, 32 * warps * in_thread // points)
    resident_warps = 8 if in_thread == _MOST_IN_THREAD else 12  # more would make it spill
    return {"radices": radices, "warps": warps, "blocks_per_sm": resident_warps // warps}


@lru_cache(maxsize=1024)
def rows_per_task(batch: int, channels: int, at_once: int) -> int:
    """The quickest, counting the filter's transform as one more row in each task."""
    candidates = {cdiv(batch, groups) for groups in range(1, min(batch, at_once) + 1)}
    return min(candidates, key=lambda rows: (cdiv(channels * cdiv(batch, rows), at_once) * (rows + 1), rows))
