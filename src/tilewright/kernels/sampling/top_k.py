"""The k-th greatest logit of a row, by radix selection.

At least k logits reach the k-th greatest of the cells' tops. So that is found first, with no load, and then only about
k cells are read.
"""

from collections.abc import Callable

import tilewright as tw
from tilewright.kernels.sampling.cells import Cells, block_layout
from tilewright.kernels.sampling.ordering import from_key, key_of

Counter = Callable[[tw.Value], None]
_ZERO_BITS = {tw.float32: 0, tw.float16: 13, tw.bfloat16: 16}  # at the end of a key


class _Selection:
    def __init__(self, cells: Cells, k: tw.Value) -> None:
        self.k, self.top, self.zero_bits = k, cells.top, _ZERO_BITS[cells.logits.dtype]
        self.bins = tw.shared(32 * cells.config.warps * cells.config.bins_per_thread, tw.int32)
        self.found = tw.shared(3, tw.int32)

    def floor(self, show: Callable[[Counter], None], floor: tw.Value, spare: tw.Value | int) -> tw.Value:
        """Raises `floor` until k values reach it, and at most `spare` more besides ties. If fewer do, it stays.

        `show` passes all the values to the function that it is given. Each round narrows the range to one bin.
        """
        low, high, wanted = key_of(floor), key_of(self.top), self.k
        while low < high:
            span = high - low
            shift = tw.maximum(span.bit_length() - (self.bins.shape[0] - 1).bit_length(), 0).astype(tw.uint32)

            def count(values: tw.Value) -> None:
                depth = high - key_of(values)  # a NaN's is past the span, as is that of any value out of range
                place = tw.where(depth <= span, (depth >> shift).astype(tw.int32), -1)
                tw.atomic_add(self.bins, place, 1, order="relaxed", scope="block")

            tw.store(self.bins, 0)
            tw.sync()
            show(count)
            tw.sync()
            place, before, reached = self._bin_that_reaches(wanted)
            start = place.astype(tw.uint32) << shift
            low = high - tw.minimum(((place + 1).astype(tw.uint32) << shift) - 1, span)
            if reached - wanted <= spare or shift <= self.zero_bits:
                break
            high, wanted = high - start, wanted - before
        return from_key(low)

    def _bin_that_reaches(self, wanted: tw.Value) -> list[tw.Value]:
        """Or else the last: its place, and the counts without it and with it."""
        counts = tw.load(self.bins, like=block_layout(self.bins.shape[0]))
        (place,), reached = tw.indices(counts), tw.cumsum(counts, 0)
        is_it = (reached - counts < wanted) & ((reached >= wanted) | (place == self.bins.shape[0] - 1))
        for i, values in enumerate((place, reached - counts, reached)):
            self.found[tw.where(is_it, i, -1)] = values
        tw.sync()
        return [self.found[i] for i in range(3)]


def top_k_floor(cells: Cells, k: tw.Value, floor: tw.Value) -> tw.Value:
    """Of the logits that reach `floor`, the `k` greatest reach the result, and those that tie with them."""
    selection = _Selection(cells, k)
    floor = selection.floor(lambda count: count(cells.tops), floor, spare=k // 4 + cells.config.warps)
    listed = cells.list_cells(cells.tops >= floor)

    def show_logits(count: Counter) -> None:
        with tw.warp_scope() as warp:
            for step in cells.own_steps(listed, warp, cells.config.warps):
                own = cells.cells_of(step, listed)
                for offset in cells.offsets(own[0]):
                    count(cells.load_each(own, offset))

    return selection.floor(show_logits, floor, spare=0)
