"""Compiling paged attention with no GPU. It needs no torch, so it runs with NVRTC 12 too."""

import warnings

import ml_dtypes
import pytest
from building import BUILDABLE, compiled, launched
from machines import Machine
from paged_caches import served

from tilewright.cuda import nvrtc
from tilewright.targets import as_target

USUAL, LATENT = {"sizes": (128, 128)}, {"sizes": (576, 512), "is_latent": True, "page_size": 64}
FP8 = {"cache_dtype": ml_dtypes.float8_e4m3fn}
CASES = {
    "decoding": USUAL,
    "pages of 1": USUAL | {"page_size": 1},
    "several queries": USUAL | {"queries": [16, 16]},
    "mixed": USUAL | {"queries": [1, 40]},
    "mixed, size 64": {"queries": [1, 40]},
    "mixed, size 256": {"queries": [1, 40], "sizes": (256, 256)},
    "fp8": USUAL | FP8,
    "fp8, mixed": USUAL | FP8 | {"queries": [1, 40]},
    "MLA, 16 heads": LATENT | {"heads": (16, 1)},
    "MLA, 128 heads": LATENT | {"heads": (128, 1)},
    "MLA, fp8": LATENT | FP8 | {"heads": (128, 1)},
}
TARGETS = [name for name in ("sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120") if name in BUILDABLE]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(
            target,
            name,
            marks=[] if (target, name) == ("sm_90", "decoding") else [pytest.mark.exhaustive],
        )
        for target in TARGETS
        for name in CASES
    ],
)
@pytest.mark.exhaustive
def test_the_kernels_fit_and_do_not_spill(target, name):
    with launched() as built:
        served([300, 300], **CASES[name]).run(Machine(target, False))
    is_stated_limit = (target, name) == ("sm_70", "MLA, fp8")
    with warnings.catch_warnings():
        if is_stated_limit:
            warnings.filterwarnings("ignore", "(?s).* spills ")
        binaries = compiled(built)
    for binary in binaries:
        assert binary.shared_bytes <= as_target(target).shared_bytes
        assert binary.spill_bytes <= (160 if is_stated_limit else nvrtc.HARMLESS_SPILL_BYTES)
