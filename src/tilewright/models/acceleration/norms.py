"""The families' RMS norms, alone and with the residual that comes before them."""

from typing import Any

import torch
from torch import Tensor, nn

import tilewright.kernels.sharding  # noqa: F401 (sequence parallelism hands the norms DTensors)
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.rows.norm_op import norm_backward, norm_forward, rms_norm
from tilewright.models.acceleration.precision import is_autocast, without_autocast
from tilewright.models.acceleration.replacing import Replacement, is_bare
from tilewright.runtime.op import op


class Norm(Replacement):
    """Under autocast it keeps its input's type: the arithmetic is float32 anyway, and a product comes next."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.normalized(hidden_states)  # type: ignore[no-any-return]

    def scale_and_epsilon(self) -> tuple[Tensor, float]:
        return self.weight, self.variance_epsilon

    def keeps_type(self, x: Tensor) -> bool:
        return True

    def normalized(self, x: Tensor, residual: Tensor | None = None) -> Any:
        x = x if self.keeps_type(x) else x.to(torch.promote_types(x.dtype, self.weight.dtype))
        with without_autocast(x):
            return rms_norm(x, x.shape[-1], *self.scale_and_epsilon(), residual=residual)


class PromotingNorm(Norm):
    """Llama's, whose result takes the type of a wider weight."""

    def keeps_type(self, x: Tensor) -> bool:
        return x.dtype == self.weight.dtype or is_autocast(x)


class ZeroCenteredNorm(Norm):
    """Gemma's, whose weight is the scale less 1."""

    eps: float

    def scale_and_epsilon(self) -> tuple[Tensor, float]:
        return self.weight.float() + 1, self.eps


class GatedNorm(Replacement):
    """That of Qwen3-Next's recurrent layers."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Any:
        with without_autocast(hidden_states):
            normed = rms_norm(hidden_states, hidden_states.shape[-1], self.weight, self.variance_epsilon)
        return gated_activation(gate.to(normed.dtype), normed)


def _is_fusable(norm: nn.Module, x: Tensor) -> bool:
    return isinstance(norm, Norm) and is_bare(norm) and norm.keeps_type(x)


def add_and_norm(norm: Any, branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """`norm(residual + branch)`, and that sum."""
    if _is_fusable(norm, branch) and (branch.dtype == residual.dtype or is_autocast(branch)):
        return norm.normalized(branch, residual)  # type: ignore[no-any-return]
    total = residual + branch
    return norm(total), total


def norm_and_residual(norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """`norm(x)` and `x`. The norm's backward pass adds the residual's gradient, which saves autograd a pass."""
    if type(x) is Tensor and x.requires_grad and not torch.compiler.is_compiling() and _is_fusable(norm, x):
        scale, epsilon = norm.scale_and_epsilon()
        return _forked_norm(x, scale, (False, float(epsilon), 0.0, False, x.shape[-1]))[:2]
    return norm(x), x


def _forked_gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    (x, scale, gain, settings), (d_out, d_residual, _) = saved, gradient
    if d_out is None:
        return {"x": d_residual, "scale": None}
    types = x.dtype, None, scale.dtype if wanted.scale else None, None
    d_x, _, d_scale, _ = norm_backward(x, scale, None, gain, None, d_out, d_residual, settings, types)
    return {"x": d_x, "scale": d_scale}


@op(
    backward=_forked_gradients,
    save=lambda result, x, scale, settings: (x, scale, result[2], settings),
    name="forked_rms_norm",
)
def _forked_norm(x: Tensor, scale: Tensor, settings: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor]:
    out, _, _, gain = norm_forward(x, scale, None, None, None, settings, True)
    return out, x.view_as(x), gain
