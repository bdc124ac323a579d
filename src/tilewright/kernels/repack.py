"""Copies matrices between any two orders in memory, with both sides coalesced."""

import tilewright as tw


@tw.kernel(warps=8, blocks_per_sm=4)
def repack(source: tw.Tensor, destination: tw.Tensor, *, rows: int = 64, row_bytes: int = 256) -> None:
    """The destination's last axis is the contiguous one."""
    shape = rows, row_bytes // source.dtype.size
    staged = tw.shared(shape, source.dtype)
    for place in tw.tasks(source.grid(*shape), band=1):
        tw.copy(staged, source.tile(shape, place))
        tw.sync()
        tw.copy(destination.tile(shape, place), staged)
        tw.sync()
