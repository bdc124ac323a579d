"""The ops' backward passes for torch's autograd. Imported only once a tensor needs a gradient."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tilewright.errors import InvalidValueError
from tilewright.ops.matrix_product import matmul
from tilewright.runtime.places import choosing, chosen


def _summed_product(a: torch.Tensor, b: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`a @ b`, summed over the batch axes that `like` was broadcast along, by making them part of the depth."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    kept = (1,) * (len(batch) + 2 - like.ndim) + like.shape[:-2]
    summed = [axis for axis, size in enumerate(kept) if size != batch[axis]]

    def folded(x: torch.Tensor) -> torch.Tensor:
        beside_depth = list(range(-1 - len(summed), -1))
        return x.expand(*batch, -1, -1).movedim(summed, beside_depth).flatten(-1 - len(summed))

    product: torch.Tensor = matmul(folded(a), folded(b.mT).mT)
    return product.reshape(like.shape)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: torch.Tensor, b: torch.Tensor, out_dtype: object) -> Any:
        context.save_for_backward(a, b)
        context.choice = chosen.get()  # the backward pass runs later, and on another thread
        return matmul(a, b, out_dtype=out_dtype)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b = context.saved_tensors
        left, right, gradient = a, b, gradients[0].to(a.dtype)
        if b.ndim == 1:
            right, gradient = b.unsqueeze(1), gradient.unsqueeze(-1)
        if a.ndim == 1:
            left, gradient = a.unsqueeze(0), gradient.unsqueeze(-2)
        with choosing(context.choice):
            of_a = _summed_product(gradient, right.mT, left).reshape(a.shape) if context.needs_input_grad[0] else None
            of_b = _summed_product(left.mT, gradient, right).reshape(b.shape) if context.needs_input_grad[1] else None
        return of_a, of_b, None


def matmul_with_gradients(a: torch.Tensor, b: torch.Tensor, out_dtype: object, out: object) -> Any:
    if out is not None:
        raise InvalidValueError("An operand requires a gradient, and matmul with out= records none.")
    return _Matmul.apply(a, b, out_dtype)  # type: ignore[no-untyped-call]
