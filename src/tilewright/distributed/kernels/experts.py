"""The kernels that take tokens to their experts' ranks, and the results back."""

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.gemm.tile_scheduler import in_bands
from tilewright.kernels.grouped_gemm.kernel import GroupedGemm
from tilewright.kernels.grouped_gemm.products import DenseProduct, Operands
from tilewright.kernels.grouped_gemm.row_tiles import RowTiles
from tilewright.kernels.moe.epilogue import Activated
from tilewright.kernels.moe.sorting import check_expert

WARPS = 8
_RUN_BYTES = 2048  # that a warp has in flight


def _copy_row(destination: tw.Tensor, source: tw.Tensor) -> None:
    run = _RUN_BYTES // source.dtype.size
    with tw.warp_scope():
        for j in range(source.grid(run)[0]):
            tw.store(destination.tile(run, j), tw.load(source.tile(run, j)))


def _own_tokens(count: Index) -> range:
    """This warp's. A block has the same ones on every rank, and so waits only for its own number there."""
    return range(tw.block_index() * tw.warp_count() + tw.warp_index(), count, tw.block_count() * tw.warp_count())


def _on_rank(expert: tw.Value, rank: Index, each: tw.Value) -> tw.Value:
    """Its number among that rank's experts, or -1."""
    number = expert - rank * each
    return tw.where((number >= 0) & (number < each), number, -1).astype(tw.int32)


@tw.kernel(warps=WARPS)
def renumber(experts: tw.Tensor, rank: tw.Value, ranks: tw.Value, each: tw.Value, out: tw.Tensor) -> None:
    for i in tw.tasks(tw.cdiv(experts.shape[0], WARPS)):
        if (token := i * WARPS + tw.warp_index()) < experts.shape[0]:
            for choice in range(tw.lane_index(), experts.shape[1], 32):
                check_expert(expert := experts[token, choice], ranks * each)
                out[token, choice] = _on_rank(expert, rank, each)


@tw.kernel(warps=WARPS)
def publish(
    signals: tw.Tensor, key: tw.Value, x: tw.Tensor, experts: tw.Tensor, each: tw.Value, outbox: tw.Tensor,
    chosen: tw.Tensor, rows: tw.Tensor,
) -> None:  # fmt: skip
    """Puts `x` where the others can fetch it, and tells each rank in its `chosen` which of its experts are wanted.

    `rows` says where each choice's result will lie in the inbox, or is -1.
    """
    meeting, (tokens, top), ranks = tw.meet(signals, key), experts.shape, signals.rank_count
    for token in _own_tokens(tokens):
        _copy_row(outbox[token], x[token])
        for choice in range(tw.lane_index(), top, 32):
            check_expert(expert := experts[token, choice], ranks * each)
            rows[token, choice] = tw.where((expert >= 0) & (expert < ranks * each), token * top + choice, -1)
            for rank in range(ranks):
                chosen.on_rank(rank)[signals.own_rank * tokens + token, choice] = _on_rank(expert, rank, each)
    meeting.barrier(tw.block_index())


@tw.kernel(warps=WARPS)
def dispatch_and_multiply(
    tiles: RowTiles, tokens: tw.Tensor, outbox: tw.Tensor, operands: Operands, results: Activated,
    *, gemm: GroupedGemm, fetchers: int,
) -> None:  # fmt: skip
    """The first blocks fetch the rows from their tokens' ranks, in the order that the others multiply them.

    They go to `operands.a`. `tokens` counts through all ranks' tokens.
    """
    assert isinstance(gemm.product, DenseProduct)
    (height, width), fetched, used = gemm.shape, operands.a, tiles.bounds[tiles.bounds.shape[0] - 1]
    arrived, bands = tw.counter(count=tw.cdiv(fetched.shape[0], height)), tw.cdiv(used, height)
    if tw.block_index() < fetchers:
        for band in range(tw.block_index(), bands, fetchers):
            for row in range(band * height + tw.warp_index(), tw.minimum((band + 1) * height, used), tw.warp_count()):
                rank, token = divmod(tokens[row], outbox.shape[0])
                _copy_row(fetched[row], outbox.on_rank(rank)[token])
            arrived[band].signal()
    count, columns = tw.maximum(tiles.listed[0], 0), tw.maximum(tw.cdiv(results.hidden.shape[1], width // 2), 0)
    for number in tw.tasks(count * columns, first_block=fetchers):
        tile, column = in_bands(number, count, columns, gemm.band)
        rows = tiles.rows(tile)

        def await_rows(first: tw.Value = rows.first) -> None:
            for row in (first, first + height - 1):
                arrived[tw.minimum(row // height, bands - 1)].wait()

        gemm.epilogue.store(results, rows, column, gemm.product.multiply(operands, rows, column, await_rows))


@tw.kernel(warps=WARPS)
def send_back(signals: tw.Tensor, key: tw.Value, outputs: tw.Tensor, rows: tw.Tensor, inbox: tw.Tensor) -> None:
    """Each of the experts' outputs goes to its token's rank. `rows` is `[ranks, tokens, top]`."""
    meeting, (_, tokens, top) = tw.meet(signals, key), rows.shape
    for token in _own_tokens(tokens):
        for hop in tw.loop(signals.rank_count):
            rank = (signals.own_rank + hop) % signals.rank_count
            for choice in range(top):
                if (row := rows[rank, token, choice]) >= 0:
                    _copy_row(inbox.on_rank(rank)[token * top + choice], outputs[row])
    meeting.barrier(tw.block_index())
