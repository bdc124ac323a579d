"""The launches of a mixture whose experts are spread over the ranks."""

from dataclasses import replace
from typing import Any

from tilewright import dtypes
from tilewright.distributed.calls import Call, described, senders_for
from tilewright.distributed.groups import Group
from tilewright.distributed.kernels.experts import WARPS, dispatch_and_multiply, publish, renumber, send_back
from tilewright.kernels.common.repacking import fill, padded_scratch
from tilewright.kernels.gemm.configs import Arithmetic, peak_rate
from tilewright.kernels.grouped_gemm.plans import dense_gemm, index_scratch, launch_keywords
from tilewright.kernels.grouped_gemm.products import Operands
from tilewright.kernels.moe.op import checked_layer
from tilewright.kernels.moe.plans import Layer, Sorted, first_product, plan_sort, second_product
from tilewright.kernels.moe.sums import combine
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View


def described_layer(given: dict[str, Any], settings: tuple[Any, ...]) -> str:
    return described("moe", {name: x for name, x in given.items() if x is not None}, settings=settings)


def plan_layer(plan: Plan, given: dict[str, Any], group: Group, settings: tuple[Any, ...]) -> None:
    own, ranks = checked_layer(given, settings), group.size
    (tokens, top), (count, width, _), dtype = own.experts.shape, own.w_down.shape, own.x.dtype
    call, out = Call(plan, group, described_layer(given, settings)), plan.result(own.x.shape, dtype)
    if own.is_empty:
        fill(plan, out)
        return call.meet()
    shapes = ((tokens, width), dtype), ((tokens * top, width), dtype), ((ranks * tokens * top,), dtypes.int32)
    outbox, inbox, chosen = call.room(*shapes)
    outbox, inbox = (views.columns(box, 0, width) for box in (outbox, inbox))
    chosen = views.element_by_element(views.split(views.columns(chosen, 0, ranks * tokens * top), 0, top))
    rows, grid = index_scratch(plan, tokens, top), min(cdiv(tokens, WARPS), group.sms)
    experts = views.element_by_element(own.experts)
    plan.launch(publish, call.signals, call.key, own.x, experts, count, outbox, chosen, rows, grid=grid)
    layer = replace(own, experts=chosen, ranks=ranks)
    by_expert, hidden = _dispatch_and_multiply(plan, layer, outbox, group)
    outputs, by_rank = second_product(plan, layer, by_expert, hidden), views.split(by_expert.rows, 0, tokens)
    plan.launch(send_back, call.signals, call.key, outputs, by_rank, inbox, grid=grid)
    return plan.launch(combine, inbox, rows, views.element_by_element(own.weights), out)


def _dispatch_and_multiply(plan: Plan, layer: Layer, outbox: View, group: Group) -> tuple[Sorted, View]:
    config, dtype = layer.config(plan, "rows")._replace(cluster=(1, 1), ping_pong=False), outbox.dtype
    matrices, results, epilogue = first_product(plan, layer, config, None)
    by_expert, fetched = plan_sort(plan, layer, config.m), padded_scratch(plan, (layer.rows, outbox.shape[1]), dtype)
    computing = 2 * layer.inner / peak_rate(plan.place.target, dtype, Arithmetic.PLAIN)  # for each element of a row
    plan.launch(
        dispatch_and_multiply,
        *(by_expert.tiles, by_expert.tokens, outbox, Operands._make((fetched, matrices, None, ())), results),
        gemm=dense_gemm(config, epilogue),
        fetchers=senders_for(dtype.size, computing, group.sms),
        **launch_keywords(config),
    )
    return by_expert, results.hidden


def plan_renumbering(plan: Plan, given: dict[str, Any], rank: int, ranks: int, each: int) -> None:
    experts = given["experts"]
    out = plan.result(experts.shape, dtypes.int32)
    if 0 not in out.shape:
        plan.launch(renumber, views.element_by_element(experts), rank, ranks, each, views.element_by_element(out))
