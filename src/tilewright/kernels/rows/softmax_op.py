"""`softmax`, and its gradient."""

from numbers import Integral
from typing import Any

from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from tilewright.kernels.rows import softmax_kernels as kernels
from tilewright.kernels.rows.configs import CONFIGS
from tilewright.kernels.rows.plans import FLOATS, check_floats, row_launch
from tilewright.kernels.rows.views import as_rows
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import check_tensors, listed, no_second_derivative, without_data
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned


def _checked(x: Any, dim: Any, dtype: object) -> tuple[int, DType]:
    check_tensors(input=x)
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


def _fake(input: Any, dim: Any, dtype: object) -> Any:
    return arrays.empty(input, input.shape, _checked(without_data({"input": input})["input"], dim, dtype)[1])


def _saved(result: Any, input: Any, dim: Any, dtype: object) -> tuple[Any, ...]:
    return result, dim, input.dtype


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    out, dim, dtype = saved
    return {"input": softmax_backward(out, gradient, dim, dtype)}


@op(backward=_gradients, save=_saved, autocast="float32", fake=_fake)
def softmax(input: Any, dim: int | None = None, *, dtype: object = None) -> Any:
    """torch's `softmax`, along any axis. `dim` may be left out, for the last, if there are at most two.

    With `dtype`, the input is converted first, and the result has that type.
    """
    return run_planned("softmax", plan_softmax, {"input": input}, dim, dtype)[0]


@op(
    backward=no_second_derivative("softmax"),
    save=lambda result, **_: None,
    fake=lambda out, dtype, **_: arrays.empty(out, out.shape, as_dtype(dtype)),
)
def softmax_backward(out: Any, d_out: Any, dim: int | None, dtype: object) -> Any:
    return run_planned("softmax", plan_softmax_gradient, {"out": out, "d_out": d_out}, dim, dtype)[0]


def _rows(plan: Plan, tensors: list[View], axis: int) -> list[View]:
    return as_rows(plan, [each if each.shape else views.with_axis(each, 0) for each in tensors], range(axis, axis + 1))


def plan_softmax(plan: Plan, given: dict[str, Any], dim: Any = -1, dtype: object = None) -> None:
    axis, element = _checked(given["input"], dim, dtype)
    out = plan.result(given["input"].shape, element)
    if 0 not in out.shape:
        out, x = _rows(plan, [out, given["input"]], axis)
        row_launch(plan, CONFIGS["softmax"], [out, x])(kernels.softmax_forward, x, out)


def plan_softmax_gradient(plan: Plan, given: dict[str, Any], dim: Any = -1, dtype: object = None) -> None:
    axis, element = _checked(given["out"], dim, dtype)
    d_x = plan.result(given["out"].shape, element)
    if 0 not in d_x.shape:
        d_x, out, d_out = _rows(plan, [d_x, given["out"], given["d_out"]], axis)
        row_launch(plan, CONFIGS["softmax_backward"], [d_x, out, d_out])(kernels.softmax_backward, out, d_out, d_x)
