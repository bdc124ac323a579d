"""Every tile compiles, fits its target, and uses its fastest instruction. The arrays are never touched."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched
from quantized_weights import BF16, FORMATS, launches, product_by, random_weights

import tilewright as tw
from tilewright import ops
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


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "target", [name for name in ("sm_60", "sm_70", "sm_75", "sm_90", "sm_120") if name in BUILDABLE]
)
@pytest.mark.parametrize("form", FORMATS)
def test_the_kernels_around_the_product(target, form):
    plain = random_weights(form, 128, 512, zeros=form.startswith("int"), act_order=True)
    with launched() as programs, tw.simulate(target):
        packed = ops.pack_weights(**plain, check=False)
        packed.unpack(), packed.dequantize(BF16)
        ops.pack_gptq(np.empty((64, 8), np.int32), np.empty((4, 1), np.int32), np.empty((4, 8), BF16), check=False)
        if target != "sm_60":
            ops.quantized_matmul(np.empty((3000, 512), BF16), packed, bias=np.empty(128, BF16))
    binaries = compiled(programs)
    assert len(binaries) >= 9
    assert [(binary.spill_bytes, binary.notes) for binary in binaries] == [(0, [])] * len(binaries)
