"""Views that the GEMM's main loop and epilogue take as they would a tensor."""

from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright.kernels.common.types import Shape
from tilewright.kernels.gemm.tile_scheduler import Place

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class _View:
    tensor: tw.Tensor

    @property
    def dtype(self) -> tw.DType:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[tw.Value, ...]:
        return self.tensor.shape


@dataclass(frozen=True)
class RowsFrom(_View):
    """The rows from `first` on. A slice would be clipped at its ends, which TMA cannot do."""

    first: tw.Value

    def tile(self, shape: Shape, index: Place = (), *, at: Place = (), **hints: Any) -> tw.GlobalTile:
        top, left = at or (index[0] * shape[0], index[1] * shape[1])
        top = self.first.astype(tw.uint32) + top
        if isinstance(left, tw.Value):
            left = left.astype(tw.uint32)
        return self.tensor.tile(shape, at=(top, left), **hints)


@dataclass(frozen=True)
class GroupMatrix(_View):
    """`[k, n]`; or `[2, k, n]`, of which a tile has the same columns of both halves, in `pairs` of strips."""

    is_read_once: bool
    pairs: int

    def tile(self, shape: Shape, index: Place, **hints: Any) -> Any:
        evict: Any = "first" if self.is_read_once else None
        if self.tensor.ndim == 2:
            return self.tensor.tile(shape, index, evict=evict, **hints)
        strip, (depth, j) = (shape[0], shape[1] // (2 * self.pairs)), index
        places = [(side, depth, j * self.pairs + pair) for pair in range(self.pairs) for side in (0, 1)]
        return tw.concatenate([self.tensor.tile(strip, place, evict=evict) for place in places], 1)


def halves_of(total: tw.Value, pairs: int) -> list[tw.Value]:
    """The products with each half of a `GroupMatrix`. If each pair of strips is one warp's, no data moves."""
    (m, n), strip = total.shape, total.shape[1] // (2 * pairs)
    by_pair = tw.reshape(total, (m * pairs, 2 * strip))
    return [tw.reshape(by_pair[:, start : start + strip], (m, n // 2)) for start in (0, strip)]


@dataclass(frozen=True)
class GatheredColumns(_View):
    """`tensor[:, indices]`. Each step along the depth has other indices, so they are fetched some steps before."""

    indices: tw.Tensor

    @property
    def shape(self) -> tuple[tw.Value, ...]:
        return self.tensor.shape[0], self.indices.shape[0]

    def tile(self, shape: Shape, index: Place, **hints: Any) -> tw.GlobalTile:
        tw.prefetch(self.indices.tile(shape[1], index[1] + _STEPS_AHEAD), into="L1")
        gathered: tw.Tensor = self.tensor[:, self.indices]
        return gathered.tile(shape, index)
