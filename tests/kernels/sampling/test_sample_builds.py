"""The sampler compiles without spills. The arrays are never touched, so they take no memory."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched

import tilewright as tw
from tilewright import ops


def builds():
    yield from ((target, 4, 128256, tw.bfloat16) for target in BUILDABLE)
    for target in {"sm_70", "sm_75", "sm_90"} & set(BUILDABLE):
        shapes = (64, 128256), (200, 151936), (8, 50257), (8, 32000), (8, 1000)
        yield from ((target, *shape, dtype) for shape in shapes for dtype in (tw.float16, tw.float32))


QUICK = "sm_60" if "sm_60" in BUILDABLE else "sm_90", 4


@pytest.mark.parametrize(
    ("target", "rows", "vocabulary", "dtype"),
    [
        pytest.param(*case, marks=[] if case[:2] == QUICK else pytest.mark.exhaustive)
        for case in sorted(builds(), key=str)
    ],
    ids=str,
)
def test_no_spills_and_no_notes(target, rows, vocabulary, dtype):
    each, logits = np.empty(rows, np.float32), np.empty((rows, vocabulary), dtype.numpy)
    with launched() as programs, tw.simulate(target, sms=132):
        ops.sample(logits, temperature=each, top_k=np.empty(rows, np.int32), top_p=each, min_p=each)
    assert [(binary.spill_bytes, binary.notes) for binary in compiled(programs)] == [(0, [])] * 2
