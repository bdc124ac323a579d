"""A tile of queries whose keys and values lie in pages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.kernels.attention.query_tiles import QueryTile
from tilewright.kernels.common.types import Index

_CLEANED_ROWS = 16  # at a time


class Paging(NamedTuple):
    size: int  # of a page
    run: int | None  # the slots that TMA takes at a time; with none, rows are gathered one by one
    shares_values: bool  # they are the keys' first columns, as in MLA
    is_read_once: bool  # so L2 may give the keys up first, and keep the tables, the parts and the code


@dataclass(frozen=True)
class PagedTile(QueryTile):
    """`k` and `v` are `[pages, slots, size]`, and `table` has the sequence's pages."""

    table: tw.Tensor
    paging: Paging

    @property
    def used(self) -> tuple[Index, Index]:
        """The keys that some query of the sequence sees. The other slots and pages may hold anything."""
        scoring, left = self.scoring, self.scoring.rules.left
        return 0 if left is None else tw.maximum(scoring.shift - left, 0), scoring.keys.length

    @property
    def entries(self) -> tuple[Index, Index]:
        """Those of the table that this tile reads."""
        (first, stop), n = self.used, self.tiling.n
        first, stop = tw.maximum(first, self.key_tile(0) * n), tw.minimum(stop, self.key_tile(self.steps) * n)
        return first // self.paging.size, tw.where(first < stop, tw.cdiv(stop, self.paging.size), 0)

    def _rows_at(self, cache: tw.Tensor, columns: int, step: tw.Value) -> Any:
        (size, run), n, (first, stop) = self.paging[:2], self.tiling.n, self.used
        start = self.key_tile(step) * n
        if run is None:
            return cache[self.table].flatten(size)[first:stop].tile((n, columns), at=(start - first, 0))
        runs = []
        for number in range(n // run):
            key = tw.maximum(start + number * run, 0)
            page = self.table[tw.minimum(key // size, self.table.shape[0] - 1)]
            is_used = (key + run > first) & (key < stop) & (page >= 0) & (page < cache.shape[0])
            # Past the first page's end there are zeros.
            place = tw.where(is_used, page, 0), tw.where(is_used, key % size, size) // run, 0
            runs.append(cache.tile((run, columns), place, evict="first" if self.paging.is_read_once else None))
        return tw.concatenate(runs)

    def keys_at(self, step: tw.Value) -> Any:
        return self._rows_at(self.k, self.tiling.depth, step)

    def values_at(self, step: tw.Value) -> Any:
        return self._rows_at(self.v, self.tiling.width, step)

    def stage_at(self, step: tw.Value) -> tuple[Any, ...]:
        return (self.keys_at(step),) if self.paging.shares_values else (self.keys_at(step), self.values_at(step))

    def operands(self, stage: tuple[tw.SharedTile, ...], step: Index) -> tuple[tw.SharedTile, tw.SharedTile]:
        return stage[0], self.cleaned(stage[-1][:, : self.tiling.width], step)

    def cleaned(self, values: tw.SharedTile, step: Index) -> tw.SharedTile:
        """TMA brings whole runs, unused slots and all."""
        if self.paging.run is None:
            return values
        n, width = values.shape
        first, stop = (edge - self.key_tile(step) * n for edge in self.used)
        if first > 0 or stop < n:
            for top in tw.loop(0, n, _CLEANED_ROWS):
                if top < first or top + _CLEANED_ROWS > stop:
                    part = values.tile((_CLEANED_ROWS, width), (top // _CLEANED_ROWS, 0))
                    words = tw.load(part).view(tw.uint32)
                    row = top + tw.indices(words)[0]
                    tw.store(part, tw.where((row >= first) & (row < stop), words, 0).view(part.dtype))
            tw.sync()
        return values
