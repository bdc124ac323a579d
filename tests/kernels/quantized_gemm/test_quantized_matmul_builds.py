"""Every tile compiles, fits its target, and uses its fastest instruction. The arrays are never touched."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched
from quantized_weights import BF16, launches, product_by, random_weights

import tilewright as tw
from tilewright.kernels.quantized_gemm.costs import Choice

KINDS = {
    "int4": ("int4", 128, BF16, False),
    "largest scales": ("int8", 16, np.float32, True),
    "mxfp4": ("mxfp4", 32, None, False),
    "nvfp4": ("nvfp4", 16, None, False),
}
QUICK = {("sm_90", "int4", 8, 128), ("sm_70", "int4", 16, 64)}


def cases():
    for target in set(BUILDABLE) & {"sm_60", "sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"}:
        for launch in launches(target):
            for kind in KINDS if launch.splits == 1 else ["int4"] * (launch.splits == 2):
                is_quick = (target, kind, *launch.config[:2]) in QUICK and launch.splits == launch.config.splits == 1
                name = "-".join(map(str, (target, kind, *launch.config, *launch[1:])))
                yield pytest.param(target, kind, launch, marks=[] if is_quick else pytest.mark.exhaustive, id=name)


@pytest.mark.parametrize(("target", "kind", "launch"), sorted(cases(), key=lambda case: case.id))
def test_no_notes_and_few_spills(target, kind, launch):
    (form, group, scale_type, zeros), dtype = KINDS[kind], np.float16 if int(target[3:]) < 80 else BF16
    plain = random_weights(form, 128, 512, group, scale_type or dtype, zeros)
    with launched() as programs, tw.simulate(target):
        product_by(Choice(None, 0, *launch), np.empty((300, 512), dtype), np.empty(128, dtype), **plain, check=False)
    (binary,) = compiled([program for program in programs if "quantized_gemm" in program.name])
    assert binary.notes == []
    assert binary.spill_bytes <= (0 if kind == "int4" else 64)
