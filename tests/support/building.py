"""Compiles what an op would launch. Nothing runs, so its arrays are never touched and take no memory."""

from contextlib import contextmanager
from unittest import mock

import tilewright as tw
from tilewright.cuda import nvrtc
from tilewright.runtime import variants
from tilewright.targets import TARGETS

BUILDABLE = [target.name for target in TARGETS.values() if target.capability in nvrtc.supported_capabilities()]


@contextmanager
def launched():
    """Gives a list of the programs that would have been simulated."""
    programs = []
    with mock.patch.object(variants, "simulate_launch", lambda run, code, *_: programs.append(code.program)):
        yield programs


def compiled(programs):
    return [nvrtc.compile_program(program, program.target.capability) for program in dict.fromkeys(programs)]


def assert_builds(target, call):
    with launched() as programs, tw.simulate(target):
        call()
    for binary in compiled(programs):
        assert binary.spill_bytes <= nvrtc.HARMLESS_SPILL_BYTES
        assert target != "sm_90" or binary.notes == []
