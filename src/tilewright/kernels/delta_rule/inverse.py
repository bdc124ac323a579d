"""The inverse of a chunk's unit triangular matrix, on tensor cores.

Each warp inverts one diagonal block in its registers, by joining blocks of 2, 4 and 8; then it finds its rows of the
whole by block substitution. Every intermediate is a part of the inverse itself. A series in powers of the matrix would
be shorter, but where keys repeat its terms grow like binomial coefficients, and cancel.
"""

import tilewright as tw
from tilewright.kernels.common.types import Index

BLOCK = 16


class Inverse:
    """Call `set_coupling` and sync. After `find` and another sync, `result` is `(I - coupling)^-1`."""

    def __init__(self, n: int, dtype: tw.DType) -> None:
        # The entries are about 1 at most, so float16's range will do, and it has three more bits than bfloat16.
        working = tw.float32 if dtype is tw.float32 else tw.float16
        self._coupling, self.result = tw.shared((n, n), working), tw.shared((n, n), dtype)
        self._diagonal = tw.shared((n, BLOCK), working)

    def set_coupling(self, pairs: tw.Value, strip: Index = 0) -> None:
        """All its rows, or one strip of them. Only what lies below the diagonal counts."""
        below = tw.tril(pairs, strip * pairs.shape[0] - 1)
        tw.store(self._coupling.tile(pairs.shape, (strip, 0)), below.astype(self._coupling.dtype))

    def find(self) -> None:
        """The first warps do it, and the others go on."""
        blocks = self.result.shape[0] // BLOCK
        with tw.role(range(blocks)):
            with tw.warp_scope() as i:
                tw.store(_block(self._diagonal, i, 0), _inverse_of_block(_block(self._coupling, i, i)))
            tw.sync()
            with tw.warp_scope() as i:
                self._substitute(i, blocks)

    def _substitute(self, i: Index, blocks: int) -> None:
        working, remainders = self._coupling.dtype, [tw.accumulator((BLOCK, BLOCK)) for _ in range(blocks)]
        for j, remainder in enumerate(remainders):
            row, column = tw.indices(remainder)
            remainder.set(tw.where((row == column) & (i == j), 1.0, 0.0))
        found = {}
        for j in reversed(range(blocks)):
            found[j] = tw.dot(remainders[j].astype(working), _block(self._diagonal, j, 0))
            for earlier in reversed(range(j)):
                tw.mma(remainders[earlier], found[j].astype(working), _block(self._coupling, j, earlier))
        for j, block in found.items():  # together, so that they share one proxy fence
            tw.store(_block(self.result, i, j), block.astype(self.result.dtype))


def _block(tile: tw.SharedTile, i: Index, j: Index) -> tw.SharedTile:
    return tile.tile((BLOCK, BLOCK), (i, j))


def _inverse_of_block(coupling: tw.SharedTile) -> tw.Value:
    """Its transpose is kept too, since that lies in the registers as a right operand must."""
    dtype, (inverse, transpose) = coupling.dtype, (tw.accumulator(coupling.shape) for _ in range(2))
    row, column = tw.indices(inverse)
    apart, upper = row ^ column, tw.load(coupling.T, like=inverse)
    for total, own in ((inverse, tw.load(coupling, like=inverse)), (transpose, upper)):
        total.set(tw.where(apart == 0, 1.0, tw.where(apart == 1, own.astype(tw.float32), 0.0)))
    for size in (2, 4, 8):
        rounded = transpose.astype(dtype)
        carried = tw.dot(inverse.astype(dtype), tw.where(apart // size == 1, upper, 0).T).astype(dtype)
        tw.mma(inverse, carried, rounded.T)
        if 2 * size < BLOCK:
            tw.mma(transpose, rounded, carried.T)
    return inverse.astype(dtype)
