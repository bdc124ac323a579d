"""The launches of the delta rule's two passes."""

from functools import partial
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.common.repacking import fill, padded_scratch, repacked
from tilewright.kernels.delta_rule.channel_decay import Faded, fade_chunks
from tilewright.kernels.delta_rule.channel_gradients import channel_gradients
from tilewright.kernels.delta_rule.chunks import Tiling
from tilewright.kernels.delta_rule.configs import Config, config_for, keywords, padded_depth, span_for
from tilewright.kernels.delta_rule.gradients import Gradients, Scanned, sum_groups
from tilewright.kernels.delta_rule.head_decay import GATE_ROWS, Gated, sum_gates
from tilewright.kernels.delta_rule.head_gradients import head_gradients
from tilewright.kernels.delta_rule.scan import Results, delta_scan
from tilewright.kernels.delta_rule.sequences import zero_unowned
from tilewright.kernels.delta_rule.spans import join_spans
from tilewright.kernels.delta_rule.step import delta_step
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View

Keys = Gated | Faded

_STEP_ELEMENTS = 4096  # of the state, in one task of a decoding step


class Problem(NamedTuple):
    """Tensors of tokens are `[batch, heads, length, ...]`; with `offsets`, the batch is 1."""

    q: View
    k: View
    v: View
    log_decay: View
    beta: View | None  # None for linear attention
    initial_state: View | None
    offsets: View | None

    @property
    def group(self) -> int:
        return self.v.shape[1] // self.k.shape[1]

    @property
    def is_empty(self) -> bool:
        return 0 in self.k.shape + self.v.shape or bool(self.offsets and self.offsets.shape[0] == 1)

    @property
    def decays_by_channel(self) -> bool:
        return len(self.log_decay.shape) == 4

    def scratch(self, plan: Plan, chunk: int, rows: int, columns: int, dtype: DType | None = None) -> View:
        """A matrix for each chunk, by default in the operands' type."""
        batch, heads, length = self.v.shape[:3]
        slots = length // chunk + self.offsets.shape[0] - 1 if self.offsets else cdiv(length, chunk)
        return padded_scratch(plan, (batch, heads, slots, rows, columns), dtype or self.k.dtype)


def plan_forward(plan: Plan, problem: Problem, out: View, final: View | None) -> None:
    if problem.is_empty:
        fill(plan, out)
        fill(plan, final, problem.initial_state)
    elif problem.v.shape[2] == 1 and not problem.offsets:
        depth = padded_depth(problem.k.shape[3])
        gates = (x and views.element_by_element(x) for x in problem[3:5])
        arguments = *problem[:3], *gates, problem.initial_state, out, final, problem.group
        plan.launch(delta_step, *arguments, depth=depth, width=_STEP_ELEMENTS // depth)
    else:
        problem, config = _loadable(plan, problem), _config(plan, problem)
        _zero_unowned(plan, problem, out)
        keys, _ = _plan_keys(plan, problem, config, with_reverse=False)
        _plan_scan(plan, problem, keys, config.scan, out=out, final=final)


def plan_backward(plan: Plan, problem: Problem, d_out: View, d_final: View | None, gradients: dict[str, View]) -> None:
    """`gradients` has those of all the tensors of tokens, by name, and perhaps that of `initial_state`."""
    d_initial, results = (
        gradients.get("initial_state"),
        [gradients[name] for name in Gradients._fields if name in gradients],
    )
    if problem.is_empty:
        for each in results:
            fill(plan, each)
        fill(plan, d_initial, d_final)
        return
    problem, config, d_out = _loadable(plan, problem), _config(plan, problem), repacked(plan, d_out, True)
    (q, k, v, log_decay, beta, _, offsets), n = problem, config.scan.chunk
    states, d_states = (problem.scratch(plan, n, k.shape[3], v.shape[3]) for _ in range(2))
    residuals, d_written = (beta and problem.scratch(plan, n, n, v.shape[3]) for _ in range(2))
    keys, reverse_keys = _plan_keys(plan, problem, config, with_reverse=True)
    _plan_scan(plan, problem, _without_queries(keys), config.scan, entering=states, residuals=residuals)
    _plan_scan(
        plan, problem._replace(v=d_out, initial_state=d_final), reverse_keys, config.scan, reverse=True,
        out=None if beta else gradients["v"], final=d_initial, entering=d_states, residuals=d_written,
    )  # fmt: skip
    shared = {name: gradients[name] for name in "qk" if problem.group > 1}
    parts = {name: padded_scratch(plan, (*v.shape[:3], k.shape[3]), k.dtype) for name in shared}
    own = Gradients._make(map((gradients | parts).get, Gradients._fields))
    common = d_out, offsets, Scanned._make((states, d_states, residuals, d_written)), own
    if isinstance(keys, Gated):
        plan.launch(head_gradients, keys, *common, **keywords(config.gradients))
    else:
        plan.launch(
            channel_gradients, q, k, v, log_decay, keys.beta, *common, problem.group, **keywords(config.gradients)
        )
    for name, total in shared.items():
        plan.launch(sum_groups, parts[name], total, problem.group, shape=(16, config.scan.depth))
    for each in results:
        _zero_unowned(plan, problem, each)


def _config(plan: Plan, problem: Problem) -> Config:
    k, v = problem.k, problem.v
    return config_for(plan.place.target, k.dtype, k.shape[3], v.shape[3], by_channel=problem.decays_by_channel)


def _loadable(plan: Plan, problem: Problem) -> Problem:
    streamed = problem[: 4 if problem.decays_by_channel else 3]
    gates = (x and views.element_by_element(x) for x in problem[len(streamed) : 5])
    return Problem._make((*(x and repacked(plan, x, True) for x in streamed), *gates, *problem[5:]))


def _plan_keys(plan: Plan, problem: Problem, config: Config, *, with_reverse: bool) -> tuple[Keys, Keys]:
    """For the scan; and `with_reverse`, for one with no output and for the reverse one."""
    (q, k, _, log_decay, beta, _, offsets), n = problem, config.scan.chunk
    if not problem.decays_by_channel:
        gates = problem.scratch(plan, n, GATE_ROWS, n, dtypes.float32)
        plan.launch(sum_gates, log_decay, beta, offsets, gates, n=n)
        gated = Gated._make((q, k, gates, problem.group))
        return gated, gated
    scratch, depth = partial(problem.scratch, plan, n), k.shape[3]
    tokens = scratch(n, depth), scratch(n, depth), beta and scratch(n, depth)
    pairs = scratch(n, n), beta and scratch(n, n)
    faded = Faded._make((scratch(1, depth, dtypes.float32), *tokens, *pairs, beta and scratch(1, n, dtypes.float32)))
    inverse: Any = scratch(n, n) if beta and with_reverse else None
    arguments = q, k, log_decay, beta, offsets, faded, inverse, problem.group
    assert config.fading
    plan.launch(fade_chunks, *arguments, **config.fading.keywords())
    return faded, faded._replace(inverse=inverse)


def _without_queries(keys: Keys) -> Keys:
    return keys._replace(q=None) if isinstance(keys, Gated) else keys._replace(query=None, weights=None)


def _zero_unowned(plan: Plan, problem: Problem, result: View) -> None:
    if problem.offsets:
        plan.launch(zero_unowned, problem.offsets, result if len(result.shape) == 4 else views.with_axis(result, 3))


def _plan_scan(plan: Plan, problem: Problem, keys: Keys, tiling: Tiling, reverse: bool = False, **results: Any) -> None:
    (batch, heads, length, width), depth, initial = problem.v.shape, problem.k.shape[3], problem.initial_state
    chunks, columns = cdiv(length, tiling.chunk), cdiv(width, tiling.width)
    span = chunks if problem.offsets else span_for(chunks, batch * heads * columns, plan.place.sms)
    spans, first = cdiv(chunks, span), initial and views.with_axis(initial, 2)

    def scan(keys: Keys, first: View | None, **results: Any) -> None:
        arguments = keys, problem.v, problem.offsets, first, Results(**results), span, spans
        plan.launch(delta_scan, *arguments, reverse=reverse, **keywords(tiling))

    if spans > 1:
        edge = columns * tiling.width
        summaries = padded_scratch(plan, (batch, heads, spans, depth, edge + depth), dtypes.float32)
        first = padded_scratch(plan, (batch, heads, spans, depth, width), dtypes.float32)
        scan(keys if reverse else _without_queries(keys), None, summaries=summaries)
        parts = views.columns(summaries, 0, width), views.columns(summaries, edge, edge + depth)
        plan.launch(join_spans, *parts, initial, first, depth=tiling.depth, reverse=reverse)
    scan(keys, first, **results)
