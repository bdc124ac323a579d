"""How the decoding kernel shares out its work and its shared memory. Nothing here depends on the batch."""

from math import ceil
from typing import NamedTuple

from tilewright.kernels.decoder.arguments import ModelShape
from tilewright.kernels.sampling.configs import RUN, DrawConfig
from tilewright.targets import Target

WARPS = 8
ROWS, MOST_SEQUENCES = 16, 8  # of weights and of activations: the sides of one MMA
TILE_BYTES = 16 * 1024  # of weights, keys or values in one stage of the ring
INT4_GROUP = 128  # columns that share a scale and a zero point
LARGEST_HEAD, LARGEST_GROUP = 128, 16

_INT4_GROUP_BYTES = 1024
_OTHER_BYTES, _OF_LARGE_GROUPS = 26 * 1024, 8 * 1024  # of shared memory: what the stages keep beside the ring
_MOST_SPLITS = 32
_TILE_LATENCY = 1.25  # microseconds, when the memory is busy
_USUAL_MEMORY_RATE = 25_000  # bytes in a microsecond, for each SM


class Config(NamedTuple):
    ring_stages: int
    stage_bytes: int
    in_flight: int  # stages. A signal waits for all of them, so there are only enough to keep the memory busy
    head_width: int  # the head's size, padded so that each warp has whole MMAs of attention's output
    most_splits: int  # of one head's keys among blocks
    draw: DrawConfig
    held_columns: int = 512  # of the activations, that a warp keeps in registers
    least_split_tiles: int = 3  # of keys: merging the splits costs two more trips to L2

    @property
    def keys(self) -> int:
        """In a tile."""
        return TILE_BYTES // (2 * self.head_width)


def config_for(
    target: Target, blocks: int, shape: ModelShape, *, is_int4: bool, memory_rate: float | None = None
) -> Config:
    in_flight = max(ceil((memory_rate / blocks if memory_rate else _USUAL_MEMORY_RATE) * _TILE_LATENCY / TILE_BYTES), 2)
    stage_bytes = TILE_BYTES + _INT4_GROUP_BYTES * is_int4
    room = target.shared_bytes - _OTHER_BYTES - _OF_LARGE_GROUPS * (shape.group + 2 > ROWS)
    width = 8 * WARPS if shape.head_size <= 8 * WARPS else LARGEST_HEAD
    splits = min(max(blocks // shape.key_heads, 1), _MOST_SPLITS)
    draw = DrawConfig(256 if shape.vocabulary <= 256 * RUN else 512, WARPS, 1, bins_per_thread=2)
    return Config(room // stage_bytes, stage_bytes, in_flight, width, splits, draw)
