"""The launches of attention's two passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.kernels.attention.backward import Gradients, attention_backward
from tilewright.kernels.attention.configs import Forward, backward_config, forward_configs
from tilewright.kernels.attention.costs import MOST_SPLITS, UNIT, chooser
from tilewright.kernels.attention.forward import attention_forward
from tilewright.kernels.attention.row_passes import finish_query_gradient, merge_splits, prepare_rows
from tilewright.kernels.attention.scores import ScoreFunction, rescales
from tilewright.kernels.common.repacking import fill, repacked
from tilewright.kernels.common.types import LOG2_E
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated
from tilewright.targets import Feature

MOST_TOKENS = 2**29  # positions and windows are added in 32 bits
ORDERED_COPIES = 8  # of the queries' gradient, in a backward pass that repeats bit for bit
_FEW_SPLITS = 16
_LEAST_PLAIN_SCALE = 1e-20  # the plain path divides by it, and takes the largest product for the largest score


@dataclass(frozen=True)
class Attention:
    """A checked call. Tensors are `[batch, heads, tokens, size]`, with a batch of one if sequences are packed.

    `batch` and `rules` are the kernels' `Batch` and `Rules`, with views for tensors and Python's numbers for values.
    The mask is broadcast to `[batch, heads, queries, keys]`.
    """

    q: View
    k: View
    v: View
    batch: Any
    rules: Any
    function: ScoreFunction | None = None
    deterministic: bool = False
    launch: Callable[..., None] | None = None  # in place of the plan's own, for the two main kernels

    @property
    def sequences(self) -> int:
        offsets: View | None = self.batch.query_offsets
        return max(offsets.shape[0] - 1, 1) if offsets else self.q.shape[0]

    @property
    def exponent(self) -> float:
        return LOG2_E * (1.0 if rescales(self.rules, self.function) else self.rules.scale)

    @property
    def tiles_per_task(self) -> int:
        """Under a causal mask, a short tile and a long one make a task as long as any other."""
        return 2 if (self.rules.left is None) != (self.rules.right is None) else 1

    def config_options(self) -> dict[str, Any]:
        is_plain = not (self.rules.mask or self.rules.dropout or self.function)
        sizes = {"depth": self.q.shape[3], "width": self.v.shape[3]}
        return sizes | {"is_float16": self.q.dtype is dtypes.float16, "is_plain": is_plain}


def _unchanged(scores: Any, *position: Any) -> Any:
    return scores


def _loadable(plan: Plan, tensor: View) -> View:
    if 0 in tensor.shape:
        shape = *(max(size, 1) for size in tensor.shape[:3]), cdiv(tensor.shape[3], 8) * 8
        return plan.scratch(shape, tensor.dtype)  # it only picks the tiles, and is never read
    return repacked(plan, tensor, True)


def with_safe_scale(call: Attention) -> Attention:
    is_safe = call.rules.scale >= _LEAST_PLAIN_SCALE or rescales(call.rules, call.function)
    return call if is_safe else replace(call, function=_unchanged)


def _for_kernels(plan: Plan, call: Attention, loadable_q: View | None = None) -> Attention:
    if 0 in (call.q.shape[2], call.k.shape[2]):
        call = replace(call, rules=call.rules._replace(right=-2 * MOST_TOKENS))
    q = loadable_q or _loadable(plan, call.q)
    return replace(with_safe_scale(call), q=q, k=_loadable(plan, call.k), v=_loadable(plan, call.v))


def _heads_as_rows(call: Attention, *results: View | None) -> tuple[Attention, list[Any]]:
    """A lone query of each head in a group makes one tile with the others, which then reads their keys once."""
    rules, group = call.rules, call.q.shape[1] // call.k.shape[1]
    sees_all = rules.left is None and (rules.right is None or (rules.from_end and rules.right >= 0))
    is_bound = call.function or rules.dropout or call.batch.query_offsets or call.deterministic
    if call.q.shape[2] != 1 or group == 1 or is_bound or not sees_all:
        return call, list(results)
    q, mask, *rest = (x and views.without_axis(views.split(x, 1, group), 3) for x in (call.q, rules.mask, *results))
    assert q
    return replace(call, q=q, rules=rules._replace(right=None, mask=mask)), rest


def _forward_choice(plan: Plan, call: Attention, configs: tuple[Forward, ...]) -> tuple[Forward, int]:
    if call.deterministic:
        return configs[0], 1  # so a sequence's result does not depend on the rest of its batch
    rows, keys = (cdiv(cdiv(x.shape[0] * x.shape[2], call.sequences), UNIT) for x in (call.q, call.k))
    window = None if call.rules.left is None or call.rules.right is None else call.rules.left + call.rules.right
    choose = chooser(configs, plan.place.sms, call.tiles_per_task)
    return calculated(choose, call.sequences * call.q.shape[1], rows, keys, window)


def plan_forward(plan: Plan, call: Attention, out: View, statistics: View | None) -> None:
    """`statistics` is float32 `[batch, heads, queries, 3]`: the log-sum-exp, and two terms for the backward pass."""
    if 0 in out.shape[:3]:
        return
    call, (out, statistics) = _heads_as_rows(_for_kernels(plan, call), out, statistics)
    configs = tuple(forward_configs(plan.place.target, **call.config_options()))
    launch = partial(_launch_forward, plan, call, out, statistics)
    if not (call.deterministic or call.launch):
        # Tiles differ in their order of summation, so none can stand in for another.
        splits = (1, _FEW_SPLITS, MOST_SPLITS) if plan.sizes_vary else (1,)
        plan.expect(*(partial(launch, config, count) for count in splits for config in configs))
    launch(*_forward_choice(plan, call, configs))


def _launch_forward(
    plan: Plan, call: Attention, out: View, statistics: View | None, config: Forward, splits: int
) -> None:
    keywords = config.keywords() | {"per_task": call.tiles_per_task, "function": call.function}
    inputs, how = (call.q, call.k, call.v), (call.batch, call.rules, splits if splits > 1 else None)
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


def plan_backward(
    plan: Plan, call: Attention, out: View, statistics: View, d_out: View, d_log_sum_exp: View | None, *gradients: Any
) -> None:
    """`gradients` are for q, k, v, and the mask or None; that one has 1 along the axes that it is broadcast along.

    `d_log_sum_exp` is the first column of a float32 `[batch, heads, queries, columns]`.
    """
    d_q, d_k, d_v, d_mask = gradients
    if 0 in call.q.shape[:2]:
        for gradient in (d_k, d_v, d_mask):
            fill(plan, gradient)
        return
    mask_sums = d_mask and (d_mask if d_mask.dtype is dtypes.float32 else plan.scratch(d_mask.shape, dtypes.float32))
    fill(plan, mask_sums)
    backward = BackwardPass(plan, call, out, statistics, d_out, d_log_sum_exp)
    backward.add(call, d_k, d_v, mask_sums and mask_sums.broadcast_to(call.rules.mask.shape))
    backward.finish(d_q)
    if mask_sums is not d_mask:
        fill(plan, d_mask, mask_sums)


class BackwardPass:
    """For one set of queries, and any number of sets of keys."""

    def __init__(
        self, plan: Plan, call: Attention, out: View, statistics: View, d_out: View, d_log_sum_exp: View | None
    ) -> None:
        call = with_safe_scale(call)
        self._plan, self._call, self._q, self._d_out = plan, call, _loadable(plan, call.q), _loadable(plan, d_out)
        self._config = backward_config(plan.place.target, **call.config_options())
        (m, _, depth, width), (batch, heads, rows, _) = self._config.tiling[:4], self._q.shape
        copies = ORDERED_COPIES if call.deterministic else 1
        tiles = rows // m + call.batch.query_offsets.shape[0] + 1 if call.batch.query_offsets else cdiv(rows, m)
        self._terms = plan.scratch((batch, heads, tiles * 3 * m), dtypes.float32)
        # A warp's own atomics fill whole sectors only along the rows.
        order = None if plan.place.target.has(Feature.TMA) else (0, 1, 3, 2)
        self._q_sums = plan.scratch((batch, heads * copies, tiles * m, depth), dtypes.float32, order)
        self._sides = {"m": m, "depth": depth, "copies": copies}
        folded = None if rescales(call.rules, call.function) else call.exponent
        if 0 not in call.q.shape:
            given = out, self._d_out, statistics, d_log_sum_exp, self._terms, self._q_sums, call.batch, folded
            plan.launch(prepare_rows, *given, width=width, **self._sides)

    def add(self, call: Attention, d_k: View, d_v: View, mask_sums: View | None = None) -> None:
        """`call` may differ from the first in its keys, values, window and launch."""
        if 0 in d_k.shape:
            return
        call, sums = _for_kernels(self._plan, call, self._q), Gradients._make((self._q_sums, d_k, d_v, mask_sums))
        (call.launch or self._plan.launch)(
            attention_backward,
            *(call.q, call.k, call.v, self._d_out, self._terms, sums, call.batch, call.rules),
            per_task=1 if call.deterministic else call.tiles_per_task,
            copies=ORDERED_COPIES if call.deterministic else None,
            function=call.function,
            **self._config.keywords(),
        )

    def finish(self, d_q: View) -> None:
        if 0 not in d_q.shape:
            batch, scale = self._call.batch, self._call.rules.scale
            self._plan.launch(finish_query_gradient, self._q_sums, d_q, batch, scale, **self._sides)
