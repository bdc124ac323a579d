"""`rotary`, and its gradients."""

from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

from tilewright.errors import InvalidValueError
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.rows.configs import ROTARY
from tilewright.kernels.rows.plans import check_floats, grid_layout, vector_length
from tilewright.kernels.rows.rotary_kernels import Parts, rotate, rotate_backward
from tilewright.language.core.elementwise import cdiv
from tilewright.layouts.memory import CHUNK
from tilewright.layouts.thread import WARP, ThreadLayout
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import check_choice, no_second_derivative, without_data
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned

_MOST_BLOCKS = 2**31 - 1
_MOST_ACCESSES = 4  # of a thread, to one part of one head


def rotary(x: Any, cos: Any, sin: Any, *, interleaved: bool = False) -> Any:
    """Turns pairs of elements of `x`, `[batch, heads, length, dim]`, by the angles of `[length, r/2]` tables.

    The tables may also be `[batch, length, r/2]`. A pair is elements `i` and `i + r/2`, or if `interleaved`, `2i` and
    `2i + 1`. Elements past `r` pass through.
    """
    check_choice("interleaved", interleaved, (False, True))
    return rotated(x, cos, sin, interleaved, False)


def _checked_order(x: Any, cos: Any, sin: Any) -> tuple[int, ...]:
    """The result's axes in memory: heads stay inside positions, as they are after a projection."""
    check_floats("rotary", x=x, cos=cos, sin=sin)
    if len(x.shape) != 4:
        raise InvalidValueError(f"rotary takes x as [batch, heads, length, dim], not shape {x.shape}.")
    if cos.shape != sin.shape:
        raise InvalidValueError(f"`cos` has shape {cos.shape}, and `sin` {sin.shape}.")
    batch, _, length, size = x.shape
    if cos.shape[:-1] not in ((length,), (batch, length), (1, length)) or 2 * cos.shape[-1] > size:
        raise InvalidValueError(
            f"For x of shape {x.shape}, the tables are [{length}, r/2] or [{batch}, {length}, r/2], with r at most "
            f"{size}; they are {cos.shape}."
        )
    return (0, 2, 1, 3) if x.strides[1] < x.strides[2] else (0, 1, 2, 3)


def _fake(x: Any, cos: Any, sin: Any, **_: Any) -> Any:
    order = _checked_order(**without_data({"x": x, "cos": cos, "sin": sin}))
    return x.new_empty([x.shape[axis] for axis in order]).permute(order)


def _saved(result: Any, x: Any, cos: Any, sin: Any, **settings: bool) -> SimpleNamespace:
    return SimpleNamespace(x=x if cos.requires_grad or sin.requires_grad else None, cos=cos, sin=sin, **settings)


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    given = gradient, saved.cos, saved.sin, saved.interleaved
    found = {"x": rotated(*given, not saved.back) if wanted.x else None}
    if wanted.cos or wanted.sin:
        found["cos"], found["sin"] = rotary_backward(saved.x, *given, saved.back)
    return found


@op(backward=_gradients, save=_saved, fake=_fake, name="rotary")
def rotated(x: Any, cos: Any, sin: Any, interleaved: bool, back: bool) -> Any:
    return run_planned("rotary", plan_rotary, {"x": x, "cos": cos, "sin": sin}, interleaved, back)[0]


@op(
    backward=no_second_derivative("With respect to its tables, rotary"),
    save=lambda result, **_: None,
    fake=lambda cos, sin, **_: (cos.new_empty(cos.shape), sin.new_empty(sin.shape)),
)
def rotary_backward(x: Any, d_out: Any, cos: Any, sin: Any, interleaved: bool, back: bool) -> tuple[Any, ...]:
    given = {"x": x, "d_out": d_out, "cos": cos, "sin": sin}
    return tuple(run_planned("rotary", _plan_table_gradients, given, interleaved, back))


def parts_of(x: View, pairs: int, interleaved: bool) -> list[Any]:
    between = partial(views.columns, x)
    halves = [between(0, 2 * pairs), None] if interleaved else [between(0, pairs), between(pairs, 2 * pairs)]
    return [*halves, between(2 * pairs, x.shape[-1]) if 2 * pairs < x.shape[-1] else None]


def _layout(parts: list[Any], threads: int, rows: int | None = None, least_vector: int = 1) -> ThreadLayout:
    """For one access a thread, unless the tile must have so many `rows`."""
    given = [part for part in parts if part]
    vector = max(vector_length(given), least_vector)
    across = min(power_of_two(cdiv(given[0].shape[3], vector)), WARP)
    if rows is None:
        return grid_layout((threads // across, across * vector), (threads // across, across), 1, vector)
    repeats = min(max(across * rows // threads, 1), _MOST_ACCESSES)
    return grid_layout((rows, threads // rows * vector * repeats), (rows, threads // rows), 1, vector)


def plan_rotary(plan: Plan, given: dict[str, Any], interleaved: bool = False, back: bool = False) -> None:
    config, (x, cos, sin) = ROTARY, given.values()
    order = _checked_order(x, cos, sin)
    out, pairs = plan.result(x.shape, x.dtype, order), cos.shape[-1]
    if 0 in x.shape:
        return
    tables = (views.with_axis(table, len(table.shape) - 2) for table in (cos, sin))
    tensors = [x, out, *(table.broadcast_to((*x.shape[:3], pairs)) for table in tables)]
    is_decoding = x.shape[2] < min(x.shape[1], WARP)  # a tile then runs down the heads
    x, out, cos, sin = [each.permuted(0, 2, 1, 3) for each in tensors] if is_decoding else tensors
    source, result = parts_of(x, pairs, interleaved), parts_of(out, pairs, interleaved)
    layouts = [_layout(source[:2] + result[:2], config.warps * WARP, least_vector=1 + interleaved)]
    if source[2]:
        layouts.append(_layout([source[2], result[2]], config.warps * WARP, rows=layouts[0].shape[0]))
    accesses = (2 - interleaved) + sum(each.register_count * x.dtype.size // CHUNK for each in layouts[1:])
    most = 1 if is_decoding else max(2 * config.heads // accesses // (1 + (x.dtype.size == 8)), 1)
    heads = max(count for count in range(1, most + 1) if x.shape[1] % count == 0)
    columns = max(cdiv(part.shape[3], layout.shape[1]) for part, layout in zip(source[::2], layouts, strict=False))
    tasks = prod((x.shape[0], x.shape[1] // heads, cdiv(x.shape[2], layouts[0].shape[0]), columns))
    plan.launch(
        rotate,
        Parts(*source),
        Parts(*result),
        cos,
        sin,
        layouts=tuple(layouts),
        heads=heads,
        back=back,
        grid=min(tasks, _MOST_BLOCKS),
        warps=config.warps,
        blocks_per_sm=config.blocks_per_sm,
    )


def _plan_table_gradients(plan: Plan, given: dict[str, Any], interleaved: bool, back: bool) -> None:
    tables = [plan.result(given[name].shape, given[name].dtype) for name in ("cos", "sin")]
    if 0 in tables[0].shape:
        return
    x, d_out = (parts_of(given[name], tables[0].shape[-1], interleaved)[:2] for name in ("x", "d_out"))
    layout = _layout(x + d_out, 4 * WARP, least_vector=1 + interleaved)
    tables = [table if len(table.shape) == 3 else views.with_axis(table, 0) for table in tables]
    plan.launch(rotate_backward, Parts(*x), Parts(*d_out), *tables, layout=layout, back=back, warps=4)
