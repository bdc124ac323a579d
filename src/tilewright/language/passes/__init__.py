"""The passes that turn a trace into the program which the GPU and the simulator both run, in their order."""

import os
import sys
from collections.abc import Callable

from tilewright.errors import InvalidValueError
from tilewright.ir.passes.allocate import allocate
from tilewright.ir.passes.atomics import end_polls_of_spare_blocks, order_atomics
from tilewright.ir.passes.barriers import uncount_block_barriers
from tilewright.ir.passes.fences import place_proxy_fences
from tilewright.ir.passes.flatten import flatten_blocks
from tilewright.ir.passes.overlap import overlap_loads
from tilewright.ir.passes.pressure import relieve_register_pressure
from tilewright.ir.passes.waits import place_mma_waits
from tilewright.ir.passes.warp_specialisation import specialise_warps
from tilewright.ir.printer import text_of
from tilewright.ir.program import Program
from tilewright.ir.verifier import verify
from tilewright.language.passes.lowering import check_uniformity, choose_stores, lower_streams, place_syncs
from tilewright.language.passes.multicast import choose_multicast
from tilewright.language.passes.next_kernel import allow_next_kernel_late
from tilewright.language.passes.preconditions import find_preconditions
from tilewright.language.passes.prologue import add_prologue_and_epilogue
from tilewright.language.passes.tensor_memory import place_in_tensor_memory
from tilewright.language.passes.tf32 import round_tf32_operands
from tilewright.language.passes.timeline import record_timeline

PASSES: list[Callable[[Program], None]] = [
    check_uniformity,
    choose_multicast,
    lower_streams,
    choose_stores,
    place_syncs,
    round_tf32_operands,
    place_in_tensor_memory,
    add_prologue_and_epilogue,
    flatten_blocks,
    find_preconditions,
    end_polls_of_spare_blocks,
    allow_next_kernel_late,
    specialise_warps,
    order_atomics,
    place_mma_waits,
    place_proxy_fences,
    overlap_loads,
    relieve_register_pressure,
    uncount_block_barriers,
    record_timeline,
    allocate,
]
NAMES = ["trace", *(each.__name__ for each in PASSES)]


def run_passes(program: Program) -> None:
    """TILEWRIGHT_DUMP names those after which the program is verified and printed, or is "all"."""
    wanted = os.environ.get("TILEWRIGHT_DUMP", "").replace(",", " ").split()
    if unknown := sorted({*wanted} - {*NAMES, "all"}):
        raise InvalidValueError(f"TILEWRIGHT_DUMP names no pass: {unknown[0]!r}.", f"It takes all, {', '.join(NAMES)}.")
    for name, run in zip(NAMES, [None, *PASSES], strict=True):
        if run:
            run(program)
        if name in wanted or "all" in wanted:
            print(f"=== after {name}\n{text_of(program)}", file=sys.stderr)
            verify(program, name)
    verify(program, NAMES[-1], is_finished=True)
