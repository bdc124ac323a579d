"""The state of a normalised linear attention, for the kernels of based.py and hedgehog.py.

If a query gives a key the weight `features(q) . features(k)`, all earlier keys act on it through two sums: that of
`outer(features(k), v)`, and that of `features(k)`, which gives the total weight. The second is the first with ones for
values, so the tensor cores make both.
"""

import tilewright as tw

ONES = 8  # the fewest columns of a product


class RunningSums:
    """The sums stay in registers. A product's right operand must be in shared memory, so each step rounds a copy."""

    def __init__(self, chunk, features, width, dtype):
        self.keys = tw.shared((chunk, features), dtype)
        self.ones = tw.shared((chunk, ONES), dtype, order="column")  # rows of 8 are too short for wgmma's swizzle
        self.sums = [tw.accumulator((features, columns)) for columns in (width, ONES)]
        self.copies = tw.shared((features, width), dtype), tw.shared((features, ONES), dtype, order="column")
        tw.store(self.ones, tw.full(self.ones.shape, 1, dtype))

    def clear(self):
        for each in self.sums:
            each.set(0)

    def begin_step(self, key_features):
        """Puts the keys that `add` will take in `self.keys`."""
        tw.sync()  # the last step's products have read these tiles
        tw.store(self.keys, key_features)
        for copy, each in zip(self.copies, self.sums, strict=True):
            tw.store(copy, each.astype(copy.dtype))
        tw.sync()

    def read(self, query_features):
        """The weighted sum of the values that earlier steps added, and each query's total weight."""
        values, weights = (tw.dot(query_features, copy) for copy in self.copies)
        return values, weights.max(1, keepdims=True)  # its columns are equal

    def add(self, values):
        tw.mma(self.sums[0], self.keys.T, values)
        tw.mma(self.sums[1], self.keys.T, self.ones)
