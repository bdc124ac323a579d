"""Dropout's seed and threshold, for the ops that have it."""

import sys
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.common.types import Dropout
from tilewright.runtime import arrays
from tilewright.symbols import calculated

_SEEDS = 2**62


def new_seed(like: Any) -> Any:
    """Drawn outside an operator, which is then a pure function of its arguments, as torch.compile assumes."""
    if arrays.is_torch(like):
        torch = sys.modules["torch"]
        return torch.randint(_SEEDS, (1,), dtype=torch.int64, device=like.device)
    seed = np.random.randint(_SEEDS, size=1, dtype=np.int64)
    return arrays.held(like, "the input").holding(seed) if arrays.is_foreign(like) else seed


def dropout_rule(seed: Any, probability: float, working: DType = dtypes.float32) -> Any:
    threshold = calculated(np.uint32, min(round(probability * 2**32), 2**32 - 1))
    return Dropout._make(
        (seed, threshold, calculated(working.numpy.type, 1 / (1 - probability) if probability < 1 else 0))
    )
