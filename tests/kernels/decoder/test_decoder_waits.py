"""Removes each wait and signal of the decoding kernel in turn. The simulator must notice."""

from functools import cache
from unittest import mock

import pytest
import torch
from decoders import random_model

import tilewright as tw
from tilewright import models
from tilewright.isa.atomics import Atomic
from tilewright.isa.barriers import SyncBarrier
from tilewright.isa.counters import AwaitCount
from tilewright.isa.mbarrier import WaitPhase
from tilewright.models.decoder.requests import sampling_settings
from tilewright.runtime import variants
from tilewright.simulator.code import Code, Step
from tilewright.simulator.launch import simulate_launch

TARGETS = "sm_75", "sm_80", "sm_90", "sm_100"
PROMPTS = torch.tensor([[1], [2]])
COUNTER_WAITS = 8  # one in each stage but the first
# The warp that polls takes a product's first 64 columns, and the first 32 runs of logits. With no more than those,
# no other warp reads what it has waited for.
WIDE = {"hidden_size": 80, "head_dim": 32, "vocab_size": 4200}


@cache
def recorded(target, **sizes):
    """A step's launch, in which one sequence's keys are split, and the ring is so short that each stage refills it."""
    with tw.simulate(target), mock.patch.object(variants, "simulate_launch") as launch:
        decoder = models.Decoder(random_model("qwen3", **sizes))
        generation = decoder._start(list(PROMPTS), 400, sampling_settings(0.0), 0)
        generation.request.starts[0] = 390
        generation.request.cache.normal_()
        generation._how["config"] = generation._how["config"]._replace(ring_stages=1 + (target == "sm_80"))
        generation.run(0)
    return generation, *launch.call_args.args[1:]


def places(recording, is_wanted):
    return [at for at, step in enumerate(recording[1].steps) if step.kind == "execute" and is_wanted(step)]


def is_reported(recording, at=None):
    """With that step removed."""
    _, code, *launch = recording
    steps = list(code.steps)
    for i in range(at, at + 1 + steps[at].traits.blocks) if at else ():  # a wait is two steps
        steps[i] = Step("jump", target=i + 1)
    try:
        with tw.simulate(code.program.target, schedules=3) as run:
            simulate_launch(run, Code(code.program, steps), *launch)
    except tw.SimulationError:
        return True
    return False


def survivors(recording, is_wanted, count):
    found = places(recording, is_wanted)
    assert len(found) >= count
    return [f"{recording[1].steps[at].line}" for at in found if not is_reported(recording, at)]


def is_a(kind):
    return lambda step: isinstance(step.instruction, kind)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.exhaustive
def test_the_original_draws_no_report(target):
    assert not is_reported(recorded(target))


@pytest.mark.parametrize("target", [pytest.param(t, marks=[pytest.mark.exhaustive] * (t != "sm_80")) for t in TARGETS])
def test_each_wait_for_another_block(target):
    assert not survivors(recorded(target), is_a(AwaitCount), COUNTER_WAITS)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.exhaustive
def test_each_sync_that_passes_a_wait_on_to_the_other_warps(target):
    wide = recorded(target, **WIDE)
    syncs, waits = places(wide, is_a(SyncBarrier)), places(wide, is_a(AwaitCount))
    following = [wide[1].steps[min(at for at in syncs if at > wait)] for wait in waits]
    assert not is_reported(wide)
    assert not survivors(wide, following.__contains__, COUNTER_WAITS)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.exhaustive
def test_each_signal(target):
    assert not survivors(recorded(target), is_a(Atomic), COUNTER_WAITS)


@pytest.mark.parametrize("target", TARGETS[2:])
@pytest.mark.exhaustive
def test_each_wait_for_the_ring(target):
    assert not survivors(recorded(target), is_a(WaitPhase), 2 * COUNTER_WAITS)
