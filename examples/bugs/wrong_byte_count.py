"""The barrier expects one tile, and two are loaded."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=1)
def wrong_byte_count(x, out):
    a, b, loaded = tw.shared((32, 32), x.dtype), tw.shared((32, 32), x.dtype), tw.barrier()
    loaded.expect(a)
    tw.tma_load(a, x.tile((32, 32), (0, 0)), loaded)
    tw.tma_load(b, x.tile((32, 32), (1, 0)), loaded)  # reported
    loaded.wait(0)
    tw.store(out.tile((32, 32), (0, 0)), tw.load(a) + tw.load(b))  # reported


with tw.simulate("sm_90"):
    wrong_byte_count(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
