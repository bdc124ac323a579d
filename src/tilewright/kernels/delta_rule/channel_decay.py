"""A decay for each channel of the keys, as in KDA and GLA.

The decay between two tokens then lies inside their product, `sum(q[i] * k[j] * decay(j, i))`. To make that a matrix
product it is split at a token between them, so that neither factor exceeds 1. The chunk is halved again and again: a
pair belongs to the *level* that first parts it, and is split at that cut. Each level is one product for all its pairs.

An exponent is a sum of log decays over a run of tokens, and is taken as a product with a matrix of ones and zeros. No
sum is subtracted from another and no decay is divided by, so any strength of decay is as accurate as none.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.common.types import LOG2_E, Index
from tilewright.kernels.delta_rule.chunks import Chunk, Tiling
from tilewright.kernels.delta_rule.inverse import Inverse
from tilewright.kernels.delta_rule.sequences import Place, chunk_in_slot

_RESET = -1024  # an exponent that leaves nothing


class Runs(NamedTuple):
    """Masks with a row for each token, and a column for each token whose decay is in that row's run."""

    token: tw.Value
    other: tw.Value

    def from_start(self) -> tw.Value:
        return self.other <= self.token

    def to_end(self) -> tw.Value:
        return self.other > self.token

    def to_cut(self, level: Index) -> tw.Value:
        """From the cut to a token after it, or from a token before it to the cut. Level 0 has the diagonal."""
        half = (1 << level) >> 1
        return ((self.token ^ self.other) < half) & ((self.other <= self.token) ^ ((self.token & half) == 0))

    def are_parted(self, level: Index) -> tw.Value:
        """Whether the two tokens are a pair of that level."""
        apart = self.token ^ self.other
        return (apart >= (1 << level) >> 1) & (apart < 1 << level)


def ones_at(mask: tw.Value, dtype: tw.DType) -> tw.Value:
    return tw.where(mask, 1.0, 0.0).astype(dtype)


class Exponents:
    """Some channels of a chunk's log decays, in shared memory: as two terms, if the operands' type has 16 bits."""

    def __init__(self, shape: tuple[int, int], dtype: tw.DType) -> None:
        self._terms = [tw.shared(shape, dtype) for _ in range(4 // dtype.size)]

    def fill(self, log_decay: tw.SharedTile) -> tw.Value:
        """Gives each channel's decay across the chunk."""
        rest = tw.clamp(tw.load(log_decay).astype(tw.float32) * LOG2_E, _RESET, -_RESET)
        across = tw.exp2(rest.sum(0))
        tw.sync()
        for term in self._terms:
            tw.store(term, rest.astype(term.dtype))
            rest -= rest.astype(term.dtype).astype(tw.float32)
        tw.sync()
        return across

    def decay_over(self, runs: tw.Value) -> tw.Value:
        ones = ones_at(runs, self._terms[0].dtype)
        total = tw.dot(ones, self._terms[-1])
        for term in self._terms[:-1]:
            tw.mma(total, ones, term)
        return tw.exp2(total, fast=True)


class Faded(NamedTuple):
    """All that the scan needs of a chunk but its values, as `[batch, heads, slots, rows, columns]`."""

    across: tw.Tensor  # one row
    writer: tw.Tensor  # the keys, decayed to the chunk's end
    query: tw.Tensor | None  # this and the next are decayed from its start
    reader: tw.Tensor | None
    weights: tw.Tensor | None
    inverse: tw.Tensor | None
    beta: tw.Tensor | None  # one row


@tw.kernel
def fade_chunks(
    q: tw.Tensor, k: tw.Tensor, log_decay: tw.Tensor, beta: tw.Tensor | None, offsets: tw.Tensor | None, faded: Faded,
    reverse_inverse: tw.Tensor | None, group: tw.Value, *, n: int, depth: int, stages: int,
) -> None:  # fmt: skip
    """With `reverse_inverse`, the weights too are those of the reverse scan. Each warp has 16 tokens."""
    dtype, shape = k.dtype, (n, depth)
    exponents, earlier, inverse = Exponents(shape, dtype), tw.shared(shape, dtype), Inverse(n, dtype) if beta else None
    for row, slot, head in tw.tasks(tuple(faded.writer.shape[i] for i in (0, 2, 1)), band=1):
        place = chunk_in_slot(offsets, row, head, slot, k.shape[2], n)
        if offsets and not place.exists(n):
            continue

        def tiles_at(i: tw.Value) -> list[tw.GlobalTile]:
            return [*(place.of_keys(group).tokens(x, shape, i) for x in (q, k)), place.tokens(log_decay, shape, i)]

        scores = overlaps = pairs = tw.zeros((n, n), like=tw.accumulator((n, n)))
        runs = Runs(*tw.indices(pairs))
        for i, (query, key, logs) in enumerate(tw.stream(tiles_at, tw.cdiv(k.shape[3], depth), stages=stages)):
            tw.store(faded.across[place.slot].tile((1, depth), (0, i)), exponents.fill(logs)[None, :])
            reach, left = (exponents.decay_over(each) for each in (runs.from_start(), runs.to_end()))
            for result, tile, decay in (
                (faded.query, query, reach),
                (faded.reader, key, reach),
                (faded.writer, key, left),
            ):
                if result:
                    tw.store(place.scratch(result, shape, i), decayed(tile, decay), once=True)
            for level in tw.loop(n.bit_length()):
                decay, is_own = exponents.decay_over(runs.to_cut(level)), runs.are_parted(level)
                queries, keys = decayed(query, decay), decayed(key, decay)
                tw.sync()
                tw.store(earlier, keys)
                tw.sync()
                scores += tw.where(is_own, tw.dot(queries, earlier.T), 0.0)
                if beta:
                    overlaps += tw.where(is_own, tw.dot(earlier, earlier.T), 0.0)
        assert faded.weights
        if beta and inverse and faded.beta:
            of_columns = tw.load(place.sequence.of(beta, head).tile(n, place.chunk), like=pairs).astype(tw.float32)
            of_rows = tw.load(place.sequence.of(beta, head).tile(n, place.chunk), like=pairs.T).astype(tw.float32)
            tw.store(place.scratch(faded.beta, (1, n), 0), of_columns[None, :])
            for result, strength in (faded.inverse, of_columns), (reverse_inverse, of_rows[:, None]):
                if result:
                    inverse.set_coupling(overlaps * -strength)
                    tw.sync()
                    inverse.find()
                    tw.sync()
                    tw.copy(place.scratch(result, (n, n), 0), inverse.result)
            scores = scores if reverse_inverse else scores * of_columns
        tw.store(place.scratch(faded.weights, (n, n), 0), tw.tril(scores).astype(dtype), once=True)


def decayed(tile: tw.SharedTile, decay: tw.Value) -> tw.Value:
    return (tw.load(tile, like=decay) * decay).astype(tile.dtype)


@dataclass(frozen=True)
class _Factors:
    """The decays within the chunk are in its queries and keys."""

    decays: tw.SharedTile
    betas: tw.SharedTile | None

    def beta(self, tile: tw.Value) -> tw.Value | float:
        return down(self.betas[0], tile) if self.betas else 1.0

    def from_start(self, tile: tw.Value) -> float:
        return 1.0

    def to_end(self, tile: tw.Value) -> float:
        return 1.0

    def across(self, state: tw.Value) -> tw.Value:
        return down(self.decays[0], state)


class ChannelChunks:
    """For the scan, which has only to load them."""

    def __init__(self, faded: Faded, tiling: Tiling) -> None:
        n, depth = tiling[:2]
        shapes = (1, depth), *[(n, depth)] * 3, (n, n), (n, n), (1, n)
        self._tiling = tiling
        self._sources = {name: (x, shape) for name, x, shape in zip(Faded._fields, faded, shapes, strict=True) if x}

    def tiles(self, place: Place) -> list[tw.GlobalTile]:
        return [place.scratch(x, shape, 0) for x, shape in self._sources.values()]

    def prepared(self, tiles: list[tw.SharedTile]) -> Chunk:
        named = dict(zip(self._sources, tiles, strict=True))
        factors = _Factors(named["across"], named.get("beta"))
        return Chunk(self._tiling, factors, named["writer"], *map(named.get, ("reader", "inverse", "query", "weights")))  # type: ignore[arg-type]
