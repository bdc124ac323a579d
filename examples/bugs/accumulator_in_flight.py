"""With manual=True, nothing waits for the MMA before its result is used."""

import numpy as np

import tilewright as tw


@tw.kernel(warps=4)
def accumulator_in_flight(x, out):
    a = tw.load(x.tile((64, 32), (0, 0))).astype(tw.float16)
    total = tw.accumulator((64, 64))
    tw.mma(total, a, a.T, manual=True)  # reported
    tw.store(out.tile(64, (0, 0)), total.sum(0))  # reported


with tw.simulate("sm_90"):
    accumulator_in_flight(np.arange(2048, dtype=np.float32).reshape(64, 32), np.zeros((64, 32), np.float32))
