"""Happens-before: what each warp knows of every actor's past.

Time is one counter for the whole launch. An actor is a warp, one of a warp's asynchronous units, or the TMA loads
that signal one barrier. Knowing time `t` of an actor means that everything it did up to `t` comes before now.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from tilewright.isa.machine import Array


class Kind(IntEnum):
    """The actors that each warp has."""

    WARP = 0
    CP_ASYNC = 1
    WGMMA = 2
    TMA_STORE_READ = 3
    TMA_STORE_WRITE = 4
    TCGEN05 = 5  # its MMAs and copies
    TENSOR_LOAD = 6
    TENSOR_STORE = 7
    TMA_LOAD = 8  # not a warp's: there is one for each barrier


# The rows of a clock: what has happened, and what of that a fence has since passed on. A proxy fence passes
# it on to TMA and wgmma, and a device fence to other blocks.
HAPPENED, FENCED_SHARED, FENCED_GLOBAL, FENCED_DEVICE = range(4)


@dataclass
class Knowledge:
    cluster: int
    own: Array  # [row, actor], for the actors of that cluster
    foreign: dict[int, Array] = field(default_factory=dict)  # by cluster: what has happened there

    @classmethod
    def nothing(cls, cluster: int, actors: int) -> Knowledge:
        return cls(cluster, np.zeros((4, actors), np.int64))

    def copy(self) -> Knowledge:
        return Knowledge(self.cluster, self.own.copy(), dict(self.foreign))

    def fenced(self) -> Knowledge:
        """What an atomic passes on to other blocks."""
        known = Knowledge(self.cluster, np.zeros_like(self.own), self.foreign)
        known.own[HAPPENED] = self.own[FENCED_DEVICE]
        return known

    def learn(self, other: Knowledge) -> None:
        if other.cluster == self.cluster:
            np.maximum(self.own, other.own, out=self.own)
        else:
            self._learn_of(other.cluster, other.own[HAPPENED])
        for cluster, happened in other.foreign.items():
            self._learn_of(cluster, happened)

    def _learn_of(self, cluster: int, happened: Array) -> None:
        if cluster == self.cluster:
            np.maximum(self.own[HAPPENED], happened, out=self.own[HAPPENED])
        else:
            self.foreign[cluster] = np.maximum(self.foreign.get(cluster, 0), happened)
