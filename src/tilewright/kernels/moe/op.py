"""`moe`: its checks, and the two operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.common.layers import with_gradients
from tilewright.kernels.moe.gates import GATES
from tilewright.kernels.moe.plans import MOST_EXPERTS, Layer, Settings, plan_backward, plan_forward
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    as_float,
    check_choice,
    check_tensors,
    differ,
    listed,
    no_second_derivative,
    surely,
    without_data,
)
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

NAMES = "x", "w_up", "w_down", "experts", "weights", "bias_up", "bias_down"
AUTOCAST: dict[str, Any] = dict.fromkeys(NAMES[:3], "low")
_ALPHA, _LIMIT = 1.702, 7.0  # gpt-oss's


def moe(
    x: Any, w_up: Any, w_down: Any, experts: Any, weights: Any, *, activation: str = "swiglu", bias_up: Any = None,
    bias_down: Any = None, interleaved: bool = False, alpha: float | None = None, limit: float | None = None,
) -> Any:  # fmt: skip
    """For each token, the sum of its experts' gated MLPs, each times its weight.

    `x` is `[tokens, hidden]`, `w_up` is `[experts, 2 * inner, hidden]` and `w_down` is `[experts, hidden, inner]`.
    The gate's rows come first in `w_up` and `bias_up`, or are the even ones if `interleaved`.
    `experts` and `weights` are `[tokens, top]`, and an expert of -1 means none.
    `activation` is "swiglu", "geglu" or "clamped_swiglu", whose `alpha` and `limit` default to gpt-oss's.
    """
    tensors = x, w_up, w_down, experts, weights, bias_up, bias_down
    keeps = bool(with_gradients(**dict(zip(NAMES, tensors, strict=True))))
    return moe_forward(*tensors, settings_of(activation, interleaved, alpha, limit), keeps)[0]


def settings_of(activation: str, interleaved: bool, alpha: float | None, limit: float | None) -> tuple[Any, ...]:
    """`Settings`, as a plain tuple."""
    if activation != "clamped_swiglu" and not (alpha is None and limit is None):
        raise InvalidValueError(f'alpha and limit belong to activation="clamped_swiglu", not to {activation!r}.')
    return activation, interleaved, _ALPHA if alpha is None else alpha, _LIMIT if limit is None else limit


def checked_layer(given: dict[str, Any], settings: tuple[Any, ...]) -> Layer:
    activation, interleaved, alpha, limit = settings
    check_choice("activation", activation, GATES)
    check_choice("interleaved", interleaved, (False, True))
    how = Settings(activation, interleaved, as_float("alpha", alpha), as_float("limit", limit))
    if isinstance(how.limit, float) and not how.limit >= 0:
        raise InvalidValueError(f"limit must not be negative, and is {limit}.")
    present = {name: given[name] for name in NAMES if given[name] is not None or not name.startswith("bias")}
    check_tensors(**present)
    _check_types(present)
    _check_shapes(present)
    return Layer(**{name: given[name] for name in NAMES}, settings=how)


def _check_types(given: dict[str, View]) -> None:
    for name, each in given.items():
        types = (dtypes.int32, dtypes.int64) if name == "experts" else NARROW_RESULTS
        if each.dtype not in types:
            raise InvalidTypeError(f"`{name}` is {listed(types)}, not {each.dtype}.")
    x, w_up, w_down = (given[name].dtype for name in NAMES[:3])
    if not x is w_up is w_down:
        raise InvalidTypeError(f"`x`, `w_up` and `w_down` must have one type, not {x}, {w_up} and {w_down}.")


def _check_shapes(given: dict[str, View]) -> None:
    for name, axes in (("x", "tokens, hidden"), ("w_down", "experts, hidden, inner"), ("experts", "tokens, top")):
        if len(given[name].shape) != len(axes.split()):
            raise InvalidValueError(f"`{name}` must be [{axes}], and has shape {given[name].shape}.")
    (tokens, hidden), (count, _, inner), top = given["x"].shape, given["w_down"].shape, given["experts"].shape[1]
    shapes = {
        "w_down": (count, hidden, inner),
        "w_up": (count, 2 * inner, hidden),
        "experts": (tokens, top),
        "weights": (tokens, top),
        "bias_up": (count, 2 * inner),
        "bias_down": (count, hidden),
    }
    for name, shape in shapes.items():
        if name in given and differ(given[name].shape, shape):
            raise InvalidValueError(
                f"`{name}` has shape {given[name].shape}; beside `x` of shape {(tokens, hidden)}, and {count} experts "
                f"of inner size {inner}, it must have {shape}."
            )
    if surely(count == 0) or surely(inner == 0):
        raise InvalidValueError(f"moe needs an expert with an inner size, and `w_down` has shape {shapes['w_down']}.")
    if surely(count > MOST_EXPERTS):
        raise UnsupportedError(f"moe takes up to {MOST_EXPERTS} experts, not {count}.")


def forward_specs(layer: Layer, keeps: bool) -> list[TensorSpec]:
    kept = TensorSpec((2, layer.rows, layer.inner), layer.x.dtype)
    return [TensorSpec(layer.x.shape, layer.x.dtype), *[kept] * keeps]


def _like(tensor: View) -> TensorSpec:
    """Column by column, if that is how the matrices lie."""
    by_columns = len(tensor.shape) == 3 and surely(tensor.strides[1] == 1) and not surely(tensor.strides[2] == 1)
    return TensorSpec(tensor.shape, tensor.dtype, (0, 2, 1) if by_columns else None)


def plan_moe(plan: Plan, given: dict[str, Any], settings: tuple[Any, ...], keeps: bool) -> None:
    layer = checked_layer(given, settings)
    out, *kept = (plan.result(*spec) for spec in forward_specs(layer, keeps))
    plan_forward(plan, layer, out, kept[0] if kept else None)


def plan_moe_gradients(plan: Plan, given: dict[str, Any], settings: tuple[Any, ...], wanted: tuple[str, ...]) -> None:
    found = {name: plan.result(*_like(given[name])) for name in wanted}
    plan_backward(plan, checked_layer(given, settings), given["kept"], given["d_out"], found)


def fake_forward(settings: tuple[Any, ...], keeps: bool, **given: Any) -> Any:
    return fakes(given["x"], forward_specs(checked_layer(without_data(given), settings), keeps))


def fake_backward(inputs: tuple[Any, ...], wanted: tuple[str, ...], **_: Any) -> Any:
    given = without_data(dict(zip(NAMES, inputs, strict=True)))
    return fakes(inputs[0], [_like(given[name]) for name in wanted])


def _saved(result: Any, settings: tuple[Any, ...], **given: Any) -> Any:
    return SimpleNamespace(inputs=tuple(given[name] for name in NAMES), kept=result[1], settings=settings)


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    names = tuple(name for name in NAMES if getattr(wanted, name))
    return dict(zip(names, moe_backward(saved.inputs, saved.kept, gradient[0], saved.settings, names), strict=True))


def _flops(experts: Any, w_down: Any) -> Any:
    """Of a product with `w_down`, as if no expert were -1. One with `w_up` has twice as many."""
    return 2 * experts.numel() * w_down.shape[1] * w_down.shape[2]


def forward_flops(result: Any, experts: Any, w_down: Any, **_: Any) -> Any:
    return 3 * _flops(experts, w_down)


def backward_flops(result: Any, inputs: tuple[Any, ...], wanted: tuple[str, ...], **_: Any) -> Any:
    return _flops(inputs[3], inputs[2]) * (1 + 2 * ("x" in wanted) + 2 * ("w_up" in wanted) + ("w_down" in wanted))


@op(
    backward=_gradients,
    save=_saved,
    autocast=AUTOCAST,
    fake=fake_forward,
    flops=forward_flops,
    name="moe",
)
def moe_forward(
    x: Any, w_up: Any, w_down: Any, experts: Any, weights: Any, bias_up: Any, bias_down: Any,
    settings: tuple[Any, ...], keeps: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """With `keeps`, it also gives the first product, as `[2, rows, inner]`."""
    given = dict(zip(NAMES, (x, w_up, w_down, experts, weights, bias_up, bias_down), strict=True))
    return tuple(run_planned("moe", plan_moe, given, settings, keeps))


@op(backward=no_second_derivative("moe"), save=lambda result, **_: None, fake=fake_backward, flops=backward_flops)
def moe_backward(
    inputs: tuple[Any, ...], kept: Any, d_out: Any, settings: tuple[Any, ...], wanted: tuple[str, ...]
) -> tuple[Any, ...]:
    """Without `kept`, it works the first product out again."""
    given = dict(zip(NAMES, inputs, strict=True)) | {"kept": kept, "d_out": d_out}
    return tuple(run_planned("moe", plan_moe_gradients, given, settings, wanted))
