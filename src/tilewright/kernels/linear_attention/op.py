"""`linear_attention`: its checks, and the two operators behind it."""

from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.delta_rule import plans as by_channel
from tilewright.kernels.delta_rule.op import spec_like
from tilewright.kernels.linear_attention.configs import LARGEST_HEAD
from tilewright.kernels.linear_attention.plans import Scan, plan_backward, plan_forward
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    check_choice,
    check_tensors,
    listed,
    no_second_derivative,
    without_data,
)
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

NAMES = "q", "k", "v", "log_decay", "initial_state"


def linear_attention(
    q: Any, k: Any, v: Any, log_decay: Any = None, *, initial_state: Any = None, return_state: bool = False
) -> Any:
    """`out[t] = q[t] @ S[t]`, where `S[t] = exp(log_decay[t]) * S[t - 1] + outer(k[t], v[t])`.

    `q`, `k` and `v` are `[batch, heads, length, size]`, and `log_decay` is `[batch, heads, length]`; where it is -inf,
    the state starts afresh. With the shape of `k`, it has a decay for each row of the state. `initial_state` is
    `[batch, heads, key size, value size]`, and zeros by default. `return_state` also gives the state after the last
    token, in float32.
    """
    results = linear_attention_forward(q, k, v, log_decay, initial_state, return_state)
    return results if return_state else results[0]


def _check(given: dict[str, Any], return_state: object) -> None:
    check_choice("return_state", return_state, (False, True))
    present = {name: given[name] for name in NAMES if name in NAMES[:3] or given[name] is not None}
    check_tensors(**present)
    q, k, v = (given[name] for name in "qkv")
    for name, each in present.items():
        if each.dtype not in NARROW_RESULTS:
            raise InvalidTypeError(f"linear_attention takes {listed(NARROW_RESULTS)}, and `{name}` is {each.dtype}.")
    if not q.dtype is k.dtype is v.dtype:
        raise InvalidTypeError(f"`q`, `k` and `v` must have one type, not {q.dtype}, {k.dtype} and {v.dtype}.")
    for name in "qkv":
        if len(shape := given[name].shape) != 4:
            raise InvalidValueError(f"`{name}` must be [batch, heads, length, size], and has shape {shape}.")
        if shape[3] > LARGEST_HEAD:
            raise UnsupportedError(
                f"`{name}` has heads of size {shape[3]}; the state stays on chip, so {LARGEST_HEAD} is the most.",
                "Split them: parts of `v` give parts of the output, and parts of `q` and `k` give terms to add.",
            )
    shapes = {
        "k": q.shape,
        "v": (*q.shape[:3], v.shape[3]),
        "log_decay": q.shape if _decays_by_channel(given) else q.shape[:3],
        "initial_state": _state_shape(given),
    }
    for name, shape in shapes.items():
        if name in present and present[name].shape != shape:
            raise InvalidValueError(
                f"`{name}` has shape {present[name].shape}; with `q` of shape {q.shape}, it must have {shape}.",
                "Nothing is broadcast. A tensor that `expand` has repeated over batches or heads is not copied.",
            )


def _decays_by_channel(given: dict[str, Any]) -> bool:
    return given["log_decay"] is not None and len(given["log_decay"].shape) > 3


def _as_delta_rule(given: dict[str, Any]) -> by_channel.Problem:
    """Whose kernels, with no `beta`, write each value as it is."""
    return by_channel.Problem._make(map(given.get, by_channel.Problem._fields))


def _state_shape(given: dict[str, Any]) -> tuple[int, ...]:
    return *given["q"].shape[:2], given["q"].shape[3], given["v"].shape[3]


def _forward_specs(given: dict[str, Any], return_state: bool) -> list[TensorSpec]:
    _check(given, return_state)
    out = spec_like(given["v"])
    return [out, TensorSpec(_state_shape(given), dtypes.float32)] if return_state else [out]


def _backward_specs(given: dict[str, Any], wanted: tuple[str, ...]) -> list[TensorSpec]:
    return [
        TensorSpec(given[name].shape, dtypes.float32) if name == NAMES[-1] else spec_like(given[name])
        for name in wanted
    ]


def plan_linear_attention(plan: Plan, given: dict[str, Any], return_state: bool = False) -> None:
    out, *final = (plan.result(*spec) for spec in _forward_specs(given, return_state))
    if _decays_by_channel(given):
        by_channel.plan_forward(plan, _as_delta_rule(given), out, final[0] if final else None)
    else:
        plan_forward(plan, Scan(*(given[name] for name in NAMES)), out, final[0] if final else None)


def plan_linear_attention_gradients(plan: Plan, given: dict[str, Any], wanted: tuple[str, ...]) -> None:
    results = {name: plan.result(*spec) for name, spec in zip(wanted, _backward_specs(given, wanted), strict=True)}
    if _decays_by_channel(given):
        results |= {name: plan.scratch(*spec_like(given[name])) for name in NAMES[:4] if name not in wanted}
        by_channel.plan_backward(plan, _as_delta_rule(given), given["d_out"], given["d_state"], results)
    else:
        plan_backward(plan, Scan(*(given[name] for name in NAMES)), given["d_out"], given["d_state"], results)


def _fake_forward(return_state: bool, **given: Any) -> Any:
    return fakes(given["q"], _forward_specs(without_data(given), return_state))


def _fake_backward(inputs: tuple[Any, ...], wanted: tuple[str, ...], **_: Any) -> Any:
    return fakes(inputs[0], _backward_specs(without_data(dict(zip(NAMES, inputs, strict=True))), wanted))


def _saved(result: Any, **given: Any) -> Any:
    return SimpleNamespace(inputs=tuple(given[name] for name in NAMES))


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    (d_out, *d_state), v = gradient, saved.inputs[2]
    d_out = v.new_zeros(()).expand(v.shape) if d_out is None else d_out
    names = tuple(name for name in NAMES if getattr(wanted, name))
    found = linear_attention_backward(saved.inputs, d_out, d_state[0] if d_state else None, names)
    return dict(zip(names, found, strict=True))


def _flops(q: Any, v: Any) -> Any:
    """Those of the recurrence: each token adds to the state, and multiplies by it."""
    return 4 * q.numel() * v.shape[-1]


@op(
    backward=_gradients,
    save=_saved,
    autocast=dict.fromkeys("qkv", "low"),
    fake=_fake_forward,
    flops=lambda result, q, v, **_: _flops(q, v),
    name="linear_attention",
)
def linear_attention_forward(
    q: Any, k: Any, v: Any, log_decay: Any, initial_state: Any, return_state: bool
) -> tuple[Any, ...]:
    given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "initial_state": initial_state}
    return tuple(run_planned("linear_attention", plan_linear_attention, given, return_state))


@op(
    backward=no_second_derivative("linear_attention"),
    save=lambda result, **_: None,
    fake=_fake_backward,
    flops=lambda result, inputs, **_: 2 * _flops(inputs[0], inputs[2]),
)
def linear_attention_backward(
    inputs: tuple[Any, ...], d_out: Any, d_state: Any, wanted: tuple[str, ...]
) -> tuple[Any, ...]:
    given = dict(zip(NAMES, inputs, strict=True)) | {"d_out": d_out, "d_state": d_state}
    return tuple(run_planned("linear_attention", plan_linear_attention_gradients, given, wanted))
