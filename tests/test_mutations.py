"""Removes or breaks each wait, fence and barrier of the library's kernels in turn. The simulator must notice."""

import random as sampling
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from machines import random

import tilewright as tw
from tilewright.errors import SimulationError
from tilewright.isa.barriers import ProxyFence, SyncBarrier, SyncCluster
from tilewright.isa.base import Instruction, Traits
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.mbarrier import Arrive, ArriveExpecting, InitFence, WaitPhase
from tilewright.isa.warp import SyncWarp
from tilewright.isa.wgmma import WgmmaFence
from tilewright.kernels.gemm import gemm
from tilewright.runtime.arrays import describe
from tilewright.simulator.code import Step, flatten
from tilewright.simulator.scheduler import simulate_launch
from tilewright.targets import as_target

SYNCHRONISING = (
    SyncBarrier | SyncCluster | SyncWarp | ProxyFence | InitFence | WgmmaFence | Commit | WaitGroups
    | WaitPhase | Arrive | ArriveExpecting
)  # fmt: skip

# Each block runs two tasks, of more steps than there are stages.
SCENARIOS = {
    "sm_75": ("sm_75", (64, 128, 96), {"m": 64, "n": 64, "k": 32, "split": (2, 2), "stages": 2}),
    "sm_80": ("sm_80", (64, 256, 160), {"m": 64, "n": 128, "k": 32, "split": (2, 2), "stages": 3}),
    "sm_90": ("sm_90", (128, 384, 96), {"m": 64, "n": 192, "k": 32, "stages": 2, "cluster": (2, 1)}),
    "sm_90 unaligned": ("sm_90", (64, 127, 47), {"m": 64, "n": 64, "k": 16, "stages": 2}),
}
_LAST_SLICE = "The next task's block barrier comes before the staging buffer is written again."
_AFTER_WGMMA = "Only wgmma reads the stage, and the whole warp has just waited for it. Other readers need this sync."
_BESIDE_STMATRIX = "stmatrix is itself one instruction of the whole warp, so the lanes are together there."
_NO_TMA = "Nothing in this kernel goes through TMA."
HARMLESS = {
    "sm_75: bar.warp.sync #4 removed": _LAST_SLICE,
    "sm_80: bar.warp.sync #4 removed": _LAST_SLICE,
    "sm_90: bar.warp.sync #1 removed": _AFTER_WGMMA,
    "sm_90: bar.warp.sync #2 removed": _AFTER_WGMMA,
    "sm_90: bar.warp.sync #3 removed": _BESIDE_STMATRIX,
    "sm_90: bar.warp.sync #6 removed": _BESIDE_STMATRIX,
    "sm_90 unaligned: bar.warp.sync #2 removed": _AFTER_WGMMA,
    "sm_90 unaligned: bar.warp.sync #3 removed": _AFTER_WGMMA,
    "sm_90 unaligned: bar.warp.sync #4 removed": _BESIDE_STMATRIX,
    "sm_90 unaligned: bar.warp.sync #5 removed": _BESIDE_STMATRIX,
    "sm_90 unaligned: bar.warp.sync #6 removed": _BESIDE_STMATRIX,
    "sm_90 unaligned: cp.async.bulk.wait_group #1 removed": _NO_TMA,
    "sm_90 unaligned: cp.async.bulk.wait_group #1 one more pending": _NO_TMA,
    "sm_90 unaligned: fence.mbarrier_init.release.cluster #1 removed": _NO_TMA,
    "sm_90 unaligned: fence.proxy.async.shared::cta #1 removed": "The fence after B's copy covers A's too.",
}


@dataclass(frozen=True)
class OtherParity(WaitPhase):
    def held(self, machine, addresses, parities):
        return super().held(machine, addresses, parities ^ 1)


@dataclass(frozen=True)
class HalfTheBytes(ArriveExpecting):
    def execute(self, machine, addresses, sizes):
        super().execute(machine, addresses, sizes // 2)


def broken(instruction):
    yield "removed", Instruction()
    if isinstance(instruction, WaitGroups):
        yield "one more pending", replace(instruction, pending=instruction.pending + 1)
    if isinstance(instruction, WaitPhase):
        yield "other parity", OtherParity(instruction.suspends)
    if isinstance(instruction, ArriveExpecting):
        yield "half the bytes", HalfTheBytes()


@cache
def traced(scenario):
    target, (m, n, k), options = SCENARIOS[scenario]
    arrays = random((m, k), np.float16), random((k, n), np.float16, 1), np.zeros((m, n), np.float16)
    arguments = [describe(array, "x").tensor for array in arrays]
    program = gemm.program(arguments, as_target(target), warps=4, **options)
    return program, flatten(program.body), arguments, arrays


def mutants(scenario):
    steps, seen = traced(scenario)[1], Counter()
    for at, step in enumerate(steps):
        if step.kind == "execute" and isinstance(step.instruction, SYNCHRONISING):
            seen[step.opcode] += 1
            for change, instruction in broken(step.instruction):
                yield f"{scenario}: {step.opcode} #{seen[step.opcode]} {change}", (scenario, at, instruction)


MUTANTS = dict(mutant for scenario in SCENARIOS for mutant in mutants(scenario))
SAMPLE = sampling.Random(0).sample(sorted(MUTANTS), 40)


def simulate(scenario, at=None, instruction=None):
    program, steps, arguments, (a, b, c) = traced(scenario)
    steps = list(steps)
    # An instruction that blocks is two steps: arriving, and waiting.
    for i in range(at, at + 1 + steps[at].traits.blocks) if instruction else ():
        is_removed = instruction.traits == Traits()
        steps[i] = Step("jump", target=i + 1) if is_removed else replace(steps[i], instruction=instruction)
    c[:] = np.nan
    with tw.simulate(program.target) as run:
        simulate_launch(run, program, steps, ["a", "b", "c"], arguments, (*program.cluster, 1))
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_original_draws_no_report(scenario):
    simulate(scenario)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else [pytest.mark.exhaustive]) for name in MUTANTS]
)
def test_mutant_is_reported_or_known_to_be_harmless(name):
    if name in HARMLESS:
        simulate(*MUTANTS[name])
    else:
        with pytest.raises(SimulationError):
            simulate(*MUTANTS[name])


def test_every_excuse_is_for_a_mutant_that_exists():
    assert HARMLESS.keys() <= MUTANTS.keys()
