"""Removes or weakens each signal, wait, sync and fence between ranks in turn. The simulator must notice."""

import linecache
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
from call_sites import call_at
from machines import random
from simulated_ranks import small_tiles  # noqa: F401

import tilewright as tw
from tilewright import distributed
from tilewright.distributed.simulated import SimulatedGroup
from tilewright.errors import SimulationError
from tilewright.isa.barriers import ProxyFence, SyncBarrier
from tilewright.isa.groups import WaitGroups
from tilewright.isa.signals import AliasFence, AwaitSignal, PostSignal
from tilewright.isa.warp import SyncWarp
from tilewright.runtime import variants
from tilewright.simulator.clocks import Knowledge
from tilewright.simulator.code import Code, Step
from tilewright.simulator.launch import simulate_launch

SYNCHRONISING = PostSignal | AwaitSignal | SyncBarrier | SyncWarp | ProxyFence | AliasFence | WaitGroups
# The op, its kernel, the devices, and the shapes. Each block has several steps.
SCENARIOS = {
    "exchange": (distributed.all_to_all, "exchange", 2, [(2, 17000)]),
    "two steps": (distributed.all_reduce, "reduce_and_spread", 3, [(25000,)]),
    "gather": (distributed.all_gather_matmul, "gather_and_multiply", 2, [(72, 64), (64, 64)]),
    "scatter": (distributed.matmul_reduce_scatter, "multiply_and_reduce", 2, [(16, 16), (16, 128)]),
    "reduce": (distributed.matmul_all_reduce, "multiply_and_reduce", 3, [(8, 16), (16, 192)]),
    "ring": (distributed.ring_attention, "beside_a_send", 2, [(1, 1, 16, 32)] * 3),
}


@dataclass(frozen=True)
class Relaxed(PostSignal):
    def execute(self, machine, *inputs):
        with mock.patch.object(machine, "_passed_on", lambda *_: Knowledge()):
            super().execute(machine, *inputs)


@dataclass(frozen=True)
class OneStepEarly(AwaitSignal):
    def held(self, machine, addresses, wanted, *others):
        return super().held(machine, addresses, wanted - (wanted % 2**32 > 0), *others)


def mutants_of(steps):
    seen = Counter()
    for at, step in enumerate(steps):
        if step.kind != "execute" or not isinstance(step.instruction, SYNCHRONISING) or not step.line:
            continue
        if "meet" in linecache.getline(step.line.code.co_filename, step.line.number):
            seen[name := f"{step.opcode} at {call_at(step.line)}"] += 1
            name += f" #{seen[name]}" * (seen[name] > 1)
            yield f"{name} removed", (at, None)
            if isinstance(step.instruction, PostSignal):
                yield f"{name} relaxed", (at, Relaxed())
            if step.instruction == AwaitSignal():
                yield f"{name} one step early", (at, OneStepEarly())


def simulate(scenario, mutant=None):
    """The results, and the names of all the mutants. Another op uses the same memory first."""
    op, kernel_name, devices, shapes = SCENARIOS[scenario]
    names = {}

    def launch(run, code, *others):
        program, steps = code.program, code.steps
        mutants = dict(mutants_of(steps)) if program.name == kernel_name else {}
        names.update(mutants)
        if mutant in mutants:
            (at, instruction), steps = mutants[mutant], list(steps)
            for i in range(at, at + 1 + steps[at].traits.blocks):
                steps[i] = replace(steps[i], instruction=instruction) if instruction else Step("jump", target=i + 1)
        simulate_launch(run, Code(program, steps), *others)

    def work(rank):
        distributed.all_gather(random(64, np.float32, rank))
        return op(*(random(shape, np.float16, rank) for shape in shapes))

    with (
        mock.patch.object(variants, "simulate_launch", launch),
        mock.patch.object(SimulatedGroup, "least_room", 2**18),
        tw.simulate(devices=devices, sms=1) as run,
    ):
        return run.on_each_device(work), list(names)


original = cache(simulate)
# The mutants that draw no report, and why.
EXCUSES = {
    r"(?!exchange).*: bar.warp.sync at tw.meet": "A sync of the block comes before any access to a peer.",
    r"gather: bar.warp.sync at meeting.wait": "There is one word to wait for, and every lane reads it.",
    r"reduce: bar.warp.sync at meeting.wait #2": "The same.",
    r".*: fence.proxy.alias at tw.meet": "A later wait has its own, before any use of a multicast address.",
    r"(exchange|two steps): bar.sync at tw.meet #2": "The broadcast word is not used again.",
    r"(scatter|reduce|ring): bar.sync at tw.meet #3": "The same.",
    r"(two steps|reduce): st.release.* at tw.meet relaxed": "A later signal precedes all access to a peer.",
    r"(scatter|reduce): fence.proxy.async": "Where TMA stores was last used by a launch that has ended.",
    r"ring: fence.proxy.async": "What TMA loads was written by a launch that has ended.",
    r"gather: fence.proxy.async.global at tw.meet": "The producer has a fence of its own, after its wait.",
    r"gather: cp.async.bulk.wait_group": "The blocks that signal have stored nothing by TMA.",
}


def survivors(scenario, names):
    for name in names:
        try:
            results, _ = simulate(scenario, name)
        except SimulationError:
            continue
        np.testing.assert_equal(results, original(scenario)[0])
        yield name


def test_the_signals_of_one_kernel():
    names = [name for name in original("exchange")[1] if ".sys." in name]
    assert len(names) == 7
    assert list(survivors("exchange", names)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_mutant_is_reported_or_excused(scenario):
    names = original(scenario)[1]
    excused = [name for name in names if any(re.match(pattern, f"{scenario}: {name}") for pattern in EXCUSES)]
    assert not any(".sys." in name and "removed" in name for name in excused)
    assert list(survivors(scenario, names)) == excused
