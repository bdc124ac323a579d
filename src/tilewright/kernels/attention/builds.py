"""What `tilewright build` compiles."""

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import Build, compiled, matrix
from tilewright.kernels.attention.backward import attention_backward
from tilewright.kernels.attention.checks import Settings
from tilewright.kernels.attention.op import named
from tilewright.kernels.attention.shapes import plan_attention, plan_attention_gradients


def _forward(dtype: DType) -> Binary:
    q = matrix(dtype, 128, (2, 16))
    return compiled(plan_attention, named(q, q, q), Settings(), False)


def _backward(dtype: DType) -> Binary:
    q, statistics = matrix(dtype, 128, (2, 16)), matrix(dtypes.float32, 1, (3, 2, 16))[..., 0]
    given = named(q, q, q) | {"out": q, "statistics": statistics, "d_out": q, "d_statistics": None}
    return compiled(plan_attention_gradients, given, Settings(), (), wanted=attention_backward)


BUILDS = {"attention": Build(_forward, "f16"), "attention_backward": Build(_backward, "f16")}
