"""Each warp arrives once, but the barrier counts threads."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def wrong_arrival_count(x, out):
    done = tw.barrier(128)
    done.arrive()
    done.wait(0)  # reported
    out[0, 0] = x[0, 0]


with tw.simulate("sm_90"):
    wrong_arrival_count(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
