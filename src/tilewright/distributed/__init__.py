"""Ops that span the GPUs of a `torch.distributed` group, or the devices of a simulation."""

from tilewright.distributed.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from tilewright.distributed.expert_parallel import moe
from tilewright.distributed.failures import set_time_limit, synchronize
from tilewright.distributed.memory import maps_peers, signals, zeros
from tilewright.distributed.products import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from tilewright.distributed.sequence_parallel import ring_attention, ulysses_attention
from tilewright.errors import RankError
from tilewright.runtime.symmetric import Symmetric

__all__ = [
    "RankError",
    "Symmetric",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_to_all",
    "maps_peers",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "moe",
    "reduce_scatter",
    "ring_attention",
    "set_time_limit",
    "signals",
    "synchronize",
    "ulysses_attention",
    "zeros",
]
