"""The backward pass of `matmul`. It is made of ops, so it can be traced, and differentiated again."""

from functools import cache
from math import prod
from types import SimpleNamespace
from typing import Any

from tilewright.dtypes import as_dtype
from tilewright.errors import UnsupportedError
from tilewright.kernels.gemm.activations import ACTIVATIONS, activate
from tilewright.runtime.arrays import LONGEST_AXIS
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import RESULT_TYPES, records_gradients, refuse_gradients, surely
from tilewright.runtime.planning.user_functions import numbered

# Past this depth, or in a wider type than 16 bits, multiplying again takes longer than keeping an activation's input.
DEEPEST_RECOMPUTED = 1024


@cache
def _matmul_op() -> Any:
    from tilewright.kernels.gemm.op import matmul  # which is defined with this module's functions

    return matmul


def _matmul(*arguments: Any, **keywords: Any) -> Any:
    return _matmul_op()(*arguments, **keywords)


def _activated_backward(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    x, factors, name = saved.x, saved.factors, saved.activation
    if len(factors) == 2:
        raise UnsupportedError(f"matmul's {name} has two derivatives, and this needs a third.")
    return {
        "x": _activated(x, (*factors, gradient), name) if wanted.x else None,
        "factors": [_activated(x, (gradient,), name) if is_wanted else None for is_wanted in wanted.factors],
    }


@op(backward=_activated_backward, name="activated")
def _activated(x: Any, factors: tuple[Any, ...], activation: str) -> Any:
    """The activation, differentiated once for each factor, times those."""
    out = x.new_empty(x.shape)
    rows = (1, x.numel()) if x.ndim < 2 or surely(x.numel() <= LONGEST_AXIS) else (prod(x.shape[:-1]), x.shape[-1])
    flat = tuple(factor.reshape(rows) for factor in factors)
    activate(x.reshape(rows), flat, out.view(rows), function=ACTIVATIONS[activation][len(factors)])
    return out


def matmul_in_steps(
    a: Any, b: Any, *, bias: Any = None, activation: Any = None, out_dtype: Any = None, out: Any = None,
    precision: Any = "ieee", epilogue: Any = None, epilogue_inputs: Any = (), schedule: Any = None,
    batch_invariant: Any = False,
) -> Any:  # fmt: skip
    """Where that makes the backward pass quicker, the activation is a step of its own, which keeps its input.

    Every call that records a gradient runs this and `matmul_saved`. That is quickest with `matmul`'s own signature.
    """
    if epilogue is not None and out is None:
        inputs = numbered("epilogue_inputs", epilogue_inputs)
        refuse_gradients("matmul with an epilogue", {"a": a, "b": b, "bias": bias} | inputs)
    if not isinstance(activation, str) or activation not in ("gelu", "silu") or out is not None:
        return NotImplemented
    if batch_invariant is not False:  # a row then has the same bits in training as in inference
        return NotImplemented
    if getattr(a, "ndim", 0) > 0 and (a.itemsize > 2 or surely(a.shape[-1] > DEEPEST_RECOMPUTED)):
        settings = {"out_dtype": out_dtype, "precision": precision, "schedule": schedule}
        return _activated(_matmul(a, b, bias=bias, epilogue_inputs=epilogue_inputs, **settings), (), activation)
    return NotImplemented


def matmul_saved(
    result: Any, a: Any, b: Any, *, bias: Any = None, activation: Any = None, out_dtype: Any = None, out: Any = None,
    precision: Any = "ieee", epilogue: Any = None, epilogue_inputs: Any = (), schedule: Any = None,
    batch_invariant: Any = False,
) -> Any:  # fmt: skip
    if epilogue is not None:
        raise UnsupportedError("A tensor requires a gradient, and matmul with an epilogue has none.")
    if activation != "relu":
        return NotImplemented
    return SimpleNamespace(
        a=a, b=b, bias=bias, result=result, activation=activation, precision=precision, batch_invariant=batch_invariant
    )


def matmul_backward(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    a, b, precision = saved.a, saved.b, saved.precision
    if saved.activation:
        gradient = _before_activation(saved, gradient)
    found = {"bias": summed_to(saved.bias, gradient)} if wanted.bias else {}
    left, right, gradient = a, b, gradient if gradient.dtype is a.dtype else gradient.to(a.dtype)
    if b.ndim == 2 and a.ndim > 1:  # a layer's, which needs few of the views below
        if wanted.a:
            found["a"] = _product_like(a, gradient, b.mT, precision, saved.batch_invariant)
        if wanted.b:
            left, gradient = (a, gradient) if a.ndim == 2 else (a.flatten(0, -2), gradient.flatten(0, -2))
            found["b"] = _product_like(b, left.mT, gradient, precision)
        return found
    if b.ndim == 1:
        right, gradient = b.unsqueeze(1), gradient.unsqueeze(-1)
    if a.ndim == 1:
        left, gradient = a.unsqueeze(0), gradient.unsqueeze(-2)
    batch = gradient.shape[:-2]
    if wanted.a:
        found["a"] = _summed_product(gradient, right.mT, left, batch, precision, saved.batch_invariant).reshape(a.shape)
    if wanted.b:
        found["b"] = _summed_product(left.mT, gradient, right, batch, precision).reshape(b.shape)
    return found


def _before_activation(saved: Any, gradient: Any) -> Any:
    if saved.activation == "relu":  # whose result is positive where its input is
        return _activated(saved.result, (gradient,), "relu")
    same = {"bias": saved.bias, "out_dtype": gradient.dtype, "precision": saved.precision}
    same["batch_invariant"] = saved.batch_invariant
    if records_gradients():  # for a second derivative, which an epilogue lacks
        return _activated(_matmul(saved.a, saved.b, **same), (gradient,), saved.activation)
    slope = ACTIVATIONS[saved.activation].slope
    return _matmul(saved.a, saved.b, **same, epilogue=slope, epilogue_inputs=(gradient,))


def _broadcast_axes(shape: Any, whole: Any) -> list[int]:
    padded = (1,) * (len(whole) - len(shape)) + tuple(shape)
    return [axis for axis, size in enumerate(padded) if surely(size == 1) and not surely(whole[axis] == 1)]


@op(
    backward=lambda rows, wanted, gradient: {"x": gradient.expand(rows, -1)},
    save=lambda result, x, dtype: x.shape[0],
    fake=lambda x, dtype: x.new_empty(x.shape[1:], dtype=dtype),
    name="column_sums",
)
def _column_sums(x: Any, dtype: Any) -> Any:
    """A product with a row of ones. It is an op of its own since torch counts no FLOPs for a sum."""
    return _matmul(x.new_ones(x.shape[0]), x, out_dtype=dtype)


def summed_to(like: Any, x: Any) -> Any:
    """`x`, summed over the axes that `like` was broadcast along."""
    summed = _broadcast_axes(like.shape, x.shape)
    if not summed:
        return x.reshape(like.shape)
    terms = x.movedim(summed, list(range(len(summed)))).flatten(0, len(summed) - 1)
    terms = terms.reshape(terms.shape[0], like.numel())
    dtype = like.dtype if as_dtype(like.dtype) in RESULT_TYPES[as_dtype(x.dtype)] else None
    return _column_sums(terms, dtype).reshape(like.shape)


def _product_like(like: Any, a: Any, b: Any, precision: str, batch_invariant: bool = False) -> Any:
    """`a @ b` in `like`'s order in memory, unless its rows must stay the rows of the product."""
    if batch_invariant:
        return _matmul(a, b, precision=precision, batch_invariant=True)
    *_, down, across = like.stride()
    if surely(down == 1) and surely(across != 1):
        return _matmul(b.mT, a.mT, precision=precision).mT
    return _matmul(a, b, precision=precision)


def _summed_product(a: Any, b: Any, like: Any, batch: Any, precision: str, batch_invariant: bool = False) -> Any:
    """The batch axes that `like` was broadcast along become part of the depth."""
    summed = _broadcast_axes(like.shape[:-2], batch)

    def folded(x: Any) -> Any:
        beside_depth = list(range(-1 - len(summed), -1))
        return x.expand(*batch, -1, -1).movedim(summed, beside_depth).flatten(-1 - len(summed))

    if summed:
        a, b = folded(a), folded(b.mT).mT
    return _product_like(like, a, b, precision, batch_invariant)
