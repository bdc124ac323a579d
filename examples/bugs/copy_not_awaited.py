"""A sync does not wait for an asynchronous copy."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def copy_not_awaited(x, out):
    tile = tw.shared((32, 32), x.dtype)
    tw.copy_async(tile, x.tile((32, 32), (0, 0)))  # reported
    tw.sync()
    tw.copy(out.tile((32, 32), (0, 0)), tile)  # reported


with tw.simulate("sm_80"):
    copy_not_awaited(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
