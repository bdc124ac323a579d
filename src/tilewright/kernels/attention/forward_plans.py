"""The launches of attention's forward pass."""

from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

from tilewright import dtypes
from tilewright.kernels.attention.calls import Attention, for_kernels, padded_tiles
from tilewright.kernels.attention.configs import Forward, forward_configs
from tilewright.kernels.attention.costs import MOST_SPLITS, UNIT, chooser
from tilewright.kernels.attention.forward import attention_forward
from tilewright.kernels.attention.fp8 import transpose_values
from tilewright.kernels.attention.row_passes import merge_splits
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated

_FEW_SPLITS = 16


def _heads_as_rows(call: Attention, *results: View | None) -> tuple[Attention, list[Any]]:
    """A lone query of each head in a group makes one tile with the others, which then reads their keys once."""
    rules, group = call.rules, call.q.shape[1] // call.k.shape[1]
    sees_all = rules.left is None and (rules.right is None or (rules.from_end and rules.right >= 0))
    is_bound = call.function or call.mask_function or call.scales or rules.dropout or call.batch.query_offsets
    if call.q.shape[2] != 1 or group == 1 or is_bound or call.deterministic or not sees_all:
        return call, list(results)
    by_head = call.q, rules.mask, rules.sinks, *results
    q, mask, sinks, *rest = (x and views.without_axis(views.split(x, 1, group), 3) for x in by_head)
    assert q
    blocks = rules.blocks if rules.blocks and rules.blocks.lists.strides[1] == 0 else None  # if the heads share them
    return replace(call, q=q, rules=rules._replace(right=None, mask=mask, sinks=sinks, blocks=blocks)), rest


def _choice(plan: Plan, call: Attention, configs: tuple[Forward, ...]) -> tuple[Forward, int]:
    rows, keys = (cdiv(cdiv(x.shape[0] * x.shape[2], call.sequences), UNIT) for x in (call.q, call.k))
    window = None if call.rules.left is None or call.rules.right is None else call.rules.left + call.rules.right
    choose = chooser(configs, plan.place.sms, call.tiles_per_task)
    return calculated(choose, call.sequences * call.q.shape[1], rows, keys, window)


def plan_forward(plan: Plan, call: Attention, out: View, statistics: View | None) -> None:
    """`statistics` is float32 `[batch, heads, queries, 3]`: the log-sum-exp, and two terms for the backward pass."""
    if 0 in out.shape[:3]:
        return
    call, (out, statistics) = _heads_as_rows(for_kernels(plan, call), out, statistics)
    configs = tuple(forward_configs(plan.place.target, **call.config_options()))
    launch = partial(_launch_by_columns, plan, call, out, statistics)
    # So a sequence's result does not depend on the rest of its batch; and a merge knows no head's scale.
    if call.deterministic or call.scales:
        launch(configs[0], 1)
        return
    if not call.launch:  # tiles differ in their order of summation, so none can stand in for another
        splits = (1, _FEW_SPLITS, MOST_SPLITS) if plan.sizes_vary else (1,)
        plan.expect(*(partial(launch, config, count) for count in splits for config in configs))
    launch(*_choice(plan, call, configs))


def _launch_by_columns(
    plan: Plan, call: Attention, out: View, statistics: View | None, config: Forward, splits: int
) -> None:
    side = config.tiling.width
    for start in range(0, out.shape[3], side):
        v, own = (views.columns(x, start, start + side) for x in (call.v, out))
        _launch(
            plan,
            replace(call, v=_transposed(plan, call, v, config) if call.scales else v),
            own,
            statistics,
            config,
            splits,
        )


def _transposed(plan: Plan, call: Attention, v: View, config: Forward) -> View:
    _, n, _, width = config.tiling[:4]
    transposed = plan.scratch((*v.shape[:2], padded_tiles(v, call.batch.key_offsets, n), width, n), v.dtype)
    plan.launch(transpose_values, v, transposed, call.batch, n=n, width=width, warps=gcd(width // 16, 4))
    return transposed


def _launch(plan: Plan, call: Attention, out: View, statistics: View | None, config: Forward, splits: int) -> None:
    keywords = config.keywords() | call.constants() | {"per_task": call.tiles_per_task}
    inputs, how = (call.q, call.k, call.v), (call.batch, call.kernel_rules, splits if splits > 1 else None, call.scales)
    launch = call.launch or plan.launch
    if splits == 1:
        launch(attention_forward, *inputs, out, statistics, *how, **keywords)
        return
    batch, heads, rows, width = out.shape
    parts = [plan.scratch((batch, heads * splits, rows, size), dtypes.float32) for size in (cdiv(width, 4) * 4, 3)]
    launch(attention_forward, *inputs, *parts, *how, **keywords)
    by_row = (views.split(x, 1, splits) for x in parts)
    by_part = (x.permuted(0, 1, 3, 2, 4) for x in by_row)
    sides = {"splits": _FEW_SPLITS, "width": 128} if splits <= _FEW_SPLITS else {"splits": MOST_SPLITS, "width": 32}
    plan.launch(merge_splits, *by_part, out, statistics, call.exponent, **sides)
