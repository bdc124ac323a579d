"""`softmax`, and its gradient."""

from math import prod
from numbers import Integral
from typing import Any

from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from tilewright.kernels.common.repack import repack
from tilewright.kernels.common.repacking import with_merged
from tilewright.kernels.rows import softmax_kernels as kernels
from tilewright.kernels.rows.configs import CONFIGS, RowConfig
from tilewright.kernels.rows.plans import FLOATS, check_floats, row_launch
from tilewright.kernels.rows.views import as_rows, like_dense_rows
from tilewright.runtime import arrays
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import (
    check_choice,
    check_tensors,
    listed,
    no_second_derivative,
    without_data,
)
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned


def _checked(x: Any, dim: Any, dtype: object, batch_invariant: Any) -> tuple[int, DType]:
    check_tensors(input=x)
    check_choice("batch_invariant", batch_invariant, (False, True))
    if dtype is None:
        check_floats("softmax", input=x)
    elif as_dtype(dtype) not in FLOATS or x.dtype.is_packed:
        raise InvalidTypeError(f"softmax gives {listed(FLOATS)} from numbers, not {as_dtype(dtype)} from {x.dtype}.")
    rank = max(len(x.shape), 1)
    if dim is None and rank > 2:
        raise InvalidValueError(f"softmax of {rank} axes needs `dim`.", "dim=-1 is the last.")
    if dim is not None and (isinstance(dim, bool) or not (isinstance(dim, Integral) or hasattr(dim, "node"))):
        raise InvalidTypeError(f"dim must be an int, not {dim.__class__.__name__}.")
    if dim is not None and not -rank <= dim < rank:
        raise InvalidIndexError(f"dim is from {-rank} to {rank - 1} for shape {x.shape}, not {dim}.")
    return rank - 1 if dim is None else int(dim) % rank, x.dtype if dtype is None else as_dtype(dtype)


def _fake(input: Any, dim: Any, dtype: object, batch_invariant: bool) -> Any:
    _, element = _checked(without_data({"input": input})["input"], dim, dtype, batch_invariant)
    return arrays.empty(input, input.shape, element)


def _saved(result: Any, input: Any, dim: Any, dtype: object, batch_invariant: bool) -> tuple[Any, ...]:
    return result, dim, input.dtype, batch_invariant


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    out, dim, dtype, batch_invariant = saved
    return {"input": softmax_backward(out, gradient, dim, dtype, batch_invariant)}


@op(backward=_gradients, save=_saved, autocast="float32", fake=_fake)
def softmax(input: Any, dim: int | None = None, *, dtype: object = None, batch_invariant: bool = False) -> Any:
    """torch's `softmax`, along any axis. `dim` may be left out, for the last, if there are at most two.

    With `dtype`, the input is converted first, and the result has that type.
    With `batch_invariant`, a row's bits depend on no other row, whatever the axis and the strides.
    """
    return run_planned("softmax", plan_softmax, {"input": input}, dim, dtype, batch_invariant)[0]


@op(
    backward=no_second_derivative("softmax"),
    save=lambda result, **_: None,
    fake=lambda out, dtype, **_: arrays.empty(out, out.shape, as_dtype(dtype)),
)
def softmax_backward(out: Any, d_out: Any, dim: int | None, dtype: object, batch_invariant: bool = False) -> Any:
    return run_planned("softmax", plan_softmax_gradient, {"out": out, "d_out": d_out}, dim, dtype, batch_invariant)[0]


def _plan_pass(
    plan: Plan,
    kernel: Kernel,
    config: RowConfig,
    given: dict[str, Any],
    dim: Any = -1,
    dtype: object = None,
    batch_invariant: bool = False,
) -> None:
    first = next(iter(given.values()))
    axis, element = _checked(first, dim, dtype, batch_invariant)
    result = written = plan.result(first.shape, element)
    if 0 in result.shape:
        return
    # Along a leading axis, the tiles depend on how many rows lie side by side.
    if batch_invariant and prod(result.shape[axis + 1 :]) > 1:
        written = plan.scratch(result.shape, element, [*range(axis), *range(axis + 1, len(result.shape)), axis])
    tensors = [each if each.shape else views.with_axis(each, 0) for each in (written, *given.values())]
    out, *inputs = as_rows(plan, tensors, range(axis, axis + 1))
    inputs = like_dense_rows(plan, inputs) if batch_invariant else inputs
    row_launch(plan, config, [out, *inputs])(kernel, *inputs, out)
    if written is not result:
        sides = [with_merged(plan, each, range(axis + 1, len(result.shape))) for each in (written, result)]
        plan.launch(repack, *sides)


def plan_softmax(plan: Plan, given: dict[str, Any], *settings: Any) -> None:
    _plan_pass(plan, kernels.softmax_forward, CONFIGS["softmax"], given, *settings)


def plan_softmax_gradient(plan: Plan, given: dict[str, Any], *settings: Any) -> None:
    _plan_pass(plan, kernels.softmax_backward, CONFIGS["softmax_backward"], given, *settings)
