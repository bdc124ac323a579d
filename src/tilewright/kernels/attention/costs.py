"""Picks the forward pass's tiles, and how each pass splits a head's work when there are too few to fill the GPU.

In the forward pass that is split-KV, or flash-decoding.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from math import inf

from tilewright.kernels.attention.configs import Forward

MOST_SPLITS = 128
UNIT = 64  # tokens. Lengths count in these, so that a growing cache seldom needs a new choice
_TILE_OVERHEAD = 128  # what starting and finishing a tile of queries costs, in keys
_MOST_WAVES = 4  # of split tasks
MOST_BACKWARD_SPLITS = 16
_KEY_TILE_OVERHEAD, _SPLIT_KEY_TILE_OVERHEAD = 2, 5  # in steps; a split one stores float32, which is read again


@cache
def chooser(configs: tuple[Forward, ...], sms: int, per_task: int) -> Callable[..., tuple[Forward, int]]:
    """A task has `per_task` tiles. What it gives runs for every new length, so it is written to be quick."""
    table = [(each, *each.tiling[:2], sms * each.blocks_per_sm, each.blocks_per_sm / each.speed) for each in configs]

    @lru_cache(maxsize=1024)
    def choose(heads: int, row_units: int, key_units: int, window: int | None) -> tuple[Forward, int]:
        rows, keys, least, best = row_units * UNIT, key_units * UNIT, inf, (configs[0], 1)
        for config, m, n, at_once, slowness in table:
            tiles, seen = -(-rows // m), float(keys)
            if per_task == 2:
                seen = max(keys - rows, 0) + (min(tiles * m, keys + m) + max(m, n)) / 2
            elif window is not None:
                seen = min(keys, window + m + n)
            of_a_head = -(-tiles // per_task)
            tasks, for_a_key = heads * of_a_head, tiles / of_a_head * m * slowness
            if (time := -(-tasks // at_once) * (seen + _TILE_OVERHEAD) * for_a_key) < least:
                least, best = time, (config, 1)
            for waves in range(-(-2 * tasks // at_once), _MOST_WAVES + 1):
                splits = min(waves * at_once // tasks, keys // (2 * n), MOST_SPLITS)
                if splits > 1 and (time := waves * (seen / splits + 4 * _TILE_OVERHEAD) * for_a_key) < least:
                    least, best = time, (config, splits)
        return best

    return choose


@lru_cache(maxsize=1024)
def backward_splits(tasks: int, steps: int, tiles: int, at_once: int) -> int:
    """Among how many to split each of these tasks, which has that many steps over that many `tiles` of keys."""
    if tasks >= _MOST_WAVES * at_once:
        return 1

    def time(splits: int) -> float:
        overhead = _SPLIT_KEY_TILE_OVERHEAD if splits > 1 else _KEY_TILE_OVERHEAD
        return -(-tasks * splits // at_once) * (steps / splits + tiles * overhead)

    fullest = (min(waves * at_once // tasks, MOST_BACKWARD_SPLITS) for waves in range(1, 2 * _MOST_WAVES + 1))
    return min((1, *filter(None, fullest)), key=time)
