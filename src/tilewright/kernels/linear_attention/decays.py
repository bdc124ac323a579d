"""How much of a state is left between any two places in a chunk of linear attention."""

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.common.types import LOG2_E

_RESET = -65536  # an exponent that leaves nothing; float32 holds the sum of 256 of them exactly


class Decays:
    """A chunk's decays, in shared memory. Sync after `fill`, and again before the next.

    A decay between two tokens comes from the difference of two sums. Those are kept as a whole part, which is exact,
    and a small fraction, so a reset costs the tokens after it no precision.
    """

    def __init__(self, chunk: int) -> None:
        self._wholes, self._fractions, self.from_start, self.to_end = (tw.shared(chunk, tw.float32) for _ in range(4))

    def fill(self, log_decay: tw.SharedTile) -> None:
        with tw.role(0):
            exponents = tw.clamp(tw.load(log_decay).astype(tw.float32) * LOG2_E, _RESET, -_RESET)
            whole = tw.rint(exponents)
            fraction = exponents - whole
            wholes, fractions = tw.cumsum(whole, 0), tw.cumsum(fraction, 0)
            tw.store(self._wholes, wholes)
            tw.store(self._fractions, fractions)
            tw.store(self.from_start, tw.exp2(wholes + fractions, fast=True))
            tw.store(self.to_end, tw.exp2((whole.sum() - wholes) + (fraction.sum() - fractions), fast=True))

    def across(self) -> tw.Value:
        """From the chunk's start to its end."""
        last: tw.Value = self.from_start[-1]
        return last

    def between(self, pairs: tw.Value, reverse: bool) -> tw.Value:
        """From each column's token to each row's, or the other way. Where that is backwards, it may be infinite."""
        wholes, fractions = (down(sums, pairs) - tw.load(sums, like=pairs) for sums in (self._wholes, self._fractions))
        return tw.exp2(-(wholes + fractions) if reverse else wholes + fractions, fast=True)
