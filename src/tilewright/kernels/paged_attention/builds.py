"""What `tilewright build` compiles."""

import numpy as np

from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import Build, compiled
from tilewright.kernels.paged_attention.op import Settings, plan_paged_attention


def _decoding(dtype: DType) -> Binary:
    cache = np.empty((1024, 16, 8, 128), dtype.numpy)
    given = {"q": np.empty((8, 32, 128), dtype.numpy), "k_cache": cache, "v_cache": cache}
    given |= {"block_table": np.empty((8, 128), np.int32), "key_lengths": np.empty(8, np.int32)}
    absent = dict.fromkeys(("query_offsets", "sinks", "k_scale", "v_scale"))
    return compiled(plan_paged_attention, given | absent, Settings(), False)


BUILDS = {"paged_attention": Build(_decoding, "f16")}
