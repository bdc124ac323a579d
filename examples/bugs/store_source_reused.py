"""A TMA store is still reading the tile when the next value is written to it."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def store_source_reused(x, out):
    tile = tw.shared((32, 32), x.dtype)
    for i in range(2):
        tw.store(tile, i)  # reported
        tw.sync()
        tw.tma_store(out.tile((32, 32), (i, 0)), tile)  # reported
        tw.sync()
    tw.tma_store_wait()


with tw.simulate("sm_90"):
    store_source_reused(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
