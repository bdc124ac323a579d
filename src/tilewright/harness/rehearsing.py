"""What a family's `rehearsal.py` works with: its functions call an op as a model would, on arrays that hold nothing."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dtypes import DType

# Odd and round counts, short and long: each may need a kernel of its own.
TOKENS = (1, *(2**power + extra for power in range(1, 14) for extra in (0, 1)))


@dataclass(frozen=True)
class Usage:
    dtype: DType
    head_sizes: Sequence[int]
    widths: Sequence[int]
    trains: bool

    def array(self, *shape: int, dtype: DType | None = None) -> Any:
        """One that gets no gradient."""
        dtype = dtype or self.dtype
        if not self.trains:
            return np.empty(shape, dtype.numpy)
        torch = importlib.import_module("torch")
        return torch.empty(shape, dtype=getattr(torch, dtype.name))

    def learnt(self, *shape: int, dtype: DType | None = None) -> Any:
        array = self.array(*shape, dtype=dtype)
        return array.requires_grad_() if self.trains and array.is_floating_point() else array


Calls = Callable[[Usage], Iterable[Any]]  # it gives each call's results
