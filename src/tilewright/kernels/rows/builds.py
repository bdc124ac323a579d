"""What `tilewright build` compiles."""

from functools import partial

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import SIDE, Build, compiled, matrix
from tilewright.kernels.rows.norm_plans import plan_norm, plan_norm_gradients
from tilewright.kernels.rows.rotary_op import plan_rotary
from tilewright.kernels.rows.softmax_op import plan_softmax, plan_softmax_gradient


def _norm(centres: bool, dtype: DType) -> Binary:
    x = matrix(dtype)
    given = {"input": x, "weight": x[0], "bias": x[0] if centres else None, "residual": None, "seed": None}
    return compiled(plan_norm, given, (centres, None, 0.0, False, SIDE))


def _norm_backward(centres: bool, dtype: DType) -> Binary:
    x, column = matrix(dtype), matrix(dtypes.promote(dtype, dtypes.float32), 1)
    given = {"total": x, "weight": x[0], "mean": column if centres else None, "gain": column, "seed": None}
    types = dtype, None, dtype, dtype if centres else None
    return compiled(
        plan_norm_gradients, given | {"d_out": x, "d_total": None}, (centres, None, 0.0, False, SIDE), types
    )


def _rotary(dtype: DType) -> Binary:
    table = matrix(dtypes.float32, 64)
    return compiled(plan_rotary, {"x": matrix(dtype, 128, (2, 16)), "cos": table, "sin": table})


BUILDS = {
    "layer_norm": Build(partial(_norm, True)),
    "layer_norm_backward": Build(partial(_norm_backward, True)),
    "rms_norm": Build(partial(_norm, False)),
    "rms_norm_backward": Build(partial(_norm_backward, False)),
    "softmax": Build(lambda dtype: compiled(plan_softmax, {"input": matrix(dtype)})),
    "softmax_backward": Build(lambda t: compiled(plan_softmax_gradient, {"out": matrix(t), "d_out": matrix(t)})),
    "rotary": Build(_rotary),
}
