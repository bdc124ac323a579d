"""There is a sync after each write, but none before the next."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def overwritten_too_soon(x, out):
    tile = tw.shared((32, 32), x.dtype)
    for i in range(x.shape[0] // 32):
        tw.copy(tile, x.tile((32, 32), (i, 0)))  # reported
        tw.sync()
        tw.copy(out.tile((32, 32), (i, 0)), tile.T)  # reported


with tw.simulate("sm_80"):
    overwritten_too_soon(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
