"""The checks and launches of `sample`."""

from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.repacking import padded_scratch, repacked, with_merged
from tilewright.kernels.sampling.configs import RUN, SUMMARY, DrawConfig, draw_config
from tilewright.kernels.sampling.kernel import draw_tokens
from tilewright.kernels.sampling.settings import MOST, Settings
from tilewright.kernels.sampling.summaries import Summary, part_layout, summarise
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import NARROW_RESULTS, broadcasts_to, check_tensors, listed, surely
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec
from tilewright.symbols import calculated
from tilewright.targets import Feature

_NOT_PER_ROW = "logits", "seed"
_WHOLE_NUMBERS = "top_k", "seeds", "positions"
_RANGES = {"temperature": "finite and at least 0", "top_k": "at least 0, which keeps all", "top_p": "from 0 to 1"}
_RANGES["min_p"] = _RANGES["top_p"]


def result_specs(given: dict[str, Any], return_valid: bool) -> list[TensorSpec]:
    """Checks the tensors of a call."""
    logits = given["logits"]
    check_tensors(logits=logits)
    if logits.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"sample takes logits of {listed(NARROW_RESULTS)}, not {logits.dtype}.")
    if not logits.shape or surely(logits.shape[-1] == 0):
        raise InvalidValueError(f"The last axis of the logits needs at least one token; their shape is {logits.shape}.")
    rows = logits.shape[:-1]
    for name, each in given.items():
        if name in _NOT_PER_ROW or not isinstance(each, View):
            continue
        is_whole = name in _WHOLE_NUMBERS
        if not (each.dtype.is_integer or (each.dtype in (*NARROW_RESULTS, dtypes.float64) and not is_whole)):
            raise InvalidTypeError(f"`{name}` must hold {'integers' if is_whole else 'numbers'}, not {each.dtype}.")
        if not broadcasts_to(each.shape, rows):
            raise InvalidValueError(f"`{name}` has one value for each row, so shape {rows}, not {each.shape}.")
    return [TensorSpec(rows, dtypes.int64), *[TensorSpec(rows, dtypes.bool_)] * return_valid]


def checked_number(name: str, value: Any) -> Any:
    is_whole = name in _WHOLE_NUMBERS
    kind, wanted = (Integral, "an int") if is_whole else (Real, "a number")
    if value.__class__ is bool or not issubclass(value.__class__, kind):
        raise InvalidTypeError(f"{name} must be {wanted} or a tensor, not {value.__class__.__name__}.")
    if name not in MOST:
        if not -(2**63) <= value < 2**64:
            raise InvalidValueError(f"{name} must fit in 64 bits, and {value} does not.")
        return calculated(_same_bits, value)
    if not 0 <= value <= MOST[name]:
        raise InvalidValueError(f"{name} is {_RANGES[name]}, not {value}.")
    return calculated(np.int64 if is_whole else np.float32, value)


def _same_bits(number: int) -> np.int64:
    return np.uint64(int(number) % 2**64).astype(np.int64)


def _as_vector(plan: Plan, tensor: View, rows: tuple[int, ...]) -> View:
    matrix = views.with_axis(views.with_axis(tensor.broadcast_to(rows), 0), 0)
    return views.element_by_element(views.without_axis(with_merged(plan, matrix, range(1, len(rows) + 2)), 0))


def plan_sample(plan: Plan, given: dict[str, Any], min_p_first: bool = False, return_valid: bool = False) -> None:
    results = [plan.result(*each) for each in result_specs(given, return_valid)]
    logits, shape = given["logits"], results[0].shape
    values = {name: x for name, x in given.items() if x is not None and name not in _NOT_PER_ROW}
    values |= {name: checked_number(name, x) for name, x in values.items() if not isinstance(x, View)}
    if 0 in shape:
        return
    values |= {name: _as_vector(plan, x, shape) for name, x in values.items() if isinstance(x, View)}
    tokens, *valid = (_as_vector(plan, each, shape) for each in results)
    logits = with_merged(plan, views.with_axis(logits, 0), range(len(shape) + 1))
    rows, vocabulary = logits.shape
    if vocabulary > 1 and abs(logits.strides[1]) > 1:
        logits = repacked(plan, logits, needs_rows=True)

    scratch = (padded_scratch(plan, (rows, cdiv(vocabulary, RUN)), dtypes.float32) for _ in Summary._fields)
    summary = Summary._make(map(views.element_by_element, scratch))
    layout = part_layout(logits.dtype, SUMMARY.warps, SUMMARY.thread_bytes)
    how = {"layout": layout, "warps": SUMMARY.warps, "blocks_per_sm": SUMMARY.blocks_per_sm}
    plan.launch(summarise, logits, values["temperature"], summary, **how)

    config, settings = draw_config(vocabulary), Settings._make(map(values.get, Settings._fields))
    noise = (given["seed"], None) if given["seed"] else (values["seeds"], values["positions"])
    arguments = logits, summary, settings, *noise, tokens, next(iter(valid), None)

    def draw(cluster: int) -> None:
        shape = {"grid": rows * cluster, "cluster": cluster, "warps": config.warps}
        how = {"config": config, "min_p_first": min_p_first, "blocks_per_sm": config.blocks_per_sm}
        plan.launch(draw_tokens, *arguments, **shape, **how)

    cluster = _cluster_size(plan, config, rows) if "top_p" in values else 1
    if cluster > 1:
        plan.prefer(partial(draw, cluster), partial(draw, 1))
    else:
        draw(1)


def _cluster_size(plan: Plan, config: DrawConfig, rows: int) -> int:
    """The largest with which all the rows still run at once. Large clusters cannot use every SM."""
    sizes = config.clusters if plan.place.target.has(Feature.CLUSTERS) else ()
    return next((size for size in sizes if rows * size * (2 if size > 2 else 1) <= plan.place.sms), 1)
