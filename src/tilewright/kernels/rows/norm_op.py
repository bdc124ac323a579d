"""`layer_norm` and `rms_norm`, and the operators behind them."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from tilewright.errors import InvalidTypeError, UnsupportedError
from tilewright.kernels.common.dropout import new_seed
from tilewright.kernels.rows.norm_plans import (
    Settings,
    backward_specs,
    forward_specs,
    plan_norm,
    plan_norm_gradients,
)
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import as_float, no_second_derivative, without_data
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    dropout_p: float = 0.0,
    batch_invariant: bool = False,
) -> Any:
    """torch's `layer_norm`, of `dropout(input, dropout_p) + residual`. With a residual it gives `(result, sum)`.

    With `batch_invariant`, a row's bits depend on no other row, whatever the strides.
    """
    return _norm(
        True, input, normalized_shape, weight, bias, as_float("eps", eps), residual, dropout_p, batch_invariant
    )


def rms_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    eps: float | None = None,
    *,
    residual: Any = None,
    dropout_p: float = 0.0,
    batch_invariant: bool = False,
) -> Any:
    """torch's `rms_norm`, of `dropout(input, dropout_p) + residual`. With a residual it gives `(result, sum)`.

    With `batch_invariant`, a row's bits depend on no other row, whatever the strides.
    """
    if eps is not None and type(eps) is not float:
        eps = as_float("eps", eps)
    return _norm(False, input, normalized_shape, weight, None, eps, residual, dropout_p, batch_invariant)


def _norm(
    centres: bool, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, residual: Any, dropout_p: Any, invariant: Any
) -> Any:
    if type(shape) is not tuple:
        shape = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    for size in shape:
        if type(size) is not int and not isinstance(size, Integral) and not hasattr(size, "node"):
            raise InvalidTypeError(f"normalized_shape must be ints, not {type(size).__name__}.")
    if type(dropout_p) is not float:
        dropout_p = as_float("dropout_p", dropout_p)
    torch, keeps_statistics = sys.modules.get("torch"), False
    if torch is not None and torch.is_grad_enabled():
        for tensor in (x, weight, bias, residual):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                keeps_statistics = True
                break
    seed, forward = new_seed(x) if dropout_p > 0 else None, _layer_norm if centres else _rms_norm
    results = forward(x, weight, bias, residual, seed, (centres, eps, dropout_p, invariant, *shape), keeps_statistics)
    return results[0] if residual is None else results[:2]


def _fakes(like: Any, specs: list[TensorSpec | None]) -> tuple[Any, ...]:
    return tuple(each and fakes(like, [each])[0] for each in specs)


def _fake_forward(settings: Any, keeps_statistics: bool, **given: Any) -> tuple[Any, ...]:
    return _fakes(given["input"], forward_specs(without_data(given), Settings.of(settings), keeps_statistics))


def _saved(
    result: Any, input: Any, weight: Any, bias: Any, residual: Any, seed: Any, settings: Any, keeps_statistics: bool
) -> tuple[Any, ...]:
    """One flat tuple is the quickest to keep."""
    _, total, mean, gain = result
    return (
        input if total is None else total, weight, mean, gain, seed, settings,
        input.dtype, None if residual is None else residual.dtype, None if bias is None else bias.dtype,
    )  # fmt: skip


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    (total, weight, mean, gain, seed, settings, of_input, of_residual, of_bias), (d_out, d_total, _, _) = (
        saved,
        gradient,
    )
    if gain is None:
        raise UnsupportedError("This norm was traced with nothing requiring a gradient, so it kept no statistics.")
    d_out = total.new_zeros(()).expand(total.shape) if d_out is None else d_out
    # Without dropout, the input and the residual have one gradient.
    is_shared = wanted.input and wanted.residual and seed is None and of_input == of_residual
    types = (
        of_input if wanted.input else None,
        of_residual if wanted.residual and not is_shared else None,
        weight.dtype if wanted.weight else None,
        of_bias if wanted.bias else None,
    )
    backward = _layer_norm_backward if settings[0] else _rms_norm_backward
    d_x, d_residual, d_weight, d_bias = backward(total, weight, mean, gain, seed, d_out, d_total, settings, types)
    return {"input": d_x, "residual": d_x if is_shared else d_residual, "weight": d_weight, "bias": d_bias}


def norm_forward(
    input: Any, weight: Any, bias: Any, residual: Any, seed: Any, settings: tuple[Any, ...], keeps_statistics: bool
) -> tuple[Any, ...]:
    """Gives the result, the total, the means and the gains, with None for those that are not needed."""
    given = {"input": input, "weight": weight, "bias": bias, "residual": residual, "seed": seed}
    name = "layer_norm" if settings[0] else "rms_norm"
    results = run_planned(name, plan_norm, given, settings, keeps_statistics)
    gain = results.pop() if keeps_statistics else None
    mean = results.pop() if keeps_statistics and settings[0] else None
    return results[0], results[1] if len(results) > 1 else None, mean, gain


def norm_backward(
    total: Any,
    weight: Any,
    mean: Any,
    gain: Any,
    seed: Any,
    d_out: Any,
    d_total: Any,
    settings: tuple[Any, ...],
    types: tuple[Any, ...],
) -> tuple[Any, ...]:
    given = {"total": total, "weight": weight, "mean": mean, "gain": gain, "seed": seed}
    given["d_out"], given["d_total"] = d_out, d_total
    found = iter(run_planned("norm", plan_norm_gradients, given, settings, types))
    return tuple([None if dtype is None else next(found) for dtype in types])


def _fake_backward(total: Any, settings: Any, types: Any, **_: Any) -> tuple[Any, ...]:
    return _fakes(total, backward_specs(total, Settings.of(settings), types))


# Each norm has operators of its own, so that a profile tells them apart.
_layer_norm, _rms_norm = (
    op(norm_forward, backward=_gradients, save=_saved, autocast="float32", fake=_fake_forward, name=name)
    for name in ("layer_norm", "rms_norm")
)
_layer_norm_backward, _rms_norm_backward = (
    op(
        norm_backward,
        backward=no_second_derivative("A norm"),
        save=lambda result, **_: None,
        fake=_fake_backward,
        name=name,
    )
    for name in ("layer_norm_backward", "rms_norm_backward")
)
