"""Every block adds to one element with a plain load and store."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=1)
def sum_without_atomics(x, out):
    part = tw.load(x.tile(32, (tw.block_index(), 0))).sum()
    if tw.thread_index() == 0:
        out[0, 0] += part  # reported


with tw.simulate("sm_80"):
    sum_without_atomics(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32), grid=64)
