"""Paged attention's tiles, by how many rows a sequence has for each key head."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.kernels.attention.configs import Forward, fits_shared, forward_configs, padded_size, relays_weights
from tilewright.kernels.attention.query_tiles import Tiling
from tilewright.targets import Feature, Target

LARGEST_KEY, LARGEST_VALUE = 576, 512
DECODING_ROWS, SOME_ROWS, MANY_ROWS = ROWS = 16, 64, 128
_SIZES = 64, 96, 128, 192, 256, 384, 512, 576
_STAGE_BYTES = 36 * 1024  # when decoding: a few such stages, in two blocks, keep enough loads in flight
_MOST_SUMS = 128  # in a thread
_SCRATCH_BYTES = 2048  # for reductions


class Problem(NamedTuple):
    depth: int
    width: int
    dtype: DType
    cache_dtype: DType
    shares_values: bool
    is_plain: bool  # no function of the scores takes registers

    @property
    def is_fp8(self) -> bool:
        """Widening such a cache takes registers, or shared memory in each role."""
        return self.cache_dtype is not self.dtype

    def slot_bytes(self, width: int) -> int:
        return self.cache_dtype.size * (self.depth + (0 if self.shares_values else width))


@cache
def paged_config(target: Target, problem: Problem, rows: int) -> Forward:
    """If its width is less than the values', they take several launches, and are not shared with the keys."""
    depth, width = (padded_size(size, _SIZES) for size in problem[:2])
    problem = problem._replace(depth=depth, width=width)
    if rows > DECODING_ROWS and not problem.is_fp8 and depth <= 256 >= width and not problem.shares_values:
        usual = forward_configs(target, depth, width, problem.dtype, is_plain=problem.is_plain, is_masked=False)
        # Cleaning a page's unused slots syncs the block, which a turn cannot.
        for each in usual:
            if not each.tiling.ping_pong and each.tiling.m <= rows and _fits(target, problem, each):
                # Keeping track of a share takes the registers that would hold the queries.
                return each._replace(tiling=each.tiling._replace(holds_queries=False))
    return next(each for each in _candidates(target, problem, rows) if _fits(target, problem, each))


def _candidates(target: Target, problem: Problem, rows: int) -> Iterator[Forward]:
    """The best first."""
    is_asynchronous = target.has(Feature.WGMMA) or target.has(Feature.TCGEN05)
    most_rows = min(rows, MANY_ROWS if is_asynchronous and problem.width <= 128 else SOME_ROWS)
    if target.has(Feature.TCGEN05) and problem.width > 256 and problem.is_fp8:
        most_rows = min(most_rows, 32)  # beside an MMA warp, more would leave too few registers to widen the keys
    for width in dict.fromkeys((problem.width, min(problem.width, 128))):
        for m in (m for m in (128, 64, 32, 16) if m <= most_rows):
            yield from _with_sides(target, problem, m, width)
        problem = problem._replace(shares_values=False)


def _with_sides(target: Target, problem: Problem, m: int, width: int) -> Iterator[Forward]:
    if m == DECODING_ROWS and width == LARGEST_VALUE and target.has(Feature.TMA):  # half as many parts to merge
        yield Forward(Tiling(m, 64, problem.depth, width, 2, warps=(1, 8)), 8)
    stagings = [(3, 2), (2, 2), (3, 1), (2, 1)] if target.has(Feature.CP_ASYNC) else [(2, 2), (1, 2), (2, 1)]
    # The producer can then load the next tile's queries, and the keys behind them, before this tile ends.
    holds_queries = m == DECODING_ROWS and problem.depth <= 128 and target.has(Feature.TMA)
    if target.has(Feature.TMA) and not problem.is_fp8:
        stagings.insert(0, (2, 3))
    sides = (64, 32, 16) if problem.depth >= 128 else (128, 64, 32, 16)
    for depths, n in product((stagings if m == DECODING_ROWS else [(2, 1)], [(1, 1)]), sides):
        if across := _warps_across(target, problem, (m, n), width):
            has_one_scorer = across > 1 and m == SOME_ROWS and target.has(Feature.WGMMA) and not problem.is_fp8
            for stages, blocks in depths:
                tiling = Tiling(m, n, problem.depth, width, stages, warps=(m // 16, across))
                yield Forward(
                    tiling._replace(holds_queries=holds_queries, has_one_scorer=has_one_scorer),
                    m // 16 * across,
                    blocks,
                )


def _warps_across(target: Target, problem: Problem, shape: tuple[int, int], width: int) -> int | None:
    """None if scores of that shape do not suit."""
    (m, n), least_share = shape, 8 if target.has(Feature.MMA_TURING) else 16  # of a warp's columns
    if m == DECODING_ROWS:
        across = next(w for w in (4, 2, 1) if n % (w * least_share) == width % (w * least_share) == 0)
        suits = n == 16 or n * problem.slot_bytes(width) <= _STAGE_BYTES
    else:
        across = 1 if width <= 256 else 2
        suits = across * least_share <= n <= 64
    return across if suits and width // (2 * across) <= _MOST_SUMS else None


def _fits(target: Target, problem: Problem, config: Forward) -> bool:
    m, n, depth, width, stages = config.tiling[:5]
    problem = problem._replace(shares_values=problem.shares_values and width == problem.width)
    relays = config.warps > m // 16 or relays_weights(target, problem.dtype)
    is_widened = problem.is_fp8 and m > DECODING_ROWS
    size = stages * n * problem.slot_bytes(width) + 2 * (
        m * depth + relays * m * n + is_widened * n * max(depth, width)
    )
    return fits_shared(target, size + _SCRATCH_BYTES, config.blocks_per_sm)
