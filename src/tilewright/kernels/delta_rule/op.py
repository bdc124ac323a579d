"""`gated_delta_rule`: its checks, and the two operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.delta_rule.configs import DEPTHS
from tilewright.kernels.delta_rule.plans import Problem, plan_backward, plan_forward
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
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

NAMES = Problem._fields
_OF_TOKENS = NAMES[:5]


def gated_delta_rule(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any,
    *, initial_state: Any = None, return_state: bool = False, offsets: Any = None,
) -> Any:  # fmt: skip
    """At each token `S *= exp(log_decay)`, then `S += outer(k, beta * (v - k @ S))`, and `out = q @ S`.

    `q` and `k` are `[batch, key heads, length, key size]`, `v` is `[batch, heads, length, value size]`, and `log_decay`
    and `beta` are `[batch, heads, length]`; with a last axis of the key size, `log_decay` is for each row of `S`.
    `initial_state` is `[batch, heads, key size, value size]`, and zeros by default. `return_state` also gives the
    state after the last token, in float32. With `offsets`, sequences lie end to end in `[tokens, heads, ...]`, and each
    has a state.
    """
    results = gated_delta_rule_forward(q, k, v, log_decay, beta, initial_state, offsets, return_state)
    return results if return_state else results[0]


def _check(given: dict[str, Any]) -> None:
    present = {name: given[name] for name in NAMES if name in _OF_TOKENS or given[name] is not None}
    check_tensors(**present)
    offsets, (q, k, v) = present.pop("offsets", None), (given[name] for name in "qkv")
    for name, each in present.items():
        if each.dtype not in NARROW_RESULTS:
            raise InvalidTypeError(f"gated_delta_rule takes {listed(NARROW_RESULTS)}, and `{name}` is {each.dtype}.")
    if not q.dtype is k.dtype is v.dtype:
        raise InvalidTypeError(f"`q`, `k` and `v` must have one type, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if offsets and offsets.dtype not in (dtypes.int32, dtypes.int64):
        raise InvalidTypeError(f"`offsets` must be int32 or int64, not {offsets.dtype}.")
    if offsets and (len(offsets.shape) != 1 or surely(offsets.shape[0] == 0)):
        raise InvalidValueError(f"`offsets` must be a vector of sequences + 1 numbers, and has shape {offsets.shape}.")
    for name in "qkv":
        if len(shape := given[name].shape) != (3 if offsets else 4):
            wanted = "[tokens, heads, size], since there are `offsets`" if offsets else "[batch, heads, length, size]"
            raise InvalidValueError(f"`{name}` must be {wanted}, and has shape {shape}.")
    if surely(q.shape[-1] > DEPTHS[-1]):
        raise UnsupportedError(
            f"`q` has heads of size {q.shape[-1]}; the state stays on chip, so {DEPTHS[-1]} is the most."
        )
    if surely(v.shape[1] % q.shape[1] != 0 if q.shape[1] else v.shape[1] != 0):
        raise InvalidValueError(f"`v` has {v.shape[1]} heads, which is no multiple of the {q.shape[1]} of `q`.")
    front = q.shape[0], v.shape[1], *q.shape[2:-1]
    shapes = {
        "k": q.shape,
        "v": (*front, v.shape[-1]),
        "log_decay": (*front, q.shape[-1]) if len(given["log_decay"].shape) > len(front) else front,
        "beta": front,
        "initial_state": _state_shape(given),
    }
    for name, shape in shapes.items():
        if name in present and differ(present[name].shape, shape):
            raise InvalidValueError(
                f"`{name}` has shape {present[name].shape}; with `q` of shape {q.shape} and {v.shape[1]} heads of "
                f"values, it must have {shape}.",
                "Nothing is broadcast. A tensor that `expand` has repeated over batches or heads is not copied.",
            )


def _state_shape(given: dict[str, Any]) -> tuple[int, ...]:
    q, v, offsets = given["q"], given["v"], given["offsets"]
    return offsets.shape[0] - 1 if offsets else q.shape[0], v.shape[1], q.shape[-1], v.shape[-1]


def spec_like(tensor: View) -> TensorSpec:
    """With the heads after the tokens in memory, if that is where the tensor has them."""
    heads_follow = len(tensor.shape) == 4 and 0 < tensor.strides[1] < tensor.strides[2]
    return TensorSpec(tensor.shape, tensor.dtype, (0, 2, 1, 3) if heads_follow else None)


def _forward_specs(given: dict[str, Any], return_state: bool) -> list[TensorSpec]:
    check_choice("return_state", return_state, (False, True))
    _check(given)
    out = spec_like(given["v"])
    return [out, TensorSpec(_state_shape(given), dtypes.float32)] if return_state else [out]


def _backward_specs(given: dict[str, Any]) -> dict[str, TensorSpec]:
    state = {"initial_state": TensorSpec(_state_shape(given), dtypes.float32)} if given["initial_state"] else {}
    return {name: spec_like(given[name]) for name in _OF_TOKENS} | state


def _batched(tensors: dict[str, Any], is_packed: bool) -> dict[str, Any]:
    """With packed tokens as `[1, heads, tokens, ...]`."""
    return {
        name: _heads_first(x) if is_packed and name in (*_OF_TOKENS, "out", "d_out") else x
        for name, x in tensors.items()
    }


def _heads_first(x: View) -> View:
    swapped = [(axes[1], axes[0], *axes[2:]) for axes in (x.shape, x.strides)]
    return views.with_axis(View(x.address, swapped[0], swapped[1], x.dtype, x.slot), 0)


def plan_gated_delta_rule(plan: Plan, given: dict[str, Any], return_state: bool = False) -> None:
    out, *final = (plan.result(*spec) for spec in _forward_specs(given, return_state))
    given = _batched(given | {"out": out}, bool(given["offsets"]))
    plan_forward(plan, Problem(*(given[name] for name in NAMES)), given["out"], final[0] if final else None)


def plan_gated_delta_rule_gradients(plan: Plan, given: dict[str, Any]) -> None:
    results = {name: plan.result(*spec) for name, spec in _backward_specs(given).items()}
    given, results = (_batched(each, bool(given["offsets"])) for each in (given, results))
    plan_backward(plan, Problem(*(given[name] for name in NAMES)), given["d_out"], given["d_state"], results)


def _fake_forward(return_state: bool, **given: Any) -> Any:
    return fakes(given["q"], _forward_specs(without_data(given), return_state))


def _fake_backward(inputs: tuple[Any, ...], **_: Any) -> Any:
    return fakes(inputs[0], [*_backward_specs(without_data(dict(zip(NAMES, inputs, strict=True)))).values()])


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    (d_out, *d_state), v = gradient, saved.inputs[2]
    d_out = v.new_zeros(()).expand(v.shape) if d_out is None else d_out
    found = gated_delta_rule_backward(saved.inputs, d_out, d_state[0] if d_state else None)
    return {name: x for name, x in zip(NAMES, found, strict=False) if getattr(wanted, name)}


def _flops(q: Any, v: Any) -> Any:
    """Those of the recurrence: each token multiplies the state by its key, adds to it, and multiplies by its query."""
    return 6 * v.numel() * q.shape[-1]


@op(
    backward=_gradients,
    save=lambda result, **given: SimpleNamespace(inputs=tuple(given[name] for name in NAMES)),
    autocast=dict.fromkeys("qkv", "low"),
    fake=_fake_forward,
    flops=lambda result, q, v, **_: _flops(q, v),
    name="gated_delta_rule",
)
def gated_delta_rule_forward(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, initial_state: Any, offsets: Any, return_state: bool
) -> tuple[Any, ...]:
    given = dict(zip(NAMES, (q, k, v, log_decay, beta, initial_state, offsets), strict=True))
    return tuple(run_planned("gated_delta_rule", plan_gated_delta_rule, given, return_state))


@op(
    backward=no_second_derivative("gated_delta_rule"),
    save=lambda result, **_: None,
    fake=_fake_backward,
    flops=lambda result, inputs, **_: 2 * _flops(inputs[0], inputs[2]),
)
def gated_delta_rule_backward(inputs: tuple[Any, ...], d_out: Any, d_state: Any) -> tuple[Any, ...]:
    given = dict(zip(NAMES, inputs, strict=True)) | {"d_out": d_out, "d_state": d_state}
    return tuple(run_planned("gated_delta_rule", plan_gated_delta_rule_gradients, given))
