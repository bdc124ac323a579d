"""The cost model's constants for one GPU, and the files that keep them. `tilewright tune` measures them.

They decide where split-K is used, and so the last bits of a result. That makes a file a setting, and not a cache.
"""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.cuda.driver import Device
from tilewright.errors import FileError
from tilewright.targets import Target

FORMAT = 1
BUILT_IN = Path(__file__).with_name("h100.json")


class Constants(NamedTuple):
    """Times are in microseconds. Rates are shares of what `configs.py` and the device say."""

    multiplying_rate: float
    throttling: float  # how much longer a step takes when every SM is busy, and the clock drops
    memory_rate: float
    written: float  # what a byte of the result costs the memory, against one that is read
    receiving_rate: float  # the most that one SM takes from the L2
    latency: float  # of a load, which the stages in flight share
    uncrowded: float  # what loads take in a GPU that is otherwise idle, against a busy one
    sustained: float  # the share of their time that loads add after many waves, when blocks have drifted apart
    # What a row of a tile costs the L2. It answers neighbouring SMs together if they ask for the same whole line.
    alone_on_lines: float
    alone_on_halves: float
    alone_on_sectors: float
    alone_off_sectors: float
    in_cluster_on_lines: float  # clusters lie scattered, and so have fewer such neighbours
    in_cluster_on_halves: float
    in_cluster_on_sectors: float
    in_cluster_off_sectors: float
    multicast_on_lines: float  # for all its receivers together
    multicast_on_halves: float
    multicast_on_sectors: float
    multicast_off_sectors: float
    storing_rate: float
    in_ping_pong: float  # the share of an epilogue that the other warpgroup's products do not hide
    launch: float
    clusters: float  # what a launch takes longer with clusters
    sending_rate: float  # of partial sums within a cluster
    second_launch: float
    adding_rate: float  # of partial sums in memory
    # The share of the SMs that clusters can fill. Each lies within one GPC, and those differ in size.
    in_fours: float
    in_eights: float


class Factors(NamedTuple):
    """How much longer one configuration takes than the constants say."""

    multiplying: float = 1.0
    loading: float = 1.0
    loading_off_lines: float = 1.0
    waiting: float = 1.0
    storing: float = 1.0
    launch: float = 1.0


@dataclass(frozen=True, eq=False)
class Tuning:
    gpu: str
    sms: int
    target: str
    constants: Constants
    factors: Mapping[str, Factors]  # by `Config.name`

    def text(self) -> str:
        """JSON, with a line for each constant and each configuration."""
        head = {"format": FORMAT, "gpu": self.gpu, "sms": self.sms, "target": self.target}
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
        for key, table in (("constants", self.constants._asdict()), ("factors", self.factors)):
            rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in table.items())
            lines.append(f' "{key}": {{\n{rows}\n }}')
        return "{\n" + ",\n".join(lines) + "\n}\n"


def path_for(device: Device) -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CONFIG_DIR"):
        folder = Path(chosen).expanduser()
    else:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "tilewright"
    return folder / f"{re.sub('[^a-z0-9]+', '-', device.name.lower())}-{device.sms}-sms.json"


def _positive(number: Any) -> float:
    if type(number) not in (int, float) or not 0 < number < inf:
        raise ValueError(f"{number!r} is not a positive number")
    return float(number)


def read(path: Path) -> Tuning:
    hint = "Run `tilewright tune` again, or delete the file to use the built-in constants."
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}, and this release reads {FORMAT}")
        constants = Constants._make(_positive(stored["constants"][name]) for name in Constants._fields)
        factors = {name: Factors._make(map(_positive, each)) for name, each in stored["factors"].items()}
        return Tuning(stored["gpu"], stored["sms"], stored["target"], constants, factors)
    except KeyError as error:
        raise FileError(f"The tuning in {path} cannot be used: it lacks {error}.", hint) from None
    except (AttributeError, OSError, TypeError, ValueError) as error:
        raise FileError(f"The tuning in {path} cannot be used: {error}.", hint) from None


def write(path: Path, tuning: Tuning) -> None:
    """By a rename, so that no other process sees half of it."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(tuning.text())
        partial.replace(path)
    except OSError as error:
        hint = "Set TILEWRIGHT_CONFIG_DIR to a folder that can be written."
        raise FileError(f"{path} cannot be written: {error.strerror}.", hint) from None
    finally:
        with suppress(OSError):
            partial.unlink()


@cache
def built_in() -> Tuning:
    return read(BUILT_IN)


@cache
def _stored(path: Path) -> Tuning | None:
    """Read once, so that a process keeps its bits while another tunes."""
    return read(path) if os.path.exists(path) else None


def tuning_for(device: Device, target: Target) -> Tuning:
    own = _stored(path_for(device))
    return own if own and own.target == target.name else built_in()
