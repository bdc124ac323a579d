"""The product with packed weights. Its tile scheduler, split-K and epilogue are the GEMM's."""

import tilewright as tw
from tilewright.kernels.gemm.cluster_split import ClusterSplit, Task
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs
from tilewright.kernels.gemm.split_k import Work
from tilewright.kernels.gemm.tile_scheduler import Schedule, in_bands
from tilewright.kernels.quantized_gemm.formats import Weights
from tilewright.kernels.quantized_gemm.main_loop import Columns, MainLoop


def _in_low_bands(number: tw.Value, rows: tw.Value, columns: tw.Value) -> tuple[tw.Value, tw.Value]:
    """A row of activations has up to four times the bytes of a row of weights, so a wave should have fewer of them."""
    return in_bands(number, rows, columns, 4)


SCHEDULE = Schedule(_in_low_bands)


def scaled(sums: tw.Value, factors: tw.Value, over_gain: tw.Value, bias: tw.Value | None = None) -> tw.Value:
    """The FMA is spelt out, so that every kernel rounds alike."""
    return sums * (factors * over_gain) if bias is None else tw.fma(sums, factors * over_gain, bias)


@tw.kernel
def quantized_gemm(
    x: tw.Tensor,
    weights: Weights,
    out: tw.Tensor,
    inputs: Inputs,
    work: Work,
    serial_splits: tw.Value | None = None,
    *,
    loop: MainLoop,
    epilogue: Epilogue,
    in_cluster: ClusterSplit = ClusterSplit(),
    prefetched: int = 0,
) -> None:
    """With `serial_splits`, a task takes that many splits in turn, and so gives the bits that split-K would."""
    tile, whole = (loop.m, loop.n), x.shape[1]

    def columns_of(task: Task) -> Columns:
        share = work.share(task, in_cluster)
        return Columns.of_split(whole, share.first, share.splits)

    if prefetched:
        task = work.first_task()
        loop.prefetch(weights, work.place(SCHEDULE, out, tile, task, in_cluster), columns_of(task), prefetched)
        tw.wait_for_previous_kernel()
    for task in tw.tasks(work.tasks()):
        place = work.place(SCHEDULE, out, tile, task, in_cluster)
        if serial_splits is None:
            total = loop.product(x, weights, place, columns_of(task))
        else:
            total = loop.accumulator()
            for split in range(serial_splits):
                total += loop.product(x, weights, place, Columns.of_split(whole, split, serial_splits))
        if work.partial_sums:
            work.store_partial_sum(task, total)
        elif in_cluster.splits > 1:
            in_cluster.add_and_store(out, place, total, inputs, epilogue, task, work.is_blocks_last(task))
        else:
            epilogue.store(out, place, total, inputs)
