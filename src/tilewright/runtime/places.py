"""Where kernels run: on the GPU that holds their tensors, or in the simulator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.cuda import driver
from tilewright.errors import InvalidValueError
from tilewright.isa.signals import MOST_RANKS
from tilewright.runtime.timeline.recording import Timeline
from tilewright.simulator.fabric import Link
from tilewright.simulator.run import Run, machine_of
from tilewright.targets import Target, TargetName, as_target, nearest_target


class Profiled(NamedTuple):
    timeline: Timeline
    target: Target | None


@dataclass(frozen=True, eq=False)
class Rehearsal:
    """Ops are planned for a GPU that need not be there. Nothing runs, and the builds that they need are collected."""

    device: driver.Device
    is_for_all_sizes: bool = True  # or else for those of its calls, and what other sizes would have to wait for
    builds: dict[Path, Callable[[], object]] = field(default_factory=dict)
    _plans: dict[Any, Any] = field(default_factory=dict)


Choice = Run | Target | Profiled | Rehearsal | None
chosen: ContextVar[Choice] = ContextVar("place", default=None)


@contextmanager
def choosing(choice: Choice) -> Iterator[None]:
    token = chosen.set(choice)
    try:
        yield
    finally:
        chosen.reset(token)


def target(name: TargetName) -> AbstractContextManager[None]:
    """Inside it, kernels use that target's program, compiled for the GPU at hand."""
    outer = chosen.get()
    return choosing(outer._replace(target=as_target(name)) if isinstance(outer, Profiled) else as_target(name))


@contextmanager
def profile(*, block: int = 0) -> Iterator[Timeline]:
    """Inside it, kernels record when each role of that block waits, and for what. Its end waits for the GPU."""
    if not isinstance(block, int) or block not in range(2**31):
        raise InvalidValueError(f"block is a block's index in the grid, from 0 on; not {block!r}.")
    timeline, outer = Timeline(block), chosen.get()
    if isinstance(outer, Profiled) or (isinstance(outer, Run) and outer._timeline):
        raise InvalidValueError("One tw.profile cannot stand inside another.")
    assert not isinstance(outer, Rehearsal)
    if isinstance(outer, Run):
        outer._timeline = timeline
    try:
        with choosing(outer if isinstance(outer, Run) else Profiled(timeline, outer)):
            yield timeline
    finally:
        if isinstance(outer, Run):
            outer._timeline = None
    timeline._end()


@contextmanager
def simulate(
    target: TargetName = "sm_90",
    *,
    exact: bool = False,
    sms: int = 4,
    spin_limit: int = 100_000,
    check: bool = True,
    size_limit: int = 2**24,
    devices: int = 1,
    multicast: bool = True,
    schedules: int = 6,
    seed: int | None = None,
) -> Iterator[Run]:
    """Inside it, kernels run on the CPU, on NumPy arrays or CPU torch tensors.

    `exact` rounds in the tensor cores as the hardware does, and is slower. `sms` is how many SMs the simulated
    GPU has. After `spin_limit` polls with no change to what they read, a kernel counts as deadlocked.
    `check=False` leaves out the search for races. A call with more tensor elements, or more threads, than
    `size_limit` is refused. `run.on_each_device` uses `devices` GPUs, whose switch may have `multicast`.
    A kernel with flags, tickets or counters is run in that many `schedules`, or only in the one with this `seed`.
    """
    if sms < 1 or spin_limit < 1:
        raise InvalidValueError(f"sms and spin_limit must be at least 1, not {sms} and {spin_limit}.")
    if devices not in range(1, MOST_RANKS + 1):
        raise InvalidValueError(f"devices is 1 to {MOST_RANKS}, not {devices!r}.")
    if not (isinstance(schedules, int) and schedules >= 1 and (seed is None or (isinstance(seed, int) and seed >= 0))):
        raise InvalidValueError(f"schedules is an int from 1 on, and seed from 0 on; not {schedules!r} and {seed!r}.")
    if isinstance(chosen.get(), Profiled):
        raise InvalidValueError("tw.simulate cannot stand inside tw.profile.", "Put tw.profile inside it.")
    links, seeds = [Link() for _ in range(devices)], range(schedules) if seed is None else range(seed, seed + 1)
    run = Run(as_target(target), exact, sms, spin_limit, check, size_limit, links, multicast, seeds)
    with choosing(run):
        yield run


@dataclass(frozen=True)
class Place:
    target: Target
    machine: driver.Device | Run
    is_current: bool = False  # whether the caller's context is the machine's
    timeline: Timeline | None = None
    rehearsal: Rehearsal | None = None

    @property
    def sms(self) -> int:
        return machine_of(self.machine)[1] if isinstance(self.machine, Run) else self.machine.sms


def place_for(devices: dict[str, int | None], stream: int = 0) -> Place:
    """`devices` has, for each named tensor, its GPU's index or None."""
    choice = chosen.get()
    if isinstance(choice, Rehearsal):
        return Place(nearest_target(choice.device.capability), choice.device, rehearsal=choice)
    where = {name: "the CPU" if index is None else f"GPU {index}" for name, index in devices.items()}
    if len(set(where.values())) > 1:
        raise InvalidValueError(
            "Tensors must be on one device, but " + ", ".join(f"`{n}` is on {w}" for n, w in where.items()) + "."
        )
    index = next(iter(devices.values()), None if isinstance(choice, Run) else 0)
    if isinstance(choice, Run):
        if index is not None:
            raise InvalidValueError(f"tw.simulate takes arrays on the CPU, and these are on GPU {index}.")
        return Place(machine_of(choice)[0], choice, timeline=choice._timeline)
    if index is None:
        raise InvalidValueError(
            "These arrays are on the CPU.",
            'Move them to a GPU, or run in the simulator: `with tw.simulate("sm_90"):`.',
        )
    device = driver.device_for(index, stream)
    timeline, wanted = choice if isinstance(choice, Profiled) else (None, choice)
    return Place(wanted or nearest_target(device.capability), device, device.is_current, timeline)
