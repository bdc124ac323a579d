"""Half of the tile is loaded, and all of it is summed."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def never_written(x, out):
    tile = tw.shared((64, 32), x.dtype)
    tw.copy(tile.tile((32, 32), (0, 0)), x.tile((32, 32), (0, 0)))
    tw.sync()
    tw.store(out.tile(32, (0, 0)), tw.load(tile).sum(0))  # reported


with tw.simulate("sm_80"):
    never_written(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
