"""Products, and the layers that are made of them: by tokens, by columns, or along the depth with a sum to follow."""

from typing import Any

from tilewright.kernels.cross_entropy.op import loss_and_sums
from tilewright.kernels.fp8_linear.op import linear_forward
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.gated_mlp.op import mlp_forward
from tilewright.kernels.gemm.op import matmul
from tilewright.kernels.moe.op import moe_forward
from tilewright.kernels.moe.plans import Settings
from tilewright.kernels.sharding.broadcasting import cut_along
from tilewright.runtime.op import Splits


def _of_matmul(a: Any, b: Any, bias: Any, activation: Any, epilogue: Any, epilogue_inputs: Any, **_: Any) -> Splits:
    if a.ndim < 2 or b.ndim < 2 or epilogue_inputs:
        return
    yield {"b": -1} | cut_along(-1, bias=bias), -1
    if activation is None and epilogue is None:
        yield {"a": -1, "b": -2, "bias": "sum"}, "sum"
    yield {"a": -2} | cut_along(-2, bias=bias), -2
    for axis in range(-max(a.ndim, b.ndim), -2):
        if operands := cut_along(axis, a=a, b=b):
            yield operands | cut_along(axis, bias=bias), axis


def _of_linear(**_: Any) -> Splits:
    yield {"weight": 0, "bias": 0}, 1
    yield {"x": 1, "weight": 1, "bias": "sum"}, "sum"
    yield {"x": 0}, 0


def _of_mlp(**_: Any) -> Splits:
    yield {"w_gate": 0, "w_up": 0, "w_down": 1, "residual": "sum"}, "sum"
    yield {"x": 0, "residual": 0}, 0


def _of_activation(gate: Any, **_: Any) -> Splits:
    for axis in range(gate.ndim):
        yield {"gate": axis, "up": axis}, axis


def _of_loss(settings: tuple[Any, ...], **_: Any) -> Splits:
    """Only by tokens, so a weight that is cut along the vocabulary is gathered."""
    yield {"x": 0, "labels": 0}, 0 if settings[1] == "none" else "sum"


def _with_count_of_labels(labels: Any, num_items_in_batch: Any, settings: tuple[Any, ...], **_: Any) -> dict[str, Any]:
    """A mean is over the labels of all ranks."""
    ignore_index, reduction = settings[:2]
    is_mean = reduction == "mean" and num_items_in_batch is None
    return {"num_items_in_batch": (labels != ignore_index).sum()} if is_mean else {}


def _of_moe(settings: tuple[Any, ...], **_: Any) -> Splits:
    yield {"x": 0, "experts": 0, "weights": 0}, 0
    if Settings(*settings).interleaved:  # else a rank's rows of `w_up` would not hold both halves of its gates
        yield {"w_down": 2, "w_up": 1, "bias_up": 1, "bias_down": "sum"}, "sum"


matmul.register_splits(_of_matmul)
linear_forward.register_splits(_of_linear)
mlp_forward.register_splits(_of_mlp)
gated_activation.register_splits(_of_activation)
loss_and_sums.register_splits(_of_loss, before=_with_count_of_labels)
moe_forward.register_splits(_of_moe)
