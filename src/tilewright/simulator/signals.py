"""What the signals between ranks carry, and misuse of them."""

from __future__ import annotations

import numpy as np

from tilewright.errors import RankError, SimulationError
from tilewright.isa.signals import HALF_BITS, WORD_BYTES
from tilewright.simulator.clocks import Knowledge
from tilewright.simulator.memory import Region

_HALF = 1 << HALF_BITS


def _word(region: Region, address: int) -> tuple[int, int]:
    """Its launch and its step."""
    return divmod(int(region.read(np.array([address]), WORD_BYTES).view(np.int64)[0, 0]), _HALF)


def post(region: Region, address: int, knows: Knowledge | None, value: int) -> None:
    (launch, step), (last_launch, last_step) = divmod(value, _HALF), _word(region, address)
    if launch == last_launch and step <= last_step:
        raise SimulationError(
            f"This signals step {step} to rank {region.rank}, in a slot that has already had step {last_step}.",
            "Give each block a slot of its own, and each use of a slot a higher step.",
        )
    region.write(np.array([address]), np.array([[value]], np.int64).view(np.uint8))
    if launch != last_launch:
        region.signalled[address] = {}
    if knows:
        region.signalled[address][step] = Knowledge.nothing(-1, 0)
        region.signalled[address][step].learn(knows)


def has_come(
    region: Region, address: int, knows: Knowledge | None, wanted: int, sender: int, is_greeting: bool
) -> bool:
    """A wait learns only what the first signal that lets it pass has carried, though later ones may have come."""
    (launch, step), (last_launch, last_step) = divmod(wanted, _HALF), _word(region, address)
    if launch == last_launch and is_greeting and step != last_step:
        raise RankError(f"Rank {sender} meets with the key {last_step}, and rank {region.rank} with {step}.")
    if launch != last_launch or last_step < step:
        return False
    if knows:
        knows.learn(next(carried for each, carried in region.signalled[address].items() if each >= step))
    return True
