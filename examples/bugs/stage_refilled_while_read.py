"""The consumer gives the buffer back before it has read it."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=2)
def stage_refilled_while_read(x, out):
    tile, full, empty = tw.shared((32, 32), x.dtype), tw.barrier(), tw.barrier()
    with tw.role(0):
        for i in range(2):
            empty.wait(i - 1)
            full.expect(tile)
            tw.tma_load(tile, x.tile((32, 32), (i, 0)), full)  # reported
    with tw.role(1):
        for i in tw.loop(2):
            full.wait(i)
            empty.arrive()
            tw.copy(out.tile((32, 32), (i, 0)), tile)  # reported


with tw.simulate("sm_90"):
    stage_refilled_while_read(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
