"""Linear layers: in fp8, and which of them a fused op may stand in for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tilewright.kernels.fp8_linear.op import linear_of_rounded
from tilewright.models.acceleration.fp8_inputs import rounded_form
from tilewright.models.acceleration.replacing import Replacement, is_bare


class Fp8Linear(Replacement):
    weight: Tensor
    bias: Tensor | None
    uses_fp8 = True  # until the model is accelerated again without it

    def forward(self, input: Tensor) -> Any:
        if self.uses_fp8 and can_use_fp8(self):
            return _in_fp8(input, self.weight, self.bias)
        return super().forward(input)


def _in_fp8(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return linear_of_rounded(x, weight, bias, rounded_form(x))


def first_in_fp8(branch: nn.Module) -> list[Any]:
    """Those of the linear layers that take the branch's input, if they are in fp8."""
    firsts = [branch._modules.get(f"{name}_proj") for name in ("q", "k", "v", "qkv", "gate", "up", "gate_up")]
    return [base for each in firsts if is_in_fp8(base := getattr(each, "base_layer", each))]


def can_use_fp8(linear: Any) -> bool:
    return type(linear.weight) in (nn.Parameter, Tensor, DTensor)


def is_in_fp8(linear: Any) -> bool:
    return isinstance(linear, Fp8Linear) and linear.uses_fp8


def has_plain_weight(linear: Any) -> bool:
    """A subclass of Tensor may be quantised, or spread over GPUs."""
    return type(linear.weight) in (nn.Parameter, Tensor)


def is_plain(linear: Any) -> bool:
    """Whether calling it is a product with its weight, and nothing else."""
    is_linear = isinstance(linear, nn.Linear) and type(linear).forward in (nn.Linear.forward, Fp8Linear.forward)
    return is_linear and is_bare(linear) and has_plain_weight(linear)


def are_alike(linears: list[Any]) -> bool:
    """Whether they are plain, and one op can serve them all."""
    return all(is_plain(each) for each in linears) and all(_kind(each) == _kind(linears[0]) for each in linears)


def _kind(linear: Any) -> tuple[Any, ...]:
    return linear.bias is None, linear.weight.dtype, is_in_fp8(linear)


def side_by_side(linears: list[Any], x: Tensor) -> Any:
    """Each one's result, from one product. It quantises `x` once, and leaves autograd no gradients of it to add up."""
    weight = torch.cat([each.weight for each in linears])
    bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])
    results = (_in_fp8 if is_in_fp8(linears[0]) else nn.functional.linear)(x, weight, bias)
    return results.split([each.weight.shape[0] for each in linears], -1)
