"""A tile language for fast NVIDIA GPU kernels, with a CPU simulator."""

import importlib
from types import ModuleType

from tilewright.cuda.nvrtc import Binary as Binary
from tilewright.dtypes import (
    DType as DType,
    bfloat16 as bfloat16,
    bool_ as bool_,
    float4_e2m1fn as float4_e2m1fn,
    float4_e2m1fn_x2 as float4_e2m1fn_x2,
    float8_e4m3fn as float8_e4m3fn,
    float8_e5m2 as float8_e5m2,
    float8_e8m0fnu as float8_e8m0fnu,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int4 as int4,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint4 as uint4,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from tilewright.errors import (
    DeadlockError as DeadlockError,
    Error as Error,
    PerformanceWarning as PerformanceWarning,
    RaceError as RaceError,
    ResourceError as ResourceError,
    SimulationError as SimulationError,
    UnsupportedError as UnsupportedError,
)
from tilewright.language.complex.tiles import Complex as Complex
from tilewright.language.core.elementwise import cdiv as cdiv, maximum as maximum, minimum as minimum, where as where
from tilewright.language.core.values import Value as Value
from tilewright.language.debugging.breakpoints import Stop as Stop, breakpoint as breakpoint
from tilewright.language.debugging.printing import check as check, print as print
from tilewright.language.debugging.spans import span as span
from tilewright.language.frontend.loops import loop as loop
from tilewright.language.math.derivatives import derivative as derivative
from tilewright.language.math.fp4 import pack_fp4 as pack_fp4, unpack_fp4 as unpack_fp4
from tilewright.language.math.functions import (
    atan2 as atan2,
    ceil as ceil,
    clamp as clamp,
    copysign as copysign,
    cos as cos,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    floor as floor,
    fma as fma,
    isinf as isinf,
    isnan as isnan,
    log as log,
    log1p as log1p,
    log2 as log2,
    reciprocal as reciprocal,
    rint as rint,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    sin as sin,
    sqrt as sqrt,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
)
from tilewright.language.math.interleaving import deinterleave as deinterleave, interleave as interleave
from tilewright.language.math.mapping import map as map
from tilewright.language.math.masks import tril as tril, triu as triu
from tilewright.language.math.packed import PackedTile as PackedTile, dequantize as dequantize, packed as packed
from tilewright.language.math.randomness import (
    random_bits as random_bits,
    random_normal as random_normal,
    random_uniform as random_uniform,
)
from tilewright.language.math.reshaping import reshape as reshape
from tilewright.language.math.scans import cumsum as cumsum, scan as scan
from tilewright.language.math.slicing import concatenate as concatenate
from tilewright.language.math.sorting import argsort as argsort, sort as sort, topk as topk
from tilewright.language.math.triangular import solve_triangular as solve_triangular
from tilewright.language.memory.atomics import (
    atomic_add as atomic_add,
    atomic_and as atomic_and,
    atomic_compare_and_swap as atomic_compare_and_swap,
    atomic_load as atomic_load,
    atomic_max as atomic_max,
    atomic_min as atomic_min,
    atomic_or as atomic_or,
    atomic_store as atomic_store,
    atomic_swap as atomic_swap,
    atomic_xor as atomic_xor,
)
from tilewright.language.memory.copies import copy as copy, copy_async as copy_async, copy_wait as copy_wait
from tilewright.language.memory.counters import (
    Counter as Counter,
    Counters as Counters,
    counter as counter,
    grid_sync as grid_sync,
)
from tilewright.language.memory.distributed_shared import cluster_gather as cluster_gather, send as send
from tilewright.language.memory.global_access import prefetch as prefetch
from tilewright.language.memory.inline import Address as Address, address as address, ptx as ptx
from tilewright.language.memory.load_store import (
    convert as convert,
    full as full,
    indices as indices,
    load as load,
    store as store,
    zeros as zeros,
)
from tilewright.language.memory.pages import Pages as Pages
from tilewright.language.memory.shared import (
    SharedTile as SharedTile,
    SharedTiles as SharedTiles,
    shared as shared,
    shared_scope as shared_scope,
)
from tilewright.language.memory.signals import Meeting as Meeting, meet as meet
from tilewright.language.memory.tensors import GlobalTile as GlobalTile, Tensor as Tensor
from tilewright.language.memory.tma import (
    tma_load as tma_load,
    tma_prefetch as tma_prefetch,
    tma_store as tma_store,
    tma_store_wait as tma_store_wait,
)
from tilewright.language.mma.accumulators import Accumulator as Accumulator, accumulator as accumulator
from tilewright.language.mma.block_scaled import as_scales as as_scales, scaled_mma as scaled_mma
from tilewright.language.mma.mma import dot as dot, mma as mma, mma_wait as mma_wait, operand_layout as operand_layout
from tilewright.language.mma.tcgen05 import (
    tcgen05_commit as tcgen05_commit,
    tcgen05_copy as tcgen05_copy,
    tcgen05_fence as tcgen05_fence,
    tcgen05_load as tcgen05_load,
    tcgen05_mma as tcgen05_mma,
    tcgen05_store as tcgen05_store,
    tcgen05_wait as tcgen05_wait,
)
from tilewright.language.mma.tensor_memory import TensorMemoryTile as TensorMemoryTile, tensor_memory as tensor_memory
from tilewright.language.pipeline.shared_rings import SharedRing as SharedRing, shared_ring as shared_ring
from tilewright.language.pipeline.streams import Stream as Stream, stream as stream
from tilewright.language.pipeline.tasks import tasks as tasks
from tilewright.language.sync.barriers import Barrier as Barrier, Barriers as Barriers, barrier as barrier
from tilewright.language.sync.dependent_launch import (
    allow_next_kernel as allow_next_kernel,
    wait_for_previous_kernel as wait_for_previous_kernel,
)
from tilewright.language.sync.ping_pong import in_turns as in_turns
from tilewright.language.sync.scopes import (
    block_count as block_count,
    block_index as block_index,
    cluster_rank as cluster_rank,
    cluster_shape as cluster_shape,
    cluster_sync as cluster_sync,
    fence as fence,
    lane_index as lane_index,
    role as role,
    sync as sync,
    thread_index as thread_index,
    warp_count as warp_count,
    warp_index as warp_index,
    warp_scope as warp_scope,
    warpgroup_scope as warpgroup_scope,
)
from tilewright.language.sync.threads import (
    any_in_warp as any_in_warp,
    ballot as ballot,
    broadcast as broadcast,
    shuffle as shuffle,
)
from tilewright.runtime.kernel import Kernel as Kernel, kernel as kernel
from tilewright.runtime.op import Op as Op, op as op
from tilewright.runtime.places import profile as profile, simulate as simulate, target as target
from tilewright.runtime.timeline.events import (
    Event as Event,
    KernelTimeline as KernelTimeline,
    RoleTimeline as RoleTimeline,
)
from tilewright.runtime.timeline.recording import Timeline as Timeline
from tilewright.runtime.tuning import TunedKernel as TunedKernel, autotune as autotune
from tilewright.runtime.tuning.search import Trial as Trial
from tilewright.simulator.fabric import Link as Link
from tilewright.simulator.run import LineProfile as LineProfile, Run as Run

__version__ = "0.1.0"
__all__ = [name for name, thing in globals().items() if name[0] != "_" and not isinstance(thing, ModuleType)]
__all__.remove("ModuleType")


def __getattr__(name: str) -> ModuleType:
    if name in ("ops", "atoms", "distributed", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
