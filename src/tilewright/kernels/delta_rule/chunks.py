"""What one chunk does to the state, and to the state's gradient.

A token's *residual* is its value less what the state holds for its key. Within a chunk each residual depends on the
earlier ones, through a triangular matrix. Once that is inverted, the rest is linear attention, whose values are what
each token *writes*: `beta * residual`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import tilewright as tw

Split = tuple[int, int]  # how the warps divide a product


class Tiling(NamedTuple):
    chunk: int  # tokens
    depth: int  # of queries and keys
    width: int  # of the values that one task has
    split: Split  # of the state, and of what has a row for each token
    pair_split: Split
    stages: int = 2
    blocks_per_sm: int = 1

    def dot(self, a: tw.SharedTile, b: tw.Value | tw.SharedTile) -> tw.Accumulator:
        """Transposed, which makes `b` the left operand, so that it can stay in registers."""
        return tw.dot(a, b, warps=self.split, transposed=True)


class Factors(Protocol):
    """Each gives a factor for each row of the tile."""

    def beta(self, tile: tw.Value) -> tw.Value | float: ...
    def from_start(self, tile: tw.Value) -> tw.Value | float: ...
    def to_end(self, tile: tw.Value) -> tw.Value | float: ...
    def across(self, state: tw.Value) -> tw.Value: ...


class Chunk(NamedTuple):
    tiling: Tiling
    factors: Factors
    writer: tw.SharedTile  # the keys, as they add to the state
    reader: tw.SharedTile | None = None  # and as they look it up. Linear attention has neither this nor `inverse`
    inverse: tw.SharedTile | None = None
    query: tw.SharedTile | None = None  # with `weights`, needed for an output and in reverse
    weights: tw.SharedTile | None = None
    await_pairs: Callable[[], None] = lambda: None  # before `inverse` and `weights` are read

    def advance(
        self, state: tw.Accumulator, rounded: tw.Value | tw.SharedTile, value: tw.SharedTile
    ) -> tuple[tw.Value | None, tw.Value | None]:
        """Gives the residuals and the output."""
        factors, dot, dtype = self.factors, self.tiling.dot, value.dtype
        held = dot(self.reader, rounded) if self.reader else None
        out = dot(self.query, rounded) if self.query else None
        self.await_pairs()
        if self.inverse and held is not None:
            missing = tw.load(value, like=held).astype(tw.float32) - held * factors.from_start(held)
            exact = dot(self.inverse, missing.astype(dtype))
        if out is not None:
            out *= factors.from_start(out)
        state *= factors.across(state)
        residuals = written = None
        if self.inverse:
            residuals = exact.astype(dtype)
            written = (exact * (factors.beta(exact) * factors.to_end(exact))).astype(dtype)
        if self.weights and out is not None:
            tw.mma(out, self.weights, value if residuals is None else residuals)
        tw.mma(state, self.writer.T, value if written is None else written)
        return residuals, out

    def retreat(
        self, d_state: tw.Accumulator, rounded: tw.Value | tw.SharedTile, d_out: tw.SharedTile
    ) -> tuple[tw.Value | None, tw.Value | None]:
        """Gives the gradient of what the tokens write: first for the delta rule, and second for linear attention."""
        assert self.query
        assert self.weights
        factors, dot, dtype = self.factors, self.tiling.dot, d_out.dtype
        direct = dot(self.writer, rounded)
        reach = factors.from_start(direct)
        d_read = d_out if isinstance(reach, float) else (tw.load(d_out, like=direct) * reach).astype(dtype)
        self.await_pairs()
        direct *= factors.to_end(direct)
        d_state *= factors.across(d_state)
        tw.mma(direct, self.weights.T, d_out)
        tw.mma(d_state, self.query.T, d_read)
        if not (self.inverse and self.reader):
            return None, direct
        d_written = dot(self.inverse.T, direct.astype(dtype))
        tw.mma(d_state, self.reader.T, (d_written * -(factors.beta(direct) * reach)).astype(dtype))
        return d_written.astype(dtype), None
