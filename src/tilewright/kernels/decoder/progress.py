"""What the stages of one step have in common, and how one waits for another."""

from dataclasses import dataclass
from enum import IntEnum

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder.arguments import Model, ModelShape, Request
from tilewright.kernels.decoder.configs import Config

_SPACING = 32  # a cache line for each counter, so that polling one does not hold up the signals to another


class Done(IntEnum):
    """What each counter counts. They go on from layer to layer, so none is ever reset."""

    RESIDUAL = 0  # tiles of it that have been written
    ATTENTION = 1  # key heads of all sequences
    GATED = 2  # tiles
    LOGITS = 3  # tiles
    SUMMARY = 4  # parts of all sequences
    QKV = 5  # tiles, in a counter for each key head from here on


@dataclass(frozen=True)
class Step:
    model: Model
    request: Request
    number: tw.Value
    shape: ModelShape
    config: Config
    ring: tw.SharedRing
    counters: tw.Counters | None  # none if each stage is a launch, since launches wait for each other

    @staticmethod
    def new_counters(shape: ModelShape) -> tw.Counters:
        return tw.counter(count=(Done.QKV + shape.key_heads) * _SPACING)

    @property
    def batch(self) -> tw.Value:
        return self.request.starts.shape[0]

    def signal(self, what: Index, amount: Index = 1) -> None:
        if self.counters is not None:
            self.counters[what * _SPACING].signal(amount)

    def wait(self, what: Index, count: Index) -> None:
        if self.counters is not None:
            with tw.role(0):  # one warp polls for the block
                self.counters[what * _SPACING].wait(count)
            tw.sync()
