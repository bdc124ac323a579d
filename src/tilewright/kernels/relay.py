"""What a few blocks of a kernel pass on to another rank, while the rest compute."""

from math import prod
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.collectives import place_of


class Move(NamedTuple):
    """The receiver's `to` becomes the sum of the first `used` of the terms. With none, it is left alone."""

    to: tw.Tensor
    terms: tuple[tw.Tensor, ...]
    used: tw.Value


class Relay(NamedTuple):
    """It needs no signal: the receiver reads in a later launch, and meets this rank first."""

    signals: tw.Tensor
    key: tw.Value
    receiver: tw.Value
    moves: tuple[Move, ...]

    def run(self, senders: tw.Value | int) -> None:
        tw.meet(self.signals, self.key)
        shape = 32 * tw.warp_count(), 64
        for to, (first, *others), used in self.moves:
            counts = to.grid(*shape)
            tiles = tw.where((used > 0) & (tw.block_index() < senders), prod(counts), 0)
            for number in range(tw.block_index(), tiles, senders):
                place = place_of(number, counts)
                total = tw.load(first.tile(shape, place)).astype(to.dtype)
                for position, term in enumerate(others, 1):
                    if position < used:
                        total += tw.load(term.tile(shape, place), like=total)
                tw.store(to.on_rank(self.receiver).tile(shape, place), total)


@tw.kernel(warps=8)
def relay_alone(relay: Relay) -> None:
    relay.run(tw.block_count())
