"""What `tilewright build` compiles."""

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import Build, compiled, matrix
from tilewright.kernels.delta_rule.op import NAMES, plan_gated_delta_rule
from tilewright.kernels.delta_rule.scan import delta_scan


def _gated_delta_rule(dtype: DType) -> Binary:
    q, gate = matrix(dtype, 128, (8, 16)), matrix(dtypes.float32, 1, (8, 16))[..., 0]
    return compiled(
        plan_gated_delta_rule, dict(zip(NAMES, (q, q, q, gate, gate, None, None), strict=True)), wanted=delta_scan
    )


BUILDS = {"gated_delta_rule": Build(_gated_delta_rule)}
