"""`linear_cross_entropy`: its checks, and the operators behind it."""

from math import inf
from numbers import Integral
from types import SimpleNamespace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.layers import as_rows, check_layer, with_gradients
from tilewright.kernels.cross_entropy.configs import chunks
from tilewright.kernels.cross_entropy.plans import (
    OF_TOKENS,
    Settings,
    plan_chunk,
    plan_scaled,
    plan_start,
    plan_total,
    sums_specs,
)
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import (
    as_float,
    check_choice,
    check_tensors,
    differ,
    is_symbol,
    no_second_derivative,
    surely,
    without_data,
)
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

_NAME = "linear_cross_entropy"


def linear_cross_entropy(
    x: Any, weight: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0, softcap: float | None = None, z_loss: float = 0.0, num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    """`cross_entropy(x @ weight.T, labels)` in float32, without ever holding all the logits.

    `x` is `[..., hidden]`, `weight` is `[vocabulary, hidden]` and `labels` is `[...]`.
    With `softcap`, the logits are `softcap * tanh(logits / softcap)`.
    `z_loss` times the square of the logits' log-sum-exp is added to each token's loss.
    `num_items_in_batch`, a number or a tensor, is what the sum is divided by, in place of the count of labels.
    """
    shape = tuple(getattr(labels, "shape", ()))
    if hasattr(x, "shape") and hasattr(labels, "shape") and differ(x.shape[:-1], shape):
        raise InvalidValueError(f"`labels` has shape {shape}, and `x` {tuple(x.shape)}: each row of `x` has one label.")
    if len(shape) != 1 and hasattr(labels, "shape"):
        labels = labels.reshape(-1)
    settings = ignore_index, reduction, label_smoothing, softcap, z_loss
    wanted = () if reduction == "none" else with_gradients(x=x, weight=weight)
    loss = loss_and_sums(as_rows(x), weight, labels, num_items_in_batch, settings, wanted)[0]
    return loss.reshape(shape) if reduction == "none" and len(shape) != 1 else loss


def _checked(given: dict[str, Any], settings: tuple[Any, ...]) -> Settings:
    ignore_index, reduction, label_smoothing, softcap, z_loss = settings
    check_layer(given["x"], weight=given["weight"])
    check_tensors(labels=(labels := given["labels"]))
    if labels.dtype not in (dtypes.int32, dtypes.int64):
        raise InvalidTypeError(f"`labels` is int32 or int64, not {labels.dtype}.")
    if surely(given["weight"].shape[0] == 0):
        raise InvalidValueError(f"`weight` has shape {given['weight'].shape}, and so the vocabulary is empty.")
    if isinstance(ignore_index, bool) or not (isinstance(ignore_index, Integral) or is_symbol(ignore_index)):
        raise InvalidTypeError(f"ignore_index must be an integer, not {ignore_index!r}.")
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    label_smoothing, z_loss = as_float("label_smoothing", label_smoothing), as_float("z_loss", z_loss)
    softcap = None if softcap is None else as_float("softcap", softcap)
    if isinstance(label_smoothing, float) and not 0 <= label_smoothing <= 1:
        raise InvalidValueError(f"label_smoothing is between 0 and 1, not {label_smoothing}.")
    if isinstance(z_loss, float) and not 0 <= z_loss < inf:
        raise InvalidValueError(f"z_loss must be finite and not negative, and is {z_loss}.")
    if isinstance(softcap, float) and not 0 < softcap < inf:
        raise InvalidValueError(f"softcap must be finite and positive, and is {softcap}.", "None is for no cap.")
    _check_items(given["num_items_in_batch"], reduction)
    return Settings(ignore_index, reduction, label_smoothing, softcap, z_loss)


def _check_items(items: Any, reduction: str) -> None:
    if items is not None and reduction == "none":
        raise InvalidValueError('num_items_in_batch divides the sum of the losses, and reduction="none" has no sum.')
    if isinstance(items, View) and any(surely(size != 1) for size in items.shape):
        raise InvalidValueError(f"`num_items_in_batch` has one element, not shape {items.shape}.")


def _plan_checked(plan: Plan, given: dict[str, Any], settings: tuple[Any, ...], wanted: tuple[str, ...]) -> None:
    checked, items = _checked(given, settings), given["num_items_in_batch"]
    if not (items is None or isinstance(items, View)):
        given = given | {"num_items_in_batch": as_float("num_items_in_batch", items)}
    plan_start(plan, given, checked, wanted)


def _in_chunks(given: dict[str, Any], settings: tuple[Any, ...], wanted: tuple[str, ...]) -> dict[str, Any]:
    """Each chunk is a call of its own, so that all use the same scratch memory, and the same few recordings."""
    names = *OF_TOKENS, "scales", *["d_x"] * ("x" in wanted), *["first_rows", "last_rows"] * ("weight" in wanted)
    found = dict(zip(names, run_planned(_NAME, _plan_checked, given, settings, wanted), strict=True))
    operands = {name: given[name] for name in ("x", "weight", "weights")} | found
    settings = *settings[:2], *(None if each is None else float(each) for each in settings[2:])
    for start, stop in chunks(*given["x"].shape) if wanted else ():
        run_planned(_NAME, plan_chunk, operands, settings, start, stop)
    return found


def _scaled(bands: tuple[Any, ...], factor: Any, dtype: Any) -> Any:
    given = {f"band{number}": band for number, band in enumerate(bands)} | {"factor": factor}
    return run_planned(_NAME, plan_scaled, given, as_dtype(dtype))[0]


def _fake(settings: tuple[Any, ...], wanted: tuple[str, ...], **given: Any) -> Any:
    views = without_data(given)
    shape = views["labels"].shape if _checked(views, settings).reduction == "none" else ()
    specs = sums_specs(views["x"], views["weight"], wanted)
    if "last_rows" in specs and views["x"].dtype is dtypes.bfloat16:
        specs["last_rows"] = specs["last_rows"]._replace(dtype=dtypes.bfloat16)
    return fakes(given["x"], [TensorSpec(shape, dtypes.float32), *specs.values()])


def _saved(result: Any, x: Any, weight: Any, labels: Any, settings: Any, wanted: Any, **_: Any) -> Any:
    if settings[1] == "none":
        return SimpleNamespace(x=x, weight=weight, labels=labels, settings=settings, sums=None)
    return SimpleNamespace(sums=result[1:], names=wanted, dtype=x.dtype)


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    if saved.sums is None:
        names = tuple(name for name in ("x", "weight") if getattr(wanted, name))
        found = weighted_gradients(saved.x, saved.weight, saved.labels, gradient[0], saved.settings, names)
        return dict(zip(names, found, strict=True))
    return dict(zip(saved.names, scaled_gradients(saved.sums, gradient[0], saved.dtype, saved.names), strict=True))


def _flops(result: Any, x: Any, weight: Any, wanted: tuple[str, ...], **_: Any) -> Any:
    return 2 * x.numel() * weight.shape[0] * (1 + len(wanted))


@op(backward=_gradients, save=_saved, autocast={"x": "low", "weight": "low"}, fake=_fake, flops=_flops, name=_NAME)
def loss_and_sums(
    x: Any, weight: Any, labels: Any, num_items_in_batch: Any, settings: tuple[Any, ...], wanted: tuple[str, ...]
) -> tuple[Any, ...]:
    """Besides the loss, it gives the `wanted` gradients, that of `weight` in two bands of rows."""
    given = {"x": x, "weight": weight, "labels": labels, "num_items_in_batch": num_items_in_batch, "weights": None}
    found = _in_chunks(given, settings, wanted)
    if settings[1] == "none":
        return (found["losses"],)
    if "weight" in wanted and as_dtype(x.dtype) is dtypes.bfloat16:
        found["last_rows"] = _scaled((found["last_rows"],), None, x.dtype)
    loss = run_planned(_NAME, plan_total, {name: found[name] for name in ("losses", "scales")})[0]
    return loss, *_sums_in(found)


def _sums_in(found: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(found[name] for name in ("d_x", "first_rows", "last_rows") if name in found)


def _by_gradient(sums: tuple[Any, ...], wanted: tuple[str, ...]) -> list[tuple[Any, ...]]:
    return [sums[:1] if name == "x" else sums[-2:] for name in wanted]


def _fake_scaled(sums: tuple[Any, ...], factor: Any, dtype: Any, wanted: tuple[str, ...]) -> Any:
    shapes = [(sum(band.shape[0] for band in bands), bands[0].shape[1]) for bands in _by_gradient(sums, wanted)]
    return tuple(sums[0].new_empty(shape, dtype=dtype) for shape in shapes)


_BACKWARD: dict[str, Any] = {
    "backward": no_second_derivative(_NAME),
    "save": lambda result, **_: None,
    "name": f"{_NAME}_backward",
}


@op(fake=_fake_scaled, **_BACKWARD)
def scaled_gradients(sums: tuple[Any, ...], factor: Any, dtype: Any, wanted: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(_scaled(bands, factor, dtype) for bands in _by_gradient(sums, wanted))


def _fake_weighted(wanted: tuple[str, ...], **given: Any) -> Any:
    return tuple(given[name].new_empty(given[name].shape) for name in wanted)


@op(fake=_fake_weighted, flops=_flops, **_BACKWARD)
def weighted_gradients(
    x: Any, weight: Any, labels: Any, weights: Any, settings: tuple[Any, ...], wanted: tuple[str, ...]
) -> tuple[Any, ...]:
    """Each token's loss has a gradient of its own, in `weights`, so the logits are worked out again."""
    given = {"x": x, "weight": weight, "labels": labels, "num_items_in_batch": None, "weights": weights}
    sums = _sums_in(_in_chunks(given, settings, wanted))
    return tuple(_scaled(bands, None, x.dtype) for bands in _by_gradient(sums, wanted))
