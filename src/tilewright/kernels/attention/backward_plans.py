"""The launches of attention's backward pass."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from tilewright import dtypes
from tilewright.kernels.attention.backward import attention_backward
from tilewright.kernels.attention.calls import Attention, for_kernels, loadable, padded_tiles, with_safe_scale
from tilewright.kernels.attention.configs import backward_config
from tilewright.kernels.attention.costs import backward_splits
from tilewright.kernels.attention.row_passes import finish_query_gradient, prepare_rows, sum_by_head, sum_parts
from tilewright.kernels.attention.score_gradients import Gradients
from tilewright.kernels.attention.scores import rescales
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.common.repacking import fill, padded_scratch
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated
from tilewright.targets import Feature

ORDERED_COPIES = 8  # of the queries' gradient, in a backward pass that repeats bit for bit
_MOST_ORDERED_SPLITS = 8
_SMALL_TILE = 64 * 128
_ADDED_AT_ONCE = 4096


class Wanted(NamedTuple):
    """The gradients. The mask's has 1 along the axes that it is broadcast along, and the inputs' are contiguous."""

    q: View
    k: View
    v: View
    mask: View | None = None
    sinks: View | None = None
    inputs: tuple[View | None, ...] = ()


def _as_a_row(tensor: View) -> View:
    return replace(tensor, shape=(1, prod(tensor.shape)), strides=(0, 1))


def plan_backward(
    plan: Plan, call: Attention, out: View, statistics: View, d_out: View, d_log_sum_exp: View | None, wanted: Wanted
) -> None:
    """`d_log_sum_exp` is the first column of a float32 `[batch, heads, queries, columns]`."""
    added_to = [wanted.mask, *wanted.inputs]
    sums = [x and (x if x.dtype is dtypes.float32 else plan.scratch(x.shape, dtypes.float32)) for x in added_to]
    pairs = [(x, own) for x, own in zip(added_to, sums, strict=True) if x and own]
    pairs = [pair if pair[0] is wanted.mask else (_as_a_row(pair[0]), _as_a_row(pair[1])) for pair in pairs]
    for _, own in pairs:
        fill(plan, own)
    if 0 in call.q.shape[:3]:
        fill(plan, wanted.sinks and _as_a_row(wanted.sinks))
    if 0 in call.q.shape[:2]:
        fill(plan, wanted.k)
        fill(plan, wanted.v)
    else:
        backward = BackwardPass(plan, call, out, statistics, d_out, d_log_sum_exp, wanted.sinks)
        backward.add(
            call,
            wanted.k,
            wanted.v,
            mask_sums=sums[0] and sums[0].broadcast_to(call.rules.mask.shape),
            input_sums=tuple(sums[1:]),
        )
        backward.finish(wanted.q)
    for gradient, own in pairs:
        if gradient.dtype is not dtypes.float32:
            fill(plan, gradient, own)


class BackwardPass:
    """For one set of queries, and any number of sets of keys."""

    def __init__(
        self,
        plan: Plan,
        call: Attention,
        out: View,
        statistics: View,
        d_out: View,
        d_log_sum_exp: View | None,
        d_sinks: View | None = None,
    ) -> None:
        call = with_safe_scale(call)
        self._plan, self._call, self._q, self._d_out = plan, call, loadable(plan, call.q), loadable(plan, d_out)
        self._config = backward_config(plan.place.target, **call.config_options(is_backward=True))
        (m, _, depth, width), (batch, heads, rows, _) = self._config.tiling[:4], self._q.shape
        copies, tiles = ORDERED_COPIES if call.deterministic else 1, padded_tiles(self._q, call.batch.query_offsets, m)
        self._terms = plan.scratch((batch, heads, tiles * 3 * m), dtypes.float32)
        # A warp's own atomics fill whole sectors only along the rows.
        order = None if plan.place.target.has(Feature.TMA) else (0, 1, 3, 2)
        self._q_sums = plan.scratch((batch, heads * copies, tiles * m, depth), dtypes.float32, order)
        self._sides = {"m": m, "depth": depth, "copies": copies}
        if call.batch.query_offsets and m * max(depth, width) <= _SMALL_TILE:
            self._sides |= {"warps": 8, "blocks_per_sm": 4}  # some load while others search for their sequence
        if 0 in call.q.shape:
            return
        folded = None if rescales(call.rules, call.function) else call.exponent
        by_row = d_sinks and views.element_by_element(plan.scratch((batch, heads, rows), dtypes.float32))
        given = out, self._d_out, statistics, d_log_sum_exp, self._terms, self._q_sums, call.batch, folded
        sinks = by_row and (call.rules.sinks, views.with_axis(by_row, 3))
        plan.launch(prepare_rows, *given, sinks, width=cdiv(out.shape[3], width) * width, **self._sides)
        if by_row:
            plan.launch(sum_by_head, by_row, d_sinks)

    def _splits(self, call: Attention) -> int:
        (m, n), group = self._config.tiling[:2], call.q.shape[1] // call.k.shape[1]
        if call.launch or (call.deterministic and call.rules.blocks):  # a listed tile belongs to no one split
            return 1
        if call.deterministic:  # whatever else the batch has
            return min(group, _MOST_ORDERED_SPLITS)
        rows, keys = (cdiv(x.shape[0] * x.shape[2], call.sequences) for x in (call.q, call.k))
        if call.rules.left is not None and call.rules.right is not None:
            rows = min(rows, call.rules.left + call.rules.right + n)
        per_task = _tiles_per_task(call)
        tasks = call.sequences * call.k.shape[1] * cdiv(keys, n * per_task)
        at_once = self._plan.place.sms * self._config.blocks_per_sm
        return calculated(backward_splits, tasks, group * cdiv(rows, m), per_task, at_once)

    def add(
        self,
        call: Attention,
        d_k: View,
        d_v: View,
        *,
        mask_sums: View | None = None,
        input_sums: tuple[View | None, ...] = (),
    ) -> None:
        """`call` may differ from the first in its keys, values, window and launch."""
        if 0 in d_k.shape:
            return
        plan = self._plan
        call = for_kernels(plan, call, self._q)
        call = replace(call, rules=call.rules._replace(blocks=call.blocks_by_keys, sinks=None))
        launch = partial(self._launch, call, d_k, d_v, mask_sums, input_sums)
        if (plan.sizes_vary or plan.place.rehearsal) and not (call.launch or call.deterministic):
            plan.expect(partial(launch, 1), partial(launch, 2))
        launch(self._splits(call))

    def _launch(
        self, call: Attention, d_k: View, d_v: View, mask_sums: View | None, input_sums: tuple[View | None, ...],
        splits: int,
    ) -> None:  # fmt: skip
        plan, side = self._plan, self._config.tiling.width
        starts = range(0, d_v.shape[3], side)
        k_parts, v_parts = _parts(plan, d_k, len(starts), splits), _parts(plan, d_v, 1, splits)
        for number, start in enumerate(starts):
            of_k, of_v = (
                views.indexed(k_parts, number) if k_parts else d_k,
                views.indexed(v_parts, 0) if v_parts else d_v,
            )
            v, d_out, of_v = (views.columns(x, start, start + side) for x in (call.v, self._d_out, of_v))
            sums = Gradients._make((self._q_sums, of_k, of_v, mask_sums, input_sums))
            (call.launch or plan.launch)(
                attention_backward,
                *(call.q, call.k, v, d_out, self._terms, sums, call.batch, call.kernel_rules),
                *(splits if splits > 1 else None, start == 0 if len(starts) > 1 else None),
                per_task=_tiles_per_task(call),
                copies=ORDERED_COPIES if call.deterministic else None,
                is_grouped=bool(call.q.shape[1] != call.k.shape[1]),
                **call.constants(),
                **self._config.keywords(),
            )
        for parts, gradient in ((k_parts, d_k), (v_parts, d_v)):
            if parts:
                columns = min(power_of_two(gradient.shape[3]), 128)
                plan.launch(
                    sum_parts, views.split(parts, 2, splits), gradient, shape=(_ADDED_AT_ONCE // columns, columns)
                )

    def finish(self, d_q: View) -> None:
        if 0 not in d_q.shape:
            batch, scale = self._call.batch, self._call.rules.scale
            self._plan.launch(finish_query_gradient, self._q_sums, d_q, batch, scale, **self._sides)


def _tiles_per_task(call: Attention) -> int:
    return 1 if call.deterministic or call.batch.query_offsets else call.tiles_per_task


def _parts(plan: Plan, gradient: View, launches: int, splits: int) -> View | None:
    """Where several add to it: float32 `[launch, batch, heads * splits, tokens, size]`."""
    batch, heads, tokens, size = gradient.shape
    is_whole = launches == 1 and splits == 1
    return None if is_whole else padded_scratch(plan, (launches, batch, heads * splits, tokens, size), dtypes.float32)
