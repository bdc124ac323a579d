"""Removes or breaks each wait, fence and barrier of the library's kernels in turn. The simulator must notice."""

import random as sampling
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pipelines
import pytest
from call_sites import call_at
from excuses import HARMLESS
from machines import random

import tilewright as tw
from tilewright.errors import SimulationError
from tilewright.isa.barriers import ArriveAtBarrier, ProxyFence, SyncBarrier, SyncCluster
from tilewright.isa.base import Instruction, Traits
from tilewright.isa.groups import Commit, WaitGroups
from tilewright.isa.mbarrier import Arrive, ArriveExpecting, InitFence, WaitPhase, in_block
from tilewright.isa.tcgen05 import CommitToBarrier
from tilewright.isa.tensor_memory import AwaitMoves, FreeColumns, TensorFence
from tilewright.isa.warp import SyncWarp
from tilewright.isa.wgmma import WgmmaFence
from tilewright.kernels.attention.backward import attention_backward
from tilewright.kernels.attention.forward import attention_forward
from tilewright.kernels.attention.gradient_sums import BackwardTiling
from tilewright.kernels.attention.query_tiles import Tiling
from tilewright.kernels.attention.score_gradients import Gradients
from tilewright.kernels.attention.scores import Rules
from tilewright.kernels.attention.varlen import Batch
from tilewright.kernels.gemm.epilogues import TriangleEpilogue
from tilewright.kernels.gemm.kernel import gemm
from tilewright.kernels.gemm.tile_scheduler import Schedule, lower_triangle, triangle_count
from tilewright.runtime.arrays import describe
from tilewright.runtime.nesting import flattened, nested
from tilewright.simulator.code import Code, Step, flatten
from tilewright.simulator.launch import simulate_launch
from tilewright.targets import as_target

SYNCHRONISING = (
    SyncBarrier | ArriveAtBarrier | SyncCluster | SyncWarp | ProxyFence | InitFence | WgmmaFence | Commit | WaitGroups
    | WaitPhase | Arrive | ArriveExpecting | TensorFence | AwaitMoves | CommitToBarrier | FreeColumns
)  # fmt: skip


def product(shape, **options):
    m, n, k = shape
    a, b, c = random((m, k), np.float16), random((k, n), np.float16, 1), np.zeros((m, n), np.float16)
    return gemm, (a, b, c), {"warps": 4, "m": 64} | options


def transposed(m, n, k):
    return random((m, k), np.float16), random((n, k), np.float16, 1), np.zeros((m, n), np.float32)


def mirrored():
    a, epilogue = random((128, 48), np.float16), TriangleEpilogue(side=64, mirrored=True)
    schedule = Schedule(lower_triangle, triangle_count)
    arguments = a, a.T, np.zeros((128, 128), np.float16), (1.0, None)
    return (
        gemm,
        arguments,
        {"m": 64, "n": 64, "k": 16, "stages": 2, "warps": 4, "schedule": schedule, "epilogue": epilogue},
    )


def forward(tasks=2, **how):
    q, k = random((1, 1, 128 * tasks, 32), np.float16), random((1, 1, 64, 32), np.float16, 1)
    return (
        attention_forward,
        (q, k, k, np.zeros_like(q), None, Batch(), Rules(0.2)),
        {"tiling": Tiling(128, 16, 32, 32, **how)},
    )


def backward(exchanges, tasks=2):
    q, k = random((1, 1, 192, 32), np.float16), random((1, 1, 128 * tasks, 32), np.float16, 1)
    gradients = Gradients(np.zeros(q.shape, np.float32), np.zeros_like(k), np.zeros_like(k))
    arguments = q, k, k, q, np.ones((1, 1, 3 * 192), np.float32), gradients, Batch(), Rules(0.2)
    return attention_backward, arguments, {"tiling": BackwardTiling(64, 128, 32, 32, (8, 1), (4, 2), 2, exchanges)}


# Each block runs two tasks or more, of more steps than there are stages.
SCENARIOS = {
    "sm_75": product((64, 128, 96), n=64, k=32, split=(2, 2), stages=2),
    "sm_80": product((64, 256, 160), n=128, k=32, split=(2, 2), stages=3),
    "sm_90": product((128, 384, 96), n=192, k=32, stages=2, cluster=(2, 1)),
    "sm_90 unaligned": product((64, 127, 47), n=64, k=16, stages=2),
    "sm_90 syrk": mirrored(),
    "sm_120": product((64, 128, 48), n=64, k=16, split=(2, 2), stages=2),
    "sm_80 forward": forward(holds_queries=True),
    "sm_90 forward": forward(overlaps=True, ping_pong=True),
    "sm_80 backward": backward(1),
    "sm_90 backward": backward(2),
    "sm_100": product((256, 96, 96), m=128, n=32, k=32, stages=2, cluster=(2, 1)),
    "sm_100 multicast": product((128, 96, 96), n=32, k=32, stages=2, cluster=(2, 1)),
    "sm_100 forward": forward(3, overlaps=True),
    "sm_100 backward": backward(2, 3),
    "sm_90 ping-pong": (pipelines.ping_pong, transposed(320, 64, 128), {"m": 64, "n": 64, "k": 32, "rounds": 2}),
    "sm_90 stages": (
        pipelines.staged,
        (*transposed(128, 64, 160)[:2], np.zeros((3, 128, 64), np.float32)),
        {"vector": 4096},
    ),
    "sm_90 dynamic": (
        pipelines.dynamic_product,
        (*transposed(256, 256, 160), np.zeros((2, 4), np.int32)),
        {"cluster": 2},
    ),
    "sm_80 tiles": (
        pipelines.across_warps,
        (random((16, 8)), np.zeros(8, np.int32), np.zeros((16, 16), np.float32)),
        {},
    ),
}


@dataclass(frozen=True)
class OtherParity(WaitPhase):
    def held(self, machine, addresses, parities):
        return super().held(machine, addresses, parities ^ 1)


@dataclass(frozen=True)
class HalfTheBytes(ArriveExpecting):
    def execute(self, machine, addresses, sizes):
        super().execute(machine, addresses, sizes // 2)


@dataclass(frozen=True)
class ArrivesAtOnce(CommitToBarrier):
    def execute(self, machine, barrier, mask):
        ranks = [rank for rank in range(16) if mask[0, 0] >> rank & 1]
        for address in [in_block(barrier[0, 0], rank) for rank in ranks] if self.multicast else barrier[0]:
            machine.update_mbarrier(int(address), 0, arrivals=1)


def broken(instruction):
    yield "removed", Instruction()
    if isinstance(instruction, WaitGroups):
        yield "one more pending", replace(instruction, pending=instruction.pending + 1)
    if isinstance(instruction, WaitPhase):
        yield "other parity", OtherParity(instruction.suspends)
    if isinstance(instruction, ArriveExpecting):
        yield "half the bytes", HalfTheBytes()
    if isinstance(instruction, CommitToBarrier):
        yield "arrives at once", ArrivesAtOnce(instruction.group, instruction.multicast)


@cache
def traced(scenario):
    kernel, arguments, options = SCENARIOS[scenario]
    leaves = []
    nesting = flattened(arguments, leaves)
    described = [describe(leaf, "x").tensor if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    program = kernel._program(nested(nesting, iter(described)), as_target(scenario.split()[0]), **options)
    return program, flatten(program), described, [leaves[i] for i in sorted(program.written_tensors())]


@cache
def mutants(scenario):
    """By name. One call in a kernel may make several such instructions."""
    found = defaultdict(list)
    for at, step in enumerate(traced(scenario)[1]):
        # The library's kernels cover the stores.
        is_left_out = SCENARIOS[scenario][0].__module__ == "pipelines" and call_at(step.line) == "tw.store"
        if step.kind == "execute" and isinstance(step.instruction, SYNCHRONISING) and not is_left_out:
            for change, instruction in broken(step.instruction):
                found[f"{scenario}: {step.opcode} at {call_at(step.line)} {change}"].append((at, instruction))
    return found


class Visited(list):
    def __init__(self, steps, visits):
        super().__init__(steps)
        self.visits = visits

    def __getitem__(self, at):
        self.visits.add(at)
        return super().__getitem__(at)


REACHED = defaultdict(set)  # by the original


def simulate(scenario, at=None, instruction=None):
    program, steps, arguments, results = traced(scenario)
    steps = list(steps)
    # An instruction that blocks is two steps: arriving, and waiting.
    for i in range(at, at + 1 + steps[at].traits.blocks) if instruction else ():
        is_removed = instruction.traits == Traits()
        steps[i] = Step("jump", target=i + 1) if is_removed else replace(steps[i], instruction=instruction)
    for result in results:
        result[:] = 0
    code = Code(program, steps)
    code.steps = steps if instruction else Visited(steps, REACHED[scenario])
    with tw.simulate(program.target) as run:
        simulate_launch(run, code, [f"x{i}" for i in range(len(arguments))], arguments, (*program.cluster, 1))
    return [result.copy() for result in results]


@cache
def original(scenario):
    return simulate(scenario)


def is_reached(scenario, at):
    """A hand-off of tensor memory has branches that a given kernel never takes."""
    if not scenario.startswith("sm_100"):
        return True
    original(scenario)
    return at in REACHED[scenario]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.exhaustive
def test_the_original_draws_no_report(scenario):
    assert all(np.isfinite(result).all() and result.any() for result in original(scenario))


def survivors(name):
    scenario, count = name.partition(":")[0], 0
    for at, instruction in mutants(scenario)[name]:
        if is_reached(scenario, at):
            with suppress(SimulationError):
                np.testing.assert_equal(simulate(scenario, at, instruction), original(scenario))
                count += 1
    return count


def assert_reported_or_harmless(names):
    assert {name: survivors(name) for name in names} == {name: HARMLESS[name] for name in names}


# The mutants are no parameters, or every worker would trace every kernel just to collect the tests.
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.exhaustive
def test_mutants_are_reported_or_known_to_be_harmless(scenario):
    assert_reported_or_harmless(mutants(scenario))


def test_a_sample_of_the_mutants_and_that_every_excuse_is_for_one():
    names = {name for scenario in SCENARIOS for name in mutants(scenario)}
    assert HARMLESS.keys() <= names
    assert_reported_or_harmless(sampling.Random(0).sample(sorted(names), 12))
