"""How a norm hands its result in fp8 to the linear layers after it, through code that knows only the tensor."""

import torch
from torch import Tensor

_NAME = "_tilewright_rounded"


def offer(x: Tensor, rounded: list[Tensor]) -> None:
    setattr(x, _NAME, (x._version, tuple(each.detach() for each in rounded)))


def rounded_form(x: Tensor) -> tuple[Tensor, ...]:
    """Empty if there is none, or if a hook has changed `x` in place since."""
    version, rounded = (None, ()) if torch.compiler.is_compiling() else vars(x).get(_NAME, (None, ()))
    return rounded if rounded and version == x._version else ()


def withdraw(x: Tensor) -> None:
    """An adapter may keep `x` for its backward pass, and would keep the other form with it."""
    if not torch.compiler.is_compiling():
        vars(x).pop(_NAME, None)
