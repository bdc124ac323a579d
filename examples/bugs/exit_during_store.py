"""The block ends while a TMA store still needs its shared memory."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def exit_during_store(x, out):
    tile = tw.shared((32, 32), x.dtype)
    tw.store(tile, 1)
    tw.sync()
    tw.tma_store(out.tile((32, 32), (0, 0)), tile)  # reported


with tw.simulate("sm_90"):
    exit_during_store(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
