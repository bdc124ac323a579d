"""The tile sizes of block-scaled products. Scales lie in patches of 128 rows, so each side is a multiple of that."""

from __future__ import annotations

from tilewright.dtypes import DType
from tilewright.isa.tensor_core import SCALE_BLOCKS
from tilewright.ops.gemm_configs import Config
from tilewright.targets import Target

_MOST_STAGES = 4
_BARRIER_BYTES = 256


def microscaled_configs(target: Target, dtype: DType, scale: DType) -> tuple[Config, ...]:
    """All have one depth, since the scales are reordered for it."""
    depth = 128 // dtype.numbers
    row_bytes = depth + depth * dtype.numbers // SCALE_BLOCKS[scale]
    stages = min((target.shared_bytes - _BARRIER_BYTES) // (256 * row_bytes), _MOST_STAGES)
    return (Config(128, 128, depth, (2, 4), stages, 1.0),)
