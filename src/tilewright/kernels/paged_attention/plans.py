"""The launches of paged attention."""

from dataclasses import dataclass, replace
from functools import partial
from math import gcd
from typing import Any

from tilewright import dtypes
from tilewright.kernels.attention.calls import loadable
from tilewright.kernels.attention.fp8 import Scales
from tilewright.kernels.attention.scores import ScoreFunction
from tilewright.kernels.common.repacking import fill
from tilewright.kernels.paged_attention.configs import MANY_ROWS, ROWS, SOME_ROWS, Problem, paged_config
from tilewright.kernels.paged_attention.kernel import paged_attention
from tilewright.kernels.paged_attention.merge import MERGING_WARPS, TERMS, Cut, Parts, Results, merge_parts
from tilewright.kernels.paged_attention.pages import Paging
from tilewright.kernels.paged_attention.requests import Requests
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime import arrays
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated, fixed
from tilewright.targets import Feature

_LEAST_RUN, _MOST_RUNS = 8, 8  # rows for TMA; and in a tile, whose pages the producer must hold in registers
_MOST_PART_BYTES = 64 * 2**20
_MOST_UNCUT_KEYS = 256
_MOST_SUMS_MERGED_APART = 2**16  # so few are each cut into many parts


@dataclass(frozen=True)
class Paged:
    """A checked call. `requests`, `rules` and `scales` are the kernel's own tuples, with views and Python's numbers."""

    q: View
    k: View
    v: View
    requests: Any
    rules: Any
    scales: Any
    function: ScoreFunction | None
    shares_values: bool
    batch_invariant: bool


def requests_of(plan: Plan, given: dict[str, Any], tokens: int) -> Any:
    table, lengths, offsets = (given[name] for name in ("block_table", "key_lengths", "query_offsets"))
    if 0 in table.shape:  # a kernel may read its first entry, which then does not count
        table = plan.scratch((1, 1), table.dtype)
        fill(plan, table)
    room = given["block_table"].shape[1] * given["k_cache"].shape[1]
    return Requests._make((*(x and views.element_by_element(x) for x in (table, lengths, offsets)), tokens, room))


def scales_of(given: dict[str, Any]) -> Any:
    """By key head, and the same for every sequence."""
    pair = [given[name] for name in ("k_scale", "v_scale")]
    if pair == [None, None]:
        return None
    shape = 1, given["k_cache"].shape[2]
    return Scales._make(
        views.element_by_element(x.broadcast_to(shape)) if isinstance(x, View) else calculated(float, x)
        for x in (1.0, *(1.0 if x is None else x for x in pair))
    )


def _rows(call: Paged) -> int:
    """How many a sequence has for each key head, as far as the host can tell."""
    tokens, sequences = call.q.shape[0], max(call.requests.lengths.shape[0], 1)
    if call.batch_invariant:
        return SOME_ROWS
    if tokens > sequences and tokens % sequences:  # some sequence is longer than others, and may be a prompt
        return MANY_ROWS
    rows = cdiv(tokens, sequences) * (call.q.shape[1] // call.k.shape[2])
    return next((each for each in ROWS if rows <= each), MANY_ROWS)


def plan_paged(plan: Plan, call: Paged, out: View, log_sum_exp: View | None) -> None:
    if 0 in out.shape:
        return
    call = replace(call, q=loadable(plan, call.q))
    launch = partial(_launch_by_columns, plan, call, out, log_sum_exp)
    if call.requests.offsets and not call.batch_invariant:
        plan.expect(*(partial(launch, rows) for rows in ROWS))
    launch(_rows(call))


def _launch_by_columns(plan: Plan, call: Paged, out: View, log_sum_exp: View | None, rows: int) -> None:
    sizes = fixed(call.k.shape[3]), fixed(call.v.shape[3])
    problem = Problem(*sizes, call.q.dtype, call.k.dtype, call.shares_values, call.function is None)
    config, page_size = paged_config(plan.place.target, problem, rows), fixed(call.k.shape[1])
    (m, n, _, width), (tokens, heads, _) = config.tiling[:4], call.q.shape
    run, kinds = gcd(page_size, n), map(arrays.type_of, (call.k, call.v))
    suits_tma = plan.place.target.has(Feature.TMA) and all(each.aligned and each.unit_axis == 3 for each in kinds)
    suits_tma = suits_tma and run >= max(_LEAST_RUN, n // _MOST_RUNS)
    paging = Paging(page_size, run if suits_tma else None, call.shares_values and width >= sizes[1], rows < MANY_ROWS)

    # Where a group fills several tiles, each is listed as a head: blocks then read the same keys at the same time.
    group = heads // call.k.shape[2]
    group = m if group % m == 0 else group
    shares, parts = plan.place.sms * config.blocks_per_sm, None
    if not call.batch_invariant and call.requests.room > _MOST_UNCUT_KEYS:
        # With several shares for a block, the tiles that run together are closer in the list, and share more in L2.
        most_rounds = _MOST_PART_BYTES // (2 * shares * m * width * 4)
        shares *= max(min(tokens * heads // (m * shares), most_rounds), 1)
        parts = _parts(plan, shares, m if call.requests.offsets else min(m, group), width)

    def grouped(x: View | None) -> Any:
        return x and views.split(x, 1, group)

    rules = call.rules._replace(sinks=grouped(call.rules.sinks))
    for start in range(0, sizes[1], width):
        v, own = (views.columns(x, start, start + width) for x in (call.v, out))
        results = Results(grouped(own), grouped(log_sum_exp))
        given = grouped(call.q), call.k, v, results, parts, call.requests, rules, call.scales, shares
        plan.launch(paged_attention, *given, paging=paging, function=call.function, **config.keywords())
        if parts:
            merge = partial(plan.launch, merge_parts, parts, results, cdiv(plan.place.sms * MERGING_WARPS, shares))
            plan.expect(partial(merge, rows=1), partial(merge, rows=4))
            merge(rows=1 if tokens * heads * width <= _MOST_SUMS_MERGED_APART else 4)


def _parts(plan: Plan, shares: int, rows: int, width: int) -> Any:
    sums, terms = (plan.scratch((2, shares, rows, columns), dtypes.float32) for columns in (width, TERMS))
    return Parts._make((sums, views.element_by_element(terms), plan.scratch((shares, len(Cut._fields)), dtypes.int32)))
