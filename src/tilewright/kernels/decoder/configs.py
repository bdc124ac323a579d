"""How the decoding kernel shares out its work and its shared memory. Nothing here depends on the batch."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.decoder.arguments import ModelShape
from tilewright.kernels.sampling.configs import RUN, DrawConfig
from tilewright.targets import Target

WARPS = 8
ROWS, MOST_SEQUENCES = 16, 8  # of weights and of activations: the sides of one MMA
INT4_GROUP = 128  # columns that share a scale and a zero point
INT4_IN_A_WORD = 8
LARGEST_HEAD, LARGEST_GROUP = 128, 16

_TILE_BYTES, _INT4_GROUP_BYTES = 16 * 1024, 1024
_OTHER_BYTES = 18 * 1024  # of shared memory: what the stages keep beside the ring
_MOST_SPLITS = 32


class Config(NamedTuple):
    ring_stages: int
    stage_bytes: int
    most_splits: int  # of one head's keys among blocks
    tile_bytes: int = _TILE_BYTES  # of weights, keys or values in one stage of the ring
    held_columns: int = 512  # of the activations, that a warp keeps in registers
    least_split_tiles: int = 3  # merging the splits costs about as much as so many tiles of keys
    prefetched_steps: range = range(0)  # of the MLP's weights: brought into L2, by TMA, as attention fills the ring


def config_for(target: Target, blocks: int, shape: ModelShape, *, is_int4: bool) -> Config:
    stage_bytes = _TILE_BYTES + _INT4_GROUP_BYTES * is_int4
    splits = min(tw.cdiv(blocks - shape.key_heads + 1, shape.key_heads), _MOST_SPLITS)
    return Config((target.shared_bytes - _OTHER_BYTES) // stage_bytes, stage_bytes, max(splits, 1))


def draw_config_for(vocabulary: int) -> DrawConfig:
    return DrawConfig(256 if vocabulary <= 256 * RUN else 512, WARPS, 1)


def padded_head_size(shape: ModelShape) -> int:
    """Each warp has at least an MMA's 8 columns of attention's output."""
    return 8 * WARPS if shape.head_size <= 8 * WARPS else LARGEST_HEAD
