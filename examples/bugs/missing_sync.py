"""Warps read a shared tile that other warps are still writing."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def missing_sync(x, out):
    tile = tw.shared((32, 32), x.dtype)
    tw.copy(tile, x.tile((32, 32), (0, 0)))  # reported
    tw.copy(out.tile((32, 32), (0, 0)), tile.T)  # reported


with tw.simulate("sm_80"):
    missing_sync(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
