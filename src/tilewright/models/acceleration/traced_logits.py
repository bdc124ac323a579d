"""Unbuilt logits inside torch.compile, whose graphs can neither make an `UnbuiltLogits` nor return one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tilewright.models.acceleration.logits import capped_product, conversion, logits_for_column
from tilewright.models.masks import QUESTIONS

CAN_BE_TRACED = torch.__version__ >= "2.11"  # before, a compiled `autograd.Function` would read the stand-in


class _Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    dtype: torch.dtype  # of the product
    softcap: float | None
    first_column: Tensor


class TracedLogits(Tensor):
    """An operation on it puts the product into the graph. If it outlives the graph, it becomes an `UnbuiltLogits`."""

    # The operands, the one element that it is a view of, and the product once that is in the graph.
    state: tuple[_Operands, Tensor, Tensor | None]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __setattr__(self, name: str, value: Any) -> None:
        """Dynamo only notes an assignment to a tensor, and makes the last one when the graph has run."""
        if name != "state":
            super().__setattr__(name, value)
            return
        operands, element, built = value
        logits = logits_for_column(*operands).to(element.dtype) if built is None else built.view_as(built)
        torch.utils.swap_tensors(self, logits)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.is_grad_enabled():  # as in an `autograd.Function`, whose gradient would never reach the product
            torch._dynamo.graph_break(msg="The logits are read with gradients off. Pass output_logits=True.")
        if func in QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (dtype := conversion(func, args, kwargs)) and args[0].state[-1] is None:
            return _stand_in(args[0].state[0], dtype)
        args, kwargs = tree_map_only(cls, _built, (args, kwargs))
        return func(*args, **kwargs)


def _built(logits: TracedLogits) -> Tensor:
    operands, element, built = logits.state
    if built is None:
        built = capped_product(operands.hidden, operands.weight, operands.dtype, operands.softcap).to(element.dtype)
        logits.state = operands, element, built
    return built


def _stand_in(operands: _Operands, dtype: torch.dtype) -> TracedLogits:
    """A view of another of the graph's outputs, or the backward pass would be given zeros of the logits' size."""
    hidden, weight = operands.hidden, operands.weight
    element = ((hidden if hidden.requires_grad else weight).flatten()[:1] + torch.nan).to(dtype)
    logits = element.expand(*hidden.shape[:-1], weight.shape[0]).as_subclass(TracedLogits)
    logits.state = operands, element, None
    return logits


def traced_logits(hidden: Tensor, weight: Tensor, dtype: torch.dtype, softcap: float | None) -> Any:
    return _stand_in(_Operands(hidden, weight, dtype, softcap, weight.detach()[:, 0].clone()), dtype)
