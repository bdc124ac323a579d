"""The GPU generations that a program can be built for, and what each one has."""

import re
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from tilewright.errors import InvalidValueError, UnsupportedError

REGISTER_FILE = 65536  # the 32-bit registers of an SM, on every target
LARGEST_CLUSTER = 8  # in blocks

CudaVersion = tuple[int, int]
OLDEST_CUDA: CudaVersion = (12, 6)  # of the compilers that Tilewright works with


class Feature(Flag):
    """A group of instructions that targets have or lack together."""

    NONE = 0
    MMA_VOLTA = auto()
    MMA_TURING = auto()
    MMA_AMPERE = auto()
    MMA_FP8 = auto()
    MMA_WIDE_F64 = auto()
    MMA_F8F6F4 = auto()
    LDMATRIX = auto()
    STMATRIX = auto()
    CP_ASYNC = auto()
    MBARRIER = auto()
    BF16 = auto()
    FP8 = auto()
    TMA = auto()
    CLUSTERS = auto()
    MULTICAST = auto()
    SETMAXNREG = auto()
    WGMMA = auto()
    TCGEN05 = auto()
    TCGEN05_INT8 = auto()
    DEPENDENT_LAUNCH = auto()
    CACHE_HINTS = auto()
    F16_PAIRS = auto()  # arithmetic on two at a time, at full speed
    ATOMIC_F16 = auto()
    ATOMIC_BF16 = auto()
    MULTIMEM = auto()
    MEMORY_ORDERS = auto()  # acquire and release, and lanes that go on while others of their warp spin


@dataclass(frozen=True, eq=False)
class Target:
    capability: int
    family: str
    shared_bytes: int  # the most that one block can have
    features: Feature
    first_cuda: CudaVersion = OLDEST_CUDA  # the releases whose compilers build for it
    last_cuda: CudaVersion | None = None

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def require(self, feature: Feature, what: str) -> None:
        if not self.has(feature):
            having = [target.name for target in TARGETS.values() if target.has(feature)]
            which = "only" if len(having) == 1 else "first"
            raise UnsupportedError(f"{self} does not have {what}; the {which} target that does is {having[0]}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return as_target, (self.name,)  # a copy must be the same object

    def __repr__(self) -> str:
        return self.name


_VOLTA = Feature.MMA_VOLTA | Feature.F16_PAIRS | Feature.ATOMIC_F16 | Feature.MEMORY_ORDERS
_TURING = _VOLTA | Feature.MMA_TURING | Feature.LDMATRIX
_AMPERE = _TURING | Feature.MMA_AMPERE | Feature.CP_ASYNC | Feature.MBARRIER | Feature.BF16 | Feature.CACHE_HINTS
_ADA = _AMPERE | Feature.MMA_FP8 | Feature.FP8
_WITH_TMA = _ADA | Feature.MMA_WIDE_F64 | Feature.STMATRIX | Feature.TMA | Feature.CLUSTERS | Feature.SETMAXNREG
_WITH_TMA |= Feature.DEPENDENT_LAUNCH | Feature.ATOMIC_BF16 | Feature.MULTIMEM
_TENSOR_MEMORY = _WITH_TMA | Feature.MULTICAST | Feature.TCGEN05

TARGETS = {
    target.capability: target
    for target in (
        Target(60, "Pascal", 48 * 1024, Feature.NONE, last_cuda=(12, 9)),
        Target(61, "Pascal", 48 * 1024, Feature.NONE, last_cuda=(12, 9)),
        Target(70, "Volta", 96 * 1024, _VOLTA, last_cuda=(12, 9)),
        Target(72, "Volta", 96 * 1024, _VOLTA, last_cuda=(12, 9)),
        Target(75, "Turing", 64 * 1024, _TURING),
        Target(80, "Ampere", 163 * 1024, _AMPERE),
        Target(86, "Ampere", 99 * 1024, _AMPERE),
        Target(87, "Ampere", 163 * 1024, _AMPERE),
        Target(88, "Ampere", 99 * 1024, _AMPERE, first_cuda=(13, 0)),
        Target(89, "Ada", 99 * 1024, _ADA),
        Target(90, "Hopper", 227 * 1024, _WITH_TMA | Feature.MULTICAST | Feature.WGMMA),
        Target(100, "Blackwell", 227 * 1024, _TENSOR_MEMORY | Feature.TCGEN05_INT8, first_cuda=(12, 8)),
        # CUDA 13 renamed this chip sm_110.
        Target(
            101, "Blackwell", 227 * 1024, _TENSOR_MEMORY | Feature.TCGEN05_INT8, first_cuda=(12, 8), last_cuda=(12, 9)
        ),
        Target(103, "Blackwell", 227 * 1024, _TENSOR_MEMORY, first_cuda=(12, 9)),
        Target(107, "Rubin", 227 * 1024, _TENSOR_MEMORY, first_cuda=(13, 4)),
        Target(110, "Blackwell", 227 * 1024, _TENSOR_MEMORY | Feature.TCGEN05_INT8, first_cuda=(13, 0)),
        Target(120, "Blackwell", 99 * 1024, _WITH_TMA | Feature.MMA_F8F6F4, first_cuda=(12, 8)),
        Target(121, "Blackwell", 99 * 1024, _WITH_TMA | Feature.MMA_F8F6F4, first_cuda=(12, 9)),
    )
}

TargetName = Target | str | int | float


def as_target(name: TargetName) -> Target:
    """Takes "sm_90", "sm_90a", "SM90", 90 or 9.0."""
    if isinstance(name, Target):
        return name
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", str(name).strip().lower())
    capability = int(match[1] + match[2]) if match else 0
    if capability not in TARGETS:
        known = ", ".join(target.name for target in TARGETS.values())
        raise InvalidValueError(f"{name!r} is not a target.", f"The targets are {known}.")
    return TARGETS[capability]


def nearest_target(capability: int) -> Target:
    """The newest target whose programs a GPU of this compute capability can run."""
    if capability < min(TARGETS):
        raise UnsupportedError(f"This GPU is sm_{capability}; Tilewright needs sm_60 (Pascal) or newer.")
    if capability in TARGETS:
        return TARGETS[capability]
    if capability // 10 in (10, 11):
        return TARGETS[103]  # its programs use only what PTX promises to every chip of those two families
    if capability > 90:
        # Hopper and data-centre Blackwell have instructions that are theirs alone; the library's sm_120
        # programs use none of them.
        return TARGETS[120]
    return TARGETS[max(known for known in TARGETS if known < capability)]


def architecture(capability: int) -> str:
    """The compiler's name for a chip, with that chip's own instructions enabled."""
    return f"sm_{capability}{'a' if capability >= 90 else ''}"
