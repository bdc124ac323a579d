import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import dtypes


def test_a_copy_is_the_same_type():
    for dtype in dtypes.ALL:
        assert copy.deepcopy(dtype) is dtype
        assert pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize(
    "other", [torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), "bf16", "bfloat16"], ids=repr
)
def test_other_libraries_types_compare_equal(other):
    assert [dtype for dtype in dtypes.ALL if dtype == other] == [tw.bfloat16]
    assert tw.bfloat16 in (None, 16, other)


def test_a_kernel_builds_for_tensors_with_no_data():
    clear = tw.kernel(lambda x: tw.store(x.tile(256, 0), tw.zeros(256, x.dtype)))
    sources = [
        [clear.build("sm_80", x[start : start + 512]).source for start in (0, 1)]
        for x in (torch.empty(1024, device="meta"), torch.empty(1024))
    ]
    assert sources[0] == sources[1]
    assert sources[0][0] != sources[0][1]
