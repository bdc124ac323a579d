"""There are more threads than rows."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def past_the_end(x, out):
    out[tw.thread_index(), 0] = x[0, 0]  # reported


with tw.simulate("sm_80"):
    past_the_end(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
