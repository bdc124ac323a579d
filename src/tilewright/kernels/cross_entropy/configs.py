"""The tiles of the loss's products, and how it divides the tokens and the vocabulary."""

from tilewright.kernels.gemm.long_epilogues import ping_pong
from tilewright.language.core.elementwise import cdiv

LOGITS_TILE = ping_pong(128, 192, (2, 1))
SMOOTHED_LOGITS_TILE = ping_pong(128, 128, (2, 1))  # label smoothing needs more registers
WEIGHT_GRADIENT_TILE = ping_pong(192, 128, (1, 2), transposed=True)

CHUNK_UNIT = 256  # the rows of a cluster's tiles
# Each chunk reads and writes the weight's float32 sums. With fewer tokens, the memory would not keep up with the MMAs.
LEAST_CHUNK = 1792
BAND_UNIT = 768


def chunks(tokens: int, hidden: int) -> list[tuple[int, int]]:
    """The last two share what is left. A wide model's logits take a little less memory than its weight does."""
    longest = max(LEAST_CHUNK, (hidden // CHUNK_UNIT - 1) * CHUNK_UNIT)
    starts = list(range(0, tokens, longest))
    if len(starts) > 1:
        starts[-1] = starts[-2] + cdiv(tokens - starts[-2], 2 * CHUNK_UNIT) * CHUNK_UNIT
    return list(zip(starts, [*starts[1:], tokens], strict=False))


def rows_rounded_early(vocabulary: int) -> int:
    """Of a bfloat16 weight's sums. The backward pass would otherwise need more memory than the forward one.

    They start at a whole unit, or TMA could not load their logits.
    """
    quarter = vocabulary // (4 * BAND_UNIT) * BAND_UNIT
    return quarter and quarter + vocabulary % BAND_UNIT
