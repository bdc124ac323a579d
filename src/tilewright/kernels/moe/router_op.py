"""`moe_router`: its checks, and the two operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.moe.plans import MOST_EXPERTS
from tilewright.kernels.moe.router_kernels import WARPS, route, route_gradient
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_choice,
    check_tensors,
    is_symbol,
    listed,
    no_second_derivative,
    surely,
    without_data,
)
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

_LEAST_WIDTH, _IN_A_WARP = 32, 256  # logits


def _specs(logits: View, top: Any, normalize: Any) -> list[TensorSpec]:
    check_tensors(logits=logits)
    check_choice("normalize", normalize, (False, True))
    if logits.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"`logits` is {listed(NARROW_RESULTS)}, not {logits.dtype}.")
    if len(logits.shape) != 2:
        raise InvalidValueError(f"`logits` must be [tokens, experts], and has shape {logits.shape}.")
    tokens, count = logits.shape
    if isinstance(top, bool) or not (isinstance(top, int) or is_symbol(top)):
        raise InvalidTypeError(f"top is an int, not {top!r}.")
    if surely(top < 1) or surely(top > count):
        raise InvalidValueError(f"top is from 1 to the number of experts, {count}, and not {top}.")
    if surely(count > MOST_EXPERTS):
        raise UnsupportedError(f"moe_router takes up to {MOST_EXPERTS} experts, not {count}.")
    return [TensorSpec((tokens, top), dtypes.int32), TensorSpec((tokens, top), logits.dtype)]


def _tile(logits: View) -> tuple[int, int]:
    width = max(power_of_two(logits.shape[1]), _LEAST_WIDTH)
    return WARPS * max(_IN_A_WARP // width, 1), width


def plan_router(plan: Plan, given: dict[str, Any], top: int, normalize: bool) -> None:
    logits = given["logits"]
    results = [views.element_by_element(plan.result(*spec)) for spec in _specs(logits, top, normalize)]
    if logits.shape[0]:
        plan.launch(route, logits, *results, shape=_tile(logits), top=power_of_two(top), normalize=normalize)


def plan_router_gradient(plan: Plan, given: dict[str, Any], normalize: bool) -> None:
    logits, *of_choices = given.values()
    out = plan.result(logits.shape, logits.dtype)
    if logits.shape[0]:
        arguments = logits, *map(views.element_by_element, of_choices), out
        plan.launch(route_gradient, *arguments, shape=_tile(logits), normalize=normalize)


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    return {"logits": router_backward(saved.logits, saved.experts, gradient[1], saved.normalize)}


@op(
    backward=_gradients,
    save=lambda result, logits, normalize, **_: SimpleNamespace(logits=logits, experts=result[0], normalize=normalize),
    fake=lambda logits, top, normalize: fakes(logits, _specs(without_data({"x": logits})["x"], top, normalize)),
)
def moe_router(logits: Any, top: int, *, normalize: bool = True) -> tuple[Any, Any]:
    """`experts` and `weights` for `moe`: each token's `top` largest logits, the largest first, and their softmax.

    `logits` is `[tokens, experts]`. With `normalize=False` the softmax is over all experts, so a token's weights
    add up to less than 1. Of equal logits, the lowest expert is taken.
    """
    experts, weights = run_planned("moe_router", plan_router, {"logits": logits}, top, normalize)
    return experts, weights


@op(
    backward=no_second_derivative("moe_router"),
    save=lambda result, **_: None,
    fake=lambda logits, **_: logits.new_empty(logits.shape),
    name="moe_router_backward",
)
def router_backward(logits: Any, experts: Any, d_weights: Any, normalize: bool) -> Any:
    given = {"logits": logits, "experts": experts, "d_weights": d_weights}
    return run_planned("moe_router", plan_router_gradient, given, normalize)[0]
