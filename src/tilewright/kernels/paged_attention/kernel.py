"""Attention over pages. The heads that share a key head are rows of one tile, which reads their keys once."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.attention.block_lists import Visits
from tilewright.kernels.attention.forward import attend, attend_overlapped
from tilewright.kernels.attention.fp8 import Scales
from tilewright.kernels.attention.online_softmax import OnlineSoftmax
from tilewright.kernels.attention.query_tiles import Tiling
from tilewright.kernels.attention.scores import Rules, ScoreFunction, Scoring
from tilewright.kernels.attention.varlen import Span
from tilewright.kernels.common.types import Index
from tilewright.kernels.paged_attention.merge import Cut, Parts, Results
from tilewright.kernels.paged_attention.pages import PagedTile, Paging
from tilewright.kernels.paged_attention.requests import Requests
from tilewright.kernels.paged_attention.stream_k import WorkList, steps_before, units_for
from tilewright.kernels.paged_attention.wide_values import attend_with_one_scorer, coalesced


class _Tile(NamedTuple):
    queries: Span
    keys: Span
    number: Index  # in its sequence
    visits: Visits
    units: tw.Value
    rows: Index  # that are left of the sequence


@tw.kernel
def paged_attention(
    q: tw.Tensor,
    k: tw.Tensor,
    v: tw.Tensor,
    results: Results,
    parts: Parts | None,
    requests: Requests,
    rules: Rules,
    scales: Scales | None,
    shares: tw.Value,
    *,
    tiling: Tiling,
    paging: Paging,
    function: ScoreFunction | None = None,
) -> None:
    """`q` is `[tokens, heads, group, size]`, and the caches `[pages, slots, key heads, size]`.

    Without `parts` no tile is cut: each belongs to the share in which it starts.
    """
    m, (heads, group) = tiling.m, q.shape[1:3]
    main_loop = attend_with_one_scorer if tiling.has_one_scorer else attend_overlapped if tiling.overlaps else attend
    requests.check_offsets()

    def tile_at(number: Index) -> _Tile:
        sequence, i = requests.find(number, group, m)
        queries, keys = requests.queries(sequence, group), requests.keys(sequence)
        visits, rows = (
            Scoring(rules, None, queries, keys, 0, True).key_tiles(i * m, tiling[:2]),
            queries.length * group - i * m,
        )
        return _Tile(queries, keys, i, visits, units_for(visits.steps, rows > 0), rows)

    work = WorkList.of(lambda number: tile_at(number).units, requests.tiles(group, m), heads)
    units = work.share(shares, m)
    for share in tw.tasks(shares):
        cursor, cut = work.cursor(share * units, units), Cut.none()
        while cursor.left > 0:
            own, head, done = tile_at(cursor.tile), cursor.head, cursor.done
            stop = tw.minimum(done + cursor.left, own.units).astype(tw.int32) if parts else own.units
            if own.rows > 0 and (parts is not None or done == 0):
                key_head, skipped = head // (heads // k.shape[2]), steps_before(done)
                scale, gain = scales.of(0, head, key_head, rules.scale) if scales else (rules.scale, 1)
                scoring = Scoring(rules._replace(scale=scale), function, own.queries, own.keys, head, True)
                visits = Visits(own.visits.first + skipped, steps_before(stop) - skipped)
                caches, table = (k[:, :, key_head], v[:, :, key_head]), requests.pages(own.queries.sequence)
                tile = PagedTile(q, *caches, scoring, tiling, own.number, visits, table, paging)
                first, last = tile.entries
                for entry in range(first + tw.thread_index(), last, 32 * tw.warp_count()):
                    requests.check_page(own.queries.sequence, entry, k.shape[0])

                total, softmax = tw.accumulator((m, tiling.width), warps=tiling.warps), OnlineSoftmax()
                if tile.steps > 0:
                    softmax = main_loop(total, tile)
                if rules.sinks:
                    softmax, shrunk = tile.with_sink(softmax, total, done == 0)
                    gain *= shrunk

                if parts and (done > 0 or stop < own.units):
                    parts.store(share, done > 0, own.rows, total * gain, softmax, scoring.exponent)
                    if done > 0:
                        before, after = (tw.cdiv(rest, units).astype(tw.int32) for rest in (done, own.units - stop))
                        cut = Cut.of(head, own.queries, own.number * m, share - before, before + after)
                else:
                    out = total * (gain * softmax.gain())
                    out = coalesced(out.astype(results.out.dtype)) if tiling.has_one_scorer else out
                    results.store(own.queries, head, (own.number, 0), out, softmax, scoring.exponent)
            cursor = cursor.after(own.units, work.tiles)
        if parts:
            parts.note(share, cut)
