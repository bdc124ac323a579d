"""`gated_activation`: the middle of a gated MLP, for when something else does its products."""

from typing import Any

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.repacking import with_merged
from tilewright.kernels.gated_mlp.activation_kernel import map_elements
from tilewright.kernels.gated_mlp.gates import GATES, Activation, ActivationGradients
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_choice,
    check_tensors,
    differ,
    listed,
    no_second_derivative,
    without_data,
)
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned


def _check(given: dict[str, Any], activation: str) -> None:
    gate, up = given["gate"], given["up"]
    check_choice("activation", activation, GATES)
    check_tensors(gate=gate, up=up)
    if gate.dtype not in NARROW_RESULTS or up.dtype is not gate.dtype:
        raise InvalidTypeError(
            f"`gate` and `up` have one type, {listed(NARROW_RESULTS)}, not {gate.dtype} and {up.dtype}."
        )
    if differ(gate.shape, up.shape):
        raise InvalidValueError(f"`gate` and `up` have one shape, not {gate.shape} and {up.shape}.")


def _as_matrix(plan: Plan, x: View) -> View:
    while len(x.shape) < 2:
        x = views.with_axis(x, 0)
    return with_merged(plan, x, range(len(x.shape) - 1))


def plan_activation(plan: Plan, given: dict[str, Any], activation: str) -> None:
    """Or with a third tensor, the result's gradient, the gradients of the first two."""
    _check(given, activation)
    function = (Activation if len(given) == 2 else ActivationGradients)(GATES[activation])
    outputs = [plan.result(given["gate"].shape, given["gate"].dtype) for _ in range(len(given) - 1)]
    if 0 not in outputs[0].shape:
        sources, results = (tuple(_as_matrix(plan, x) for x in each) for each in (given.values(), outputs))
        plan.launch(map_elements, sources, results, function=function)


def _fake(gate: Any, up: Any, activation: str) -> Any:
    _check(without_data({"gate": gate, "up": up}), activation)
    return gate.new_empty(gate.shape)


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    return dict(zip(("gate", "up"), activation_backward(saved.gate, saved.up, gradient, saved.activation), strict=True))


@op(backward=_gradients, fake=_fake)
def gated_activation(gate: Any, up: Any, *, activation: str = "swiglu") -> Any:
    """`silu(gate) * up`, or with "geglu" `gelu(gate, approximate="tanh") * up`, rounded once."""
    return run_planned("gated_activation", plan_activation, {"gate": gate, "up": up}, activation)[0]


@op(
    backward=no_second_derivative("gated_activation"),
    save=lambda result, **_: None,
    fake=lambda gate, **_: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)),
    name="gated_activation_backward",
)
def activation_backward(gate: Any, up: Any, d_out: Any, activation: str) -> tuple[Any, ...]:
    return tuple(run_planned("gated_activation", plan_activation, {"gate": gate, "up": up, "d_out": d_out}, activation))
