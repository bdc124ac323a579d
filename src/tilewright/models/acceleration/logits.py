"""The logits of a call whose loss was found without them. They are worked out if somebody reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tilewright.errors import UnsupportedError
from tilewright.models.masks import QUESTIONS

# FSDP asks for each output's type, and hooks those that have a gradient.
_NEED_NO_ELEMENTS = QUESTIONS | {Tensor.register_hook, Tensor.retain_grad, torch.is_floating_point}


def capped_product(hidden: Tensor, weight: Tensor, dtype: torch.dtype, softcap: float | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits = nn.functional.linear(hidden.to(dtype), weight.to(dtype))
        return logits if softcap is None else torch.tanh(logits / softcap) * softcap


@dataclass(frozen=True)
class _Recipe:
    hidden: Tensor
    weight: Tensor
    dtype: torch.dtype  # of the product
    softcap: float | None
    version: int
    first_column: Tensor | None  # a fused optimizer changes the weight, and not its version

    def product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        has_memory = self.first_column is not None and _has_memory(self.weight)
        if not (has_memory and self.weight._version == self.version and self._has_same_column()):
            raise UnsupportedError(
                "This call found its loss without the logits, and the head's weight has since been "
                f"{'changed' if has_memory else 'freed'}.",
                "Pass output_logits=True to the model, which then computes them at once.",
            )
        return capped_product(hidden, weight, self.dtype, self.softcap)

    def _has_same_column(self) -> bool:
        assert self.first_column is not None
        return torch.allclose(self.weight.detach()[:, 0], self.first_column, rtol=0, atol=0, equal_nan=True)


def _has_memory(weight: Tensor) -> bool:
    """FSDP frees a weight's storage between its uses."""
    return weight.untyped_storage().size() > 0


class UnbuiltLogits(Tensor):
    """It has a shape and a place in autograd's graph, and gets its elements when an operation needs them."""

    recipe: _Recipe
    elements: Tensor | None
    built: Tensor | None  # the elements, with their history. It is kept since the caller may change it in place

    def build(self) -> Tensor:
        if self.built is None:
            with torch.enable_grad():
                self.built = _Built.apply(self)  # type: ignore[no-untyped-call]
        return self.built

    def values(self) -> Tensor:
        if self.elements is None:
            with torch.no_grad():
                self.elements = self.recipe.product(self.recipe.hidden, self.recipe.weight).to(self.dtype)
        return self.elements

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_ELEMENTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # Mixed precision converts all of a model's outputs, and DDP clones them, whether or not they are used.
        if (dtype := conversion(func, args, kwargs)) and args[0].elements is None:
            return _Converted.apply(args[0], dtype)  # type: ignore[no-untyped-call]
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For code in C++, such as DataParallel's gather."""
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs or {}))
        return func(*args, **kwargs)


def conversion(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    if func in (Tensor.float, Tensor.clone) and not kwargs:
        return torch.float32 if func is Tensor.float else args[0].dtype
    given = [*args[1:], *kwargs.values()]
    if func is Tensor.to and len(given) == 1 and isinstance(given[0], torch.dtype) and given[0].is_floating_point:
        return given[0]
    return None


def _placeholder(recipe: _Recipe, dtype: torch.dtype) -> UnbuiltLogits:
    shape = *recipe.hidden.shape[:-1], recipe.weight.shape[0]
    logits = Tensor._make_wrapper_subclass(UnbuiltLogits, shape, dtype=dtype, device=recipe.hidden.device)
    logits.recipe, logits.elements, logits.built = recipe, None, None
    return logits


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, recipe: _Recipe) -> UnbuiltLogits:
        context.recipe = recipe
        context.set_materialize_grads(False)  # DDP's graph comes here with no gradient
        return _placeholder(recipe, recipe.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        recipe, needed = context.recipe, context.needs_input_grad
        if gradients[0] is None:
            return None, None, None
        with torch.enable_grad():
            operands = [each.view_as(each) for each in (recipe.hidden, recipe.weight)]  # or their hooks would run twice
            logits = recipe.product(*operands)
        inputs = [each for each in operands if each.requires_grad]
        found = iter(torch.autograd.grad(logits, inputs, gradients, create_graph=torch.is_grad_enabled()))
        return tuple(next(found) if is_needed else None for is_needed in needed)


class _Converted(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: UnbuiltLogits, dtype: torch.dtype) -> UnbuiltLogits:
        context.set_materialize_grads(False)
        return _placeholder(logits.recipe, dtype)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return gradients[0], None


class _Built(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: UnbuiltLogits) -> Tensor:
        return logits.values().detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unbuilt_logits(hidden: Tensor, weight: Tensor, dtype: torch.dtype, softcap: float | None) -> Any:
    first_column = weight.detach()[:, 0].clone() if _has_memory(weight) else None
    return logits_for_column(hidden, weight, dtype, softcap, first_column)


def logits_for_column(
    hidden: Tensor, weight: Tensor, dtype: torch.dtype, softcap: float | None, first_column: Tensor | None
) -> Any:
    """They can be built as long as the weight has that first column."""
    recipe = _Recipe(hidden, weight, dtype, softcap, weight._version, first_column)
    return _Logits.apply(hidden, weight, recipe)  # type: ignore[no-untyped-call]
