"""The checks and launches of `layer_norm` and `rms_norm`."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import as_dtype
from tilewright.errors import InvalidValueError
from tilewright.kernels.common.dropout import dropout_rule
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.common.repacking import padded_scratch, with_merged
from tilewright.kernels.rows.configs import CONFIGS
from tilewright.kernels.rows.norm_kernels import Inputs, Statistics, add_rows, norm_backward, norm_forward
from tilewright.kernels.rows.plans import check_floats, row_launch, vector_length, working_type
from tilewright.kernels.rows.views import as_rows, like_dense_rows
from tilewright.language.memory.vectors import widest_vectors
from tilewright.layouts.memory import CHUNK
from tilewright.layouts.thread import ThreadLayout, with_axes
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import check_choice
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec
from tilewright.symbols import calculated

_ADDED_AT_ONCE = 4096
_REGISTERS_FOR_WEIGHTS = 32


class Settings(NamedTuple):
    centres: bool  # layer norm does, and RMS norm does not
    shape: tuple[int, ...]
    eps: float | None = None
    dropout_p: float = 0.0
    batch_invariant: bool = False

    @classmethod
    def of(cls, flat: tuple[Any, ...]) -> "Settings":
        """The operators take them with the shape last, and in one tuple, which is quicker to look through."""
        centres, eps, dropout_p, batch_invariant, *shape = flat
        return cls(centres, tuple(shape), eps, dropout_p, batch_invariant)

    @property
    def name(self) -> str:
        return "layer_norm" if self.centres else "rms_norm"


def forward_specs(given: dict[str, Any], settings: Settings, keeps_statistics: bool) -> list[TensorSpec | None]:
    """Checks a call, and gives the shapes and types of the result, the total and the statistics."""
    x, residual, shape = given["input"], given["residual"], settings.shape
    optional = {name: given[name] for name in ("weight", "bias", "residual") if given[name] is not None}
    check_floats(settings.name, input=x, **optional)
    if not shape or x.shape[-len(shape) :] != shape:
        raise InvalidValueError(f"normalized_shape must be the last sizes of the input's {x.shape}, not {shape}.")
    for name, each in optional.items():
        if each.shape != (wanted := x.shape if name == "residual" else shape):
            raise InvalidValueError(f"`{name}` must have shape {wanted}, not {each.shape}.")
    if not 0 <= settings.dropout_p <= 1:
        raise InvalidValueError(f"dropout_p is from 0 to 1, not {settings.dropout_p}.")
    check_choice("batch_invariant", settings.batch_invariant, (False, True))
    if settings.batch_invariant and given["seed"]:
        raise InvalidValueError("Dropout's mask depends on a row's place, so it cannot be batch_invariant.")
    total = TensorSpec(x.shape, dtypes.promote(x.dtype, (residual or x).dtype))
    statistics = TensorSpec((*x.shape[: -len(shape)], *[1] * len(shape)), working_type(x, residual))
    return [
        TensorSpec(x.shape, x.dtype),
        total if residual or given["seed"] else None,
        statistics if keeps_statistics and settings.centres else None,
        statistics if keeps_statistics else None,
    ]


def backward_specs(total: Any, settings: Settings, types: tuple[object, ...]) -> list[TensorSpec | None]:
    """`types` has that of each gradient that is wanted, in the order of `Inputs`."""
    shapes = total.shape, total.shape, settings.shape, settings.shape
    return [
        None if dtype is None else TensorSpec(shape, as_dtype(dtype))
        for shape, dtype in zip(shapes, types, strict=True)
    ]


def _rows(plan: Plan, given: dict[str, Any], settings: Settings, *tensors: View | None) -> list[Any]:
    rank = len(next(filter(None, tensors)).shape)
    return as_rows(plan, tensors, range(rank - len(settings.shape), rank), flat=bool(given["seed"]))


def _statistics(*given: View | None) -> Statistics:
    return Statistics._make(each and views.element_by_element(each) for each in given)


def _vector(plan: Plan, tensor: View | None) -> Any:
    return tensor and with_merged(plan, tensor, range(len(tensor.shape)))


def plan_norm(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], keeps_statistics: bool = False) -> Any:
    """Gives the view of the result."""
    settings = Settings.of(constants)
    results = [each and plan.result(*each) for each in forward_specs(given, settings, keeps_statistics)]
    if 0 in given["input"].shape:
        return results[0]
    out, total, mean, gain, x, residual = _rows(plan, given, settings, *results, given["input"], given["residual"])
    if settings.batch_invariant:
        x, residual = like_dense_rows(plan, [x, residual])
    config = CONFIGS["norm_with_dropout" if given["seed"] else "norm_with_residual" if residual else "norm"]
    launch = row_launch(plan, config, [out, total, x, residual])
    working = launch.tiling.working
    eps = calculated(working.numpy.type, np.finfo(working.numpy).eps if settings.eps is None else settings.eps)
    inputs = Inputs(x, residual, _vector(plan, given["weight"]), _vector(plan, given["bias"]))
    dropout = given["seed"] and dropout_rule(given["seed"], settings.dropout_p, working)
    pieces = _pieces(launch.tiling.layout, list(filter(None, inputs[2:])))
    how = {"centres": settings.centres, "pieces": pieces}
    launch(norm_forward, inputs, out, total, _statistics(mean, gain), eps, dropout, **how)
    return results[0]


def _pieces(layout: ThreadLayout, vectors: list[Any]) -> int:
    """The fewest that a tile can be finished in, if a piece's weights are to fit in registers beside it."""
    run, columns = widest_vectors(layout, 1, dtypes.float16).length, with_axes(layout, [1]).register_count
    registers = sum(columns * max(each.dtype.size, 4 // min(run, vector_length([each]))) // 4 for each in vectors)
    counts = [count for count in range(1, columns // run + 1) if columns // run % count == 0]
    return next((count for count in counts if registers <= count * _REGISTERS_FOR_WEIGHTS), counts[-1])


def plan_norm_gradients(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], types: tuple[Any, ...]) -> None:
    settings, working = Settings.of(constants), given["gain"].dtype
    d_x, d_residual, *vectors = (e and plan.result(*e) for e in backward_specs(given["total"], settings, types))
    vectors, width = [_vector(plan, each) for each in vectors], prod(settings.shape)
    if 0 in given["total"].shape:
        parts = [each and padded_scratch(plan, (0, width), working) for each in vectors]
    else:
        names = "total", "d_out", "d_total", "mean", "gain"
        *tensors, mean, gain = _rows(plan, given, settings, d_x, d_residual, *(given[name] for name in names))
        parts = _plan_pass(plan, given, settings, tensors, _statistics(mean, gain), vectors)
    if any(vectors) and width:
        rows = min(max(power_of_two(next(filter(None, parts)).shape[0]), 8), 128)
        columns = _ADDED_AT_ONCE // rows
        plan.launch(add_rows, *(tuple(filter(None, each)) for each in (parts, vectors)), shape=(rows, columns))


def _plan_pass(
    plan: Plan, given: dict[str, Any], settings: Settings, tensors: list[Any], statistics: Statistics, wanted: list[Any]
) -> list[Any]:
    """Gives the weight's and the bias's gradients, where those are `wanted`, in parts to be added up."""
    if settings.batch_invariant:
        tensors = [*tensors[:2], *like_dense_rows(plan, tensors[2:])]
    d_x, d_residual, total, d_out, d_total = tensors
    weight, working, width = _vector(plan, given["weight"]), given["gain"].dtype, total.shape[-1]
    dropout = given["seed"] and dropout_rule(given["seed"], settings.dropout_p, working)

    def arguments(*found: Any) -> tuple[Any, ...]:
        return total, weight, statistics, d_out, d_total, Inputs(*found), dropout

    launch = row_launch(plan, CONFIGS["norm_backward"], tensors, working)
    if launch.tiling.loops or not (any(wanted) and (d_x or d_residual)):
        if d_x or d_residual:
            row_launch(plan, CONFIGS["norm_backward_alone"], tensors, working)(
                norm_backward, *arguments(d_x, d_residual)
            )
        if not any(wanted):
            return wanted
        launch = row_launch(plan, CONFIGS["weights_backward"], [total, d_out], working, reduces=False)
        d_x = d_residual = d_total = weight = dropout = None
    stand_in = View(0, (2, width), (CHUNK * width, 1), working, 0)  # for a part, of which only the type counts
    down = launch.blocks_down(norm_backward, *arguments(d_x, d_residual, *(each and stand_in for each in wanted)))
    parts = [each and padded_scratch(plan, (down, width), working) for each in wanted]
    launch(norm_backward, *arguments(d_x, d_residual, *parts), down=down)
    return parts
