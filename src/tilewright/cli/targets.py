"""`tilewright targets`."""

from __future__ import annotations

from tilewright.cli.output import print_table
from tilewright.targets import TARGETS, Feature, Target

HEADINGS = ("target", "family", "shared memory", "streams load by", "16-bit mma", "also has", "verified")
_MULTIPLIES = {
    Feature.TCGEN05: "tcgen05",
    Feature.WGMMA: "wgmma",
    Feature.MMA_AMPERE: "mma.sync m16n8k16",
    Feature.MMA_TURING: "mma.sync m16n8k8",
    Feature.MMA_VOLTA: "mma.sync m8n8k4",
    Feature.NONE: "FMA",
}
_LOADS = {Feature.TMA: "TMA", Feature.CP_ASYNC: "cp.async", Feature.NONE: "registers"}
_EXTRAS = {Feature.BF16: "bf16", Feature.FP8: "fp8", Feature.CLUSTERS: "clusters", Feature.MULTICAST: "multicast"}


def _verified(target: Target) -> str:
    """The project's GPU is an H100. Every target also runs in the simulator, and builds."""
    if target.capability == 90:
        return "natively"
    if target.capability < 90:
        return "on a newer GPU (H100)"
    if target.has(Feature.TCGEN05):
        return "in the simulator only"
    return "its program on an H100; never natively"


def row(target: Target) -> list[str]:
    loads, multiplies = (
        next(name for has, name in table.items() if target.has(has)) for table in (_LOADS, _MULTIPLIES)
    )
    extras = ", ".join(name for feature, name in _EXTRAS.items() if target.has(feature))
    return [
        target.name,
        target.family,
        f"{target.shared_bytes // 1024} KB",
        loads,
        multiplies,
        extras,
        _verified(target),
    ]


def targets() -> None:
    """Show what each target has, and how its programs were verified."""
    print_table(HEADINGS, map(row, TARGETS.values()))
