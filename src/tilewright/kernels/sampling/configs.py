"""How the sampler shares out its work. Only a cluster's size depends on the batch, and no token depends on that."""

from typing import NamedTuple

RUN = 128  # neighbouring logits that have one summary


class SummaryConfig(NamedTuple):
    warps: int
    thread_bytes: int  # that a thread loads at once
    blocks_per_sm: int


class DrawConfig(NamedTuple):
    cells: int  # that a row's runs are dealt into
    warps: int  # each draws one candidate
    blocks_per_sm: int
    clusters: tuple[int, ...] = ()  # sizes that may share top-p's pass over a row, the largest first
    loads: int = 4  # runs that a warp loads at once
    pivots: int = 3  # candidates that top-p judges in one pass
    bins_per_thread: int = 4  # in top-k's histogram


SUMMARY = SummaryConfig(4, 64, 8)
_DRAWS = DrawConfig(128, 4, 4), DrawConfig(512, 8, 2), DrawConfig(2048, 16, 1, clusters=(8, 2))


def draw_config(vocabulary: int) -> DrawConfig:
    """The smallest with a cell for each run, if there is one."""
    return next((config for config in _DRAWS if vocabulary <= config.cells * RUN), _DRAWS[-1])
