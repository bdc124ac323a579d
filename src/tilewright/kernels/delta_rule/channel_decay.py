"""A decay for each channel of the keys, as in KDA and GLA: a kernel that puts it into each chunk's operands.

`levels.py` has the pairs within a block. A pair of two blocks is split at the end of the key's block.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.common.columns import down
from tilewright.kernels.common.types import Index
from tilewright.kernels.delta_rule.chunks import Chunk, Tiling
from tilewright.kernels.delta_rule.inverse import BLOCK, Inverse
from tilewright.kernels.delta_rule.levels import LEVELS, Exponents, Runs
from tilewright.kernels.delta_rule.sequences import Place, chunk_in_slot


class Faded(NamedTuple):
    """All that the scan needs of a chunk but its values, as `[batch, heads, slots, rows, columns]`."""

    across: tw.Tensor  # one row
    writer: tw.Tensor  # the keys, decayed to the chunk's end
    query: tw.Tensor | None  # this and the next are decayed from its start
    reader: tw.Tensor | None
    weights: tw.Tensor | None
    inverse: tw.Tensor | None
    beta: tw.Tensor | None  # one row


class _Pairs:
    """A warp's rows of the decayed products of queries, or of keys, with the chunk's keys."""

    def __init__(self, blocks: int) -> None:
        self.own, *self.earlier = (tw.accumulator((BLOCK, BLOCK)) for _ in range(blocks))

    def add_level(self, rows: tw.Value, keys: tw.Value, is_of_level: tw.Value) -> None:
        self.own += tw.where(is_of_level, tw.dot(rows.astype(keys.dtype), keys.T), 0.0)

    def joined(self, i: Index) -> tw.Value:
        return tw.concatenate([tw.where(i == j, self.own, each) for j, each in enumerate([*self.earlier, 0.0])], 1)


@tw.kernel
def fade_chunks(
    q: tw.Tensor, k: tw.Tensor, log_decay: tw.Tensor, beta: tw.Tensor | None, offsets: tw.Tensor | None, faded: Faded,
    reverse_inverse: tw.Tensor | None, group: tw.Value, *, n: int, depth: int, stages: int,
) -> None:  # fmt: skip
    """With `reverse_inverse`, the weights too are those of the reverse scan. Each warp has one block."""
    dtype, shape, own, blocks = k.dtype, (n, depth), (BLOCK, depth), n // BLOCK
    writers, across = tw.shared(shape, dtype), tw.shared((blocks, depth), tw.float32)
    inverse = Inverse(n, dtype) if beta else None
    for row, slot, head in tw.tasks(tuple(faded.writer.shape[i] for i in (0, 2, 1)), band=1):
        place = chunk_in_slot(offsets, row, head, slot, k.shape[2], n)
        if offsets and not place.exists(n):
            continue

        def tiles_at(part: tw.Value) -> list[tw.GlobalTile]:
            keys = [place.of_keys(group).tokens(x, shape, part) for x in (q, k)]
            return [*keys, place.tokens(log_decay, shape, part)]

        if beta:
            tw.prefetch(place.sequence.of(beta, head).tile(n, place.chunk), into="L1")
        with tw.warp_scope():
            scores, overlaps, runs = _Pairs(blocks), _Pairs(blocks) if beta else None, Runs.of_block()
        for part, tiles in enumerate(tw.stream(tiles_at, tw.cdiv(k.shape[3], depth), stages=stages)):
            with tw.warp_scope() as i:
                query, key = (tw.load(x.tile(own, (i, 0)), like=tw.accumulator(own)) for x in tiles[:2])
                exponents = Exponents(tiles[2].tile(own, (i, 0)), dtype)
                scores.add_level(query, key, runs.are_parted(0))
                for level in LEVELS:
                    decay = exponents.decay_over(runs.to_cut(level))
                    keys = (key * decay).astype(dtype)
                    scores.add_level(query * decay, keys, runs.are_parted(level))
                    if overlaps:
                        overlaps.add_level(keys, keys, runs.are_parted(level))
                reach = exponents.decay_over(runs.from_start())
                query, reader, writer = query * reach, key * reach, key * exponents.decay_over(runs.to_end())
            tw.sync()
            with tw.warp_scope() as i:
                tw.store(writers.tile(own, (i, 0)), writer.astype(dtype))
                tw.store(across.tile((1, depth), (i, 0)), exponents.across)
            tw.sync()
            whole: Any = prod(tw.load(across.tile((1, depth), (j, 0))) for j in range(blocks))
            tw.store(faded.across[place.slot].tile((1, depth), (0, part)), whole)
            with tw.warp_scope() as i:
                for j in reversed(range(blocks)):
                    decay = tw.load(across.tile((1, depth), (j, 0)), like=query)
                    if j > 0 and j > i:
                        writer *= decay
                    if j < blocks - 1 and j < i:
                        for pairs, rows in (scores, query), (overlaps, reader):
                            if pairs:
                                tw.mma(pairs.earlier[j], rows.astype(dtype), writers.tile(own, (j, 0)).T)
                        query, reader = query * decay, reader * decay
                for result, tile in (faded.query, query), (faded.reader, reader), (faded.writer, writer):
                    if result:
                        tw.store(result.tile(own, (*place.slot, i, part)), tile.astype(dtype), once=True)
        assert faded.weights
        with tw.warp_scope() as i:
            weights = tw.tril(scores.joined(i), i * BLOCK)
            if beta and faded.beta:
                betas = place.sequence.of(beta, head)
                of_columns = tw.load(betas.tile(n, place.chunk), like=weights).astype(tw.float32)
                of_rows = tw.load(betas.tile(BLOCK, place.chunk * blocks + i), like=weights.T).astype(tw.float32)
                tw.store(faded.beta[place.slot][0].tile(BLOCK, i), of_rows)
                weights = weights if reverse_inverse else weights * of_columns
            tw.store(faded.weights.tile((BLOCK, n), (*place.slot, i, 0)), weights.astype(dtype), once=True)
        for result, is_reverse in (faded.inverse, False), (reverse_inverse, True):
            if result and inverse and overlaps:
                with tw.warp_scope() as i:
                    inverse.set_coupling(overlaps.joined(i) * -(of_rows[:, None] if is_reverse else of_columns), i)
                tw.sync()
                inverse.find()
                tw.sync()
                tw.copy(place.scratch(result, (n, n), 0), inverse.result)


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
