"""What the stages of one step have in common, and how one waits for another."""

from enum import IntEnum

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder.arguments import Model, ModelShape, Request
from tilewright.kernels.decoder.configs import MOST_SEQUENCES, ROWS, WARPS, Config

OUT = MOST_SEQUENCES, ROWS  # a tile of a product
_SPACING = 32  # a cache line for each counter, so that polling one does not hold up the signals to another


class Done(IntEnum):
    """What each counter counts. They go on from layer to layer, so none is ever reset."""

    RESIDUAL = 0  # tiles of it that have been written
    QKV = 1  # tiles
    ATTENTION = 2  # key heads of all sequences
    GATED = 3  # tiles
    LOGITS = 4  # tiles
    SUMMARY = 5  # parts of all sequences


Count = tuple[Done, Index]  # a counter, and a value for it to reach


class Step:
    """Unless it `is_fused`, each stage is a launch. Those wait for each other, so there are no counters."""

    def __init__(
        self, model: Model, request: Request, number: tw.Value, shape: ModelShape, config: Config, *, is_fused: bool
    ) -> None:
        self.model, self.request, self.number, self.shape, self.config = model, request, number, shape, config
        self.batch, self.warp = request.residual.shape[0], tw.warp_index()  # in the block, whatever scope asks
        self.ring = tw.shared_ring(config.ring_stages, config.stage_bytes, in_flight=config.in_flight)
        self.shares = [tw.shared(OUT, tw.float32, count=WARPS) for _ in range(2)]  # each warp's, of a tile's sums
        self._counters = tw.counter(count=len(Done) * _SPACING) if is_fused else None

    def signal(self, what: Done, amount: Index = 1) -> None:
        if self._counters is not None:
            self._counters[what * _SPACING].signal(amount)

    def wait(self, what: Done, count: Index) -> None:
        if self._counters is not None:
            with tw.role(0):  # one warp polls for the block
                self._counters[what * _SPACING].wait(count)
            tw.sync()
