"""Happens-before: what each warp knows of every actor's past.

Time is one counter for a launch, or for all the launches that use symmetric memory. An actor is a warp, one of a warp's
asynchronous units, or the TMA loads that signal one barrier. Knowing time `t` of an actor means that everything it did
up to `t` comes before now.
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


def stream_of(rank: int) -> int:
    """Stands in for a cluster whose one actor is all that this rank did in launches that have ended."""
    return -2 - rank


def _merge(known: dict[int, Array], cluster: int, times: Array) -> None:
    before = known.get(cluster, times)
    known[cluster] = times if before is times else np.maximum(before, times)


@dataclass
class Knowledge:
    cluster: int
    own: Array  # [row, actor], for the actors of that cluster
    # By cluster: what has happened there, and what of that a proxy fence here has passed on. The arrays never change.
    foreign: dict[int, Array] = field(default_factory=dict)
    foreign_fenced: dict[int, Array] = field(default_factory=dict)

    @classmethod
    def nothing(cls, cluster: int, actors: int) -> Knowledge:
        return cls(cluster, np.zeros((4, actors), np.int64))

    def copy(self) -> Knowledge:
        return Knowledge(self.cluster, self.own.copy(), dict(self.foreign), dict(self.foreign_fenced))

    def fenced(self) -> Knowledge:
        """What an atomic passes on to other blocks."""
        known = Knowledge(self.cluster, np.zeros_like(self.own), self.foreign)
        known.own[HAPPENED] = self.own[FENCED_DEVICE]
        return known

    def learn(self, other: Knowledge) -> None:
        if other.cluster == self.cluster:
            np.maximum(self.own, other.own, out=self.own)
            for cluster, fenced in other.foreign_fenced.items():
                _merge(self.foreign_fenced, cluster, fenced)
        elif other.own.size:
            _merge(self.foreign, other.cluster, other.own[HAPPENED].copy())
        for cluster, happened in other.foreign.items():
            if cluster == self.cluster:
                np.maximum(self.own[HAPPENED], happened, out=self.own[HAPPENED])
            else:
                _merge(self.foreign, cluster, happened)

    def lacks(self, cluster: int, rank: int, actors: Array, times: Array, row: int) -> Array:
        """Which of these events, in another cluster, are not sure to come before."""
        known = (self.foreign if row == HAPPENED else self.foreign_fenced).get(cluster)
        latest = 0 if known is None else known[actors]
        return np.asarray(np.maximum(latest, self.foreign.get(stream_of(rank), 0)) < times)
