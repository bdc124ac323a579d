"""Writes new keys and values into their pages. On the way it turns the keys, and the queries, by their positions."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.fp8 import Scales
from tilewright.kernels.common.types import Index
from tilewright.kernels.paged_attention.requests import Requests
from tilewright.kernels.rows.rotary_kernels import Parts, load_pairs, turned
from tilewright.layouts import ThreadLayout

_TILE = 4, 64  # heads and columns, for a warp


class Move(NamedTuple):
    """From `[tokens, heads, size]` to the same, or to a cache. Where nothing turns, both have only a `rest`."""

    source: Parts
    destination: Parts

    @property
    def heads(self) -> tw.Value:
        return (self.source.first or self.source.rest).shape[1]  # type: ignore[union-attr]

    def run(self, token: Index, band: Index, place: tuple[Index, ...], angles: list[tw.Tensor], scale: Any) -> None:
        """`angles` are the position's rows of the tables, and `place` the destination's leading indices."""
        layout, (source, destination) = ThreadLayout.spread(_TILE, 1), self

        def store(part: tw.Tensor, column: Index, values: tw.Value) -> None:
            tw.store(part.tile(_TILE, (*place, band, column)), (values / divisor(values)).astype(part.dtype))

        def divisor(like: tw.Value) -> Any:
            if not isinstance(scale, tw.Tensor):
                return scale
            return tw.load(scale.T.tile((_TILE[0], 1), (band, 0)), like=like, fill=1)

        if source.first:
            for column in range(source.first.grid(*_TILE)[2]):
                a, b = load_pairs(source, (token, band, column), layout)
                cos, sin = [tw.load(x.tile((1, a.shape[1]), (0, column)), like=a).astype(a.dtype) for x in angles]
                for part, values in turned(destination, a, b, cos, sin):
                    store(part, column, values)
        if source.rest and destination.rest:
            for column in range(source.rest.grid(*_TILE)[2]):
                values = tw.load(source.rest.tile(_TILE, (token, band, column)), like=layout)
                store(destination.rest, column, values.astype(tw.float32))


@tw.kernel(warps=4, blocks_per_sm=8)
def append_tokens(
    k: Move,
    v: Move,
    q: Move | None,
    tables: tuple[tw.Tensor, ...],
    requests: Requests,
    scales: Scales | None,
    pages: tw.Value,
    page_size: tw.Value,
) -> None:
    """A warp takes a few heads of one token's keys, values or queries."""
    requests.check_offsets()
    bands = tw.cdiv(k.heads, _TILE[0])
    with tw.warp_scope():
        counts = requests.tokens, 2 * bands + (tw.cdiv(q.heads, _TILE[0]) if q else 0)
        for token, band in tw.tasks(counts, band=1, among="groups"):
            sequence, index = requests.sequence_of(token)
            length, count = requests.keys(sequence).length, requests.queries(sequence).length
            tw.check(
                (length == 0) | (length >= count),
                "Sequence",
                sequence,
                "has",
                count,
                "new tokens, which `key_lengths` must count, and it has",
                length,
            )
            position = length - count + index
            is_real = (position >= 0) & (position < length)
            angles = [x[tw.maximum(position, 0) : (position + 1) * is_real] for x in tables]
            if tables:
                rows = tables[0].shape[0]
                tw.check(position < rows, "A token has position", position, "and `cos` has", rows, "rows")
            if band >= 2 * bands:
                if q:
                    q.run(token, band - 2 * bands, (token,), angles, 1)
            elif is_real:
                entry, slot = divmod(position, page_size)
                requests.check_page(sequence, entry, pages)
                page = requests.pages(sequence)[entry]
                if 0 <= page < pages:
                    if band < bands:
                        k.run(token, band, (page, slot), angles, scales.k if scales else 1)
                    else:
                        v.run(token, band - bands, (page, slot), angles, scales.v if scales else 1)
