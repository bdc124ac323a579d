"""The families' RMS norms, alone and with the residual that comes before them."""

from typing import Any

import torch
from torch import Tensor, nn

import tilewright.kernels.sharding  # noqa: F401 (sequence parallelism hands the norms DTensors)
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.rows.norm_op import rms_norm
from tilewright.models.acceleration.forked_norm import forked_rms_norm
from tilewright.models.acceleration.fp8_inputs import offer
from tilewright.models.acceleration.linears import first_in_fp8
from tilewright.models.acceleration.precision import is_autocast, without_autocast
from tilewright.models.acceleration.replacing import Replacement, is_bare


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


def add_and_norm(norm: Any, branch: Tensor, residual: Tensor, following: Any) -> tuple[Tensor, Tensor]:
    """`norm(residual + branch)` for the `following` module, and that sum."""
    if not (_is_fusable(norm, branch) and (branch.dtype == residual.dtype or is_autocast(branch))):
        total = residual + branch
        return norm(total), total
    if _is_eager(branch, residual) and (linears := _takers_of_fp8(following, branch)):
        return _norm_and_sum(norm, branch, residual, linears)
    return norm.normalized(branch, residual)  # type: ignore[no-any-return]


def norm_and_residual(norm: Any, x: Tensor, following: Any) -> tuple[Tensor, Tensor]:
    """`norm(x)` and `x`. The norm's backward pass adds the residual's gradient, which saves autograd a pass."""
    if _is_eager(x) and _is_fusable(norm, x):
        linears = _takers_of_fp8(following, x)
        if linears or x.requires_grad:
            return _norm_and_sum(norm, x, None, linears)
    return norm(x), x


def _is_eager(*tensors: Tensor) -> bool:
    return not torch.compiler.is_compiling() and all(type(each) is Tensor for each in tensors)


def _takers_of_fp8(following: Any, x: Tensor) -> list[Any]:
    """An inference tensor has no version, which would tell whether the two forms still agree."""
    return [] if following is None or not x.numel() or torch.is_inference_mode_enabled() else first_in_fp8(following)


def _norm_and_sum(norm: Any, x: Tensor, residual: Tensor | None, in_fp8: list[Any]) -> tuple[Tensor, Tensor]:
    scale, epsilon = norm.scale_and_epsilon()
    trains = torch.is_grad_enabled() and any(each.weight.requires_grad for each in in_fp8)
    settings = False, float(epsilon), 0.0, False, x.shape[-1]
    out, total, _, *rounded = forked_rms_norm(x, scale, residual, settings, bool(in_fp8), trains)
    if rounded:
        offer(out, rounded)
    return out, total
