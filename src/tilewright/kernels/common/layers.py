"""What the ops that stand for a model's linear layers share."""

import sys
from math import prod
from typing import Any

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.runtime.planning.arguments import NARROW_RESULTS, check_tensors, listed, records_gradients, surely


def as_rows(x: Any) -> Any:
    """`[..., width]` as a matrix. Anything else is left for the planner to refuse."""
    shape: tuple[int, ...] = getattr(x, "shape", ())
    return x if len(shape) in (0, 2) else x.reshape(prod(shape[:-1]), shape[-1])


def with_leading_axes(rows: Any, x: Any) -> Any:
    """Undoes `as_rows(x)`, for a result of any width that nothing else holds."""
    if len(x.shape) == 2:
        return rows
    shape = *x.shape[:-1], rows.shape[1]
    if getattr(rows, "requires_grad", False):
        # As torch's `matmul` does. A view that is changed in place loses its hooks, and FSDP's are among them.
        return sys.modules["torch"].ops.aten._unsafe_view.default(rows, shape)
    return rows.reshape(shape)


def with_gradients(**given: Any) -> tuple[str, ...]:
    """The names of those that autograd will ask about."""
    if "torch" not in sys.modules or not records_gradients():
        return ()
    return tuple(name for name, each in given.items() if getattr(each, "requires_grad", False))


def check_layer(x: Any, **weights: Any) -> None:
    """That each weight is `[out, in]`, as in `nn.Linear`, and of the type of `x`."""
    check_tensors(x=x, **weights)
    if x.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"`x` is {listed(NARROW_RESULTS)}, not {x.dtype}.")
    if len(x.shape) != 2:
        raise InvalidValueError(f"`x` must be [..., hidden], and has shape {x.shape}.")
    for name, weight in weights.items():
        if weight.dtype is not x.dtype:
            raise InvalidTypeError(
                f"`x` is {x.dtype} and `{name}` is {weight.dtype}; they must have one type.", "Autocast converts both."
            )
        if len(weight.shape) != 2 or surely(weight.shape[1] != x.shape[1]):
            raise InvalidValueError(
                f"`{name}` has shape {weight.shape}; for rows of {x.shape[1]} in `x`, it must be [out, {x.shape[1]}]."
            )
