"""The decoding kernel fits, with no spills, at the sizes of real models."""

import pytest

import tilewright as tw
from tilewright.kernels.decoder.arguments import ModelShape
from tilewright.kernels.decoder.builds import LLAMA_1B, LLAMA_8B, built

pytestmark = pytest.mark.exhaustive

LLAMA_70B = ModelShape(8192, 28672, 64, 8, 128, 128256, 1e-5)
SIXTEEN_ON_ONE = ModelShape(2048, 8192, 32, 2, 64, 32000, 1e-5)


@pytest.mark.parametrize(
    ("target", "shape", "is_int4"),
    [
        *((target, LLAMA_8B, False) for target in ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")),
        ("sm_90", LLAMA_1B, False),
        ("sm_90", SIXTEEN_ON_ONE, False),
        ("sm_90", LLAMA_70B, True),
        ("sm_80", LLAMA_1B, True),
    ],
)
def test_it_fits_with_every_filter(target, shape, is_int4):
    with tw.simulate(target):
        binary = built(tw.float16 if target == "sm_75" else tw.bfloat16, shape, is_int4=is_int4, filters=True)
    assert binary.spill_bytes == 0
    assert not [note for note in binary.notes if "mma.sync" not in note]
