"""The barrier moves on a phase in every iteration, and the wait does not."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=1)
def wrong_phase(x, out):
    tiles, loaded = tw.shared((32, 32), x.dtype, count=2), tw.barrier()
    for i in range(2):
        loaded.expect(tiles[i])
        tw.tma_load(tiles[i], x.tile((32, 32), (i, 0)), loaded)  # reported
        loaded.wait(0)
        tw.copy(out.tile((32, 32), (i, 0)), tiles[i])  # reported


with tw.simulate("sm_90"):
    wrong_phase(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
