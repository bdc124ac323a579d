"""The launches of a mixture of experts: sort, two grouped products, combine; and those of its gradients."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.common.repacking import fill, padded_scratch, repacked, with_merged
from tilewright.kernels.gemm.configs import Config
from tilewright.kernels.gemm.epilogues import Epilogue, add
from tilewright.kernels.grouped_gemm import configs
from tilewright.kernels.grouped_gemm.kernel import grouped_gemm
from tilewright.kernels.grouped_gemm.plans import (
    dense_gemm,
    index_scratch,
    launch_keywords,
    listed_tiles,
    ordered_by_size,
    plan_outer_products,
    room_for_tiles,
)
from tilewright.kernels.grouped_gemm.products import ElementwiseEpilogue, GroupEpilogue, Operands, Results
from tilewright.kernels.grouped_gemm.row_tiles import RowTiles
from tilewright.kernels.moe.epilogue import Activated, GateEpilogue
from tilewright.kernels.moe.gate_gradient import gate_gradient
from tilewright.kernels.moe.gates import GATES, Gate
from tilewright.kernels.moe.sorting import WARPS, Choices, Routing, count_choices, sort_choices
from tilewright.kernels.moe.sums import bias_terms, combine, sum_by_expert
from tilewright.language.core.elementwise import cdiv
from tilewright.layouts.thread import WARP
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import larger

MOST_EXPERTS = 1024  # each warp of the sort has a count for each, in shared memory
_MOST_SORTING_BLOCKS, _LEAST_SORTED_IN_A_WARP = 128, 4 * WARP


class Settings(NamedTuple):
    activation: str
    interleaved: bool
    alpha: float
    limit: float


@dataclass(frozen=True)
class Layer:
    x: View
    w_up: View
    w_down: View
    experts: View
    weights: View
    bias_up: View | None
    bias_down: View | None
    settings: Settings
    ranks: int = 1  # that share the rows out, so that most are of no expert here

    @property
    def rows(self) -> int:
        return self.experts.shape[0] * self.experts.shape[1]

    @property
    def inner(self) -> int:
        return self.w_down.shape[2]

    @property
    def is_empty(self) -> bool:
        return 0 in (self.rows, self.x.shape[1])

    @property
    def gate(self) -> Gate:
        return Gate(GATES[self.settings.activation], self.settings.interleaved)

    @property
    def gate_settings(self) -> tuple[float, ...]:
        return self.settings[2:] if self.settings.activation == "clamped_swiglu" else ()

    def config(self, plan: Plan, use: str) -> Config:
        choices = configs.configs(plan.place.target, self.x.dtype, use)
        config: Config = configs.for_groups(choices, self.rows, self.w_up.shape[0] * self.ranks)
        if self.settings.interleaved and config.transposed and config.stages:
            # Its pairs of columns lie in different threads, and are parted in shared memory.
            return config._replace(stages=config.stages - 1)
        return config


class Sorted(NamedTuple):
    tokens: View
    rows: View  # [tokens, top]
    choices: View | None
    tiles: RowTiles
    height: int

    def tiles_for(self, plan: Plan, config: Config) -> RowTiles:
        if config.group[0] == self.height:
            return self.tiles
        return listed_tiles(plan, self.tiles.bounds, self.tokens.shape[0], config.group[0])


def _as_vector(plan: Plan, of_choices: View) -> View:
    return views.element_by_element(with_merged(plan, of_choices, range(2)))


def _as_column(plan: Plan, of_choices: View) -> View:
    return views.with_axis(_as_vector(plan, of_choices), 1)


def plan_sort(plan: Plan, layer: Layer, height: int, *, lists_choices: bool = False) -> Sorted:
    rows, count, top = layer.rows, layer.w_up.shape[0], layer.experts.shape[1]
    capacity = max(power_of_two(count), WARPS * WARP)
    share = larger(cdiv(rows, _MOST_SORTING_BLOCKS * WARPS * WARP) * WARP, _LEAST_SORTED_IN_A_WARP)
    blocks = cdiv(rows, share * WARPS)
    choices = Choices._make((_as_vector(plan, layer.experts), count, share))
    of_blocks = index_scratch(plan, blocks, capacity) if blocks > 1 else None
    if of_blocks:
        plan.launch(count_choices, choices, of_blocks, capacity=capacity, grid=blocks)
    tokens, of_choices = index_scratch(plan, rows), index_scratch(plan, rows)
    of_rows, tiles = index_scratch(plan, rows) if lists_choices else None, room_for_tiles(plan, rows, count, height)
    arguments = choices, top, of_blocks, Routing._make((tokens, of_choices, of_rows)), tiles
    plan.launch(sort_choices, *arguments, capacity=capacity, height=height, grid=blocks)
    return Sorted(tokens, views.split(of_choices, 0, top), of_rows, tiles, height)


def _halves(both: View, *, is_interleaved: bool = False) -> tuple[View, ...]:
    """Of the last axis."""
    axis, inner = len(both.shape) - 1, both.shape[-1] // 2
    if is_interleaved:
        pairs = views.split(both, axis, 2).permuted(axis + 1, *range(axis + 1))
        return views.indexed(pairs, 0), views.indexed(pairs, 1)
    return views.columns(both, 0, inner), views.columns(both, inner, 2 * inner)


def _multiply(
    plan: Plan, config: Config, tiles: RowTiles, operands: tuple[Any, ...], results: Any, epilogue: GroupEpilogue
) -> None:
    a, b, sources = operands
    width = 2 * b.shape[3] if len(b.shape) == 4 else b.shape[2]
    gemm, given = dense_gemm(config, epilogue), Operands._make((a, b, sources, ()))
    plan.launch(grouped_gemm, tiles, given, results, width, gemm=gemm, **launch_keywords(config))


def _plain_product(
    plan: Plan, layer: Layer, by_expert: Sorted, a: View, b: View, bias: View | None = None, *, gathers: bool = False
) -> View:
    config = layer.config(plan, "gathered rows" if gathers else "rows")
    out = padded_scratch(plan, (layer.rows, b.shape[2]), a.dtype)
    inputs = (views.element_by_element(views.with_axis(bias, 1)),) if bias else ()
    epilogue = ElementwiseEpilogue(Epilogue(((add, 1),) * len(inputs), ((False, True),) * len(inputs), config.part))
    operands = a, repacked(plan, b, needs_rows=False), by_expert.tokens if gathers else None
    _multiply(plan, config, by_expert.tiles_for(plan, config), operands, Results._make((out, inputs)), epilogue)
    return out


def first_product(plan: Plan, layer: Layer, config: Config, kept: View | None) -> tuple[View, Any, GateEpilogue]:
    """Its matrices, results and epilogue. `kept` is `[2, rows, inner]`."""
    matrices, is_interleaved = repacked(plan, views.transposed(layer.w_up), False), layer.settings.interleaved
    if not is_interleaved:
        matrices = repacked(plan, views.split(matrices, 2, layer.inner).permuted(0, 2, 1, 3), False)
    biases = _halves(views.element_by_element(layer.bias_up), is_interleaved=is_interleaved) if layer.bias_up else ()
    hidden = padded_scratch(plan, (layer.rows, layer.inner), layer.x.dtype)
    halves = (views.indexed(kept, 0), views.indexed(kept, 1)) if kept else ()
    results = Activated._make((hidden, halves, biases, layer.gate_settings))
    return matrices, results, GateEpilogue(layer.gate, config.part, configs.pairs_of_strips(config))


def _activated(plan: Plan, layer: Layer, by_expert: Sorted, kept: View | None) -> Any:
    config, x = layer.config(plan, "gathered rows"), repacked(plan, layer.x, needs_rows=True)
    matrices, results, epilogue = first_product(plan, layer, config, kept)
    _multiply(plan, config, by_expert.tiles, (x, matrices, by_expert.tokens), results, epilogue)
    return results.hidden


def second_product(plan: Plan, layer: Layer, by_expert: Sorted, hidden: View) -> View:
    return _plain_product(plan, layer, by_expert, hidden, views.transposed(layer.w_down), layer.bias_down)


def plan_forward(plan: Plan, layer: Layer, out: View, kept: View | None) -> None:
    if layer.is_empty:
        return fill(plan, out)
    by_expert = plan_sort(plan, layer, layer.config(plan, "gathered rows").group[0])
    outputs = second_product(plan, layer, by_expert, _activated(plan, layer, by_expert, kept))
    return plan.launch(combine, outputs, by_expert.rows, views.element_by_element(layer.weights), out)


def plan_backward(plan: Plan, layer: Layer, kept: View | None, d_out: View, found: dict[str, View]) -> None:
    """`found` has the gradients that are wanted, by name."""
    if layer.is_empty:
        for gradient in found.values():
            fill(plan, gradient)
        return
    d_out, weights = repacked(plan, d_out, needs_rows=True), _as_column(plan, layer.weights)
    by_expert = plan_sort(plan, layer, layer.config(plan, "gathered rows").group[0], lists_choices=True)
    bounds, tokens, choices = by_expert.tiles.bounds, by_expert.tokens, by_expert.choices
    if not kept:
        _activated(plan, layer, by_expert, kept := padded_scratch(plan, (2, layer.rows, layer.inner), d_out.dtype))
    hidden = _plain_product(plan, layer, by_expert, d_out, layer.w_down, gathers=True)
    d_kept = padded_scratch(plan, (layer.rows, 2 * layer.inner), d_out.dtype)
    plan.launch(
        gate_gradient,
        *(bounds, choices, weights, kept, layer.gate_settings, hidden),
        (d_kept,) if layer.settings.interleaved else _halves(d_kept),
        *_begin_weights_gradient(plan, layer, d_out, found.get("weights")),
        gate=layer.gate,
    )
    if "x" in found:
        d_rows = _plain_product(plan, layer, by_expert, d_kept, layer.w_up)
        plan.launch(combine, d_rows, by_expert.rows, None, found["x"])
    if found.keys() <= {"x", "weights"}:
        return
    order = ordered_by_size(plan, bounds)
    if "w_up" in found:
        plan_outer_products(plan, bounds, order, layer.x, d_kept, views.transposed(found["w_up"]), tokens)
    if "w_down" in found:
        plan_outer_products(plan, bounds, order, d_out, hidden, found["w_down"], tokens)
    if "bias_up" in found:
        plan.launch(sum_by_expert, bounds, order, d_kept, found["bias_up"])
    if "bias_down" in found:
        plan.launch(sum_by_expert, bounds, order, d_out, found["bias_down"], (tokens, weights, choices))


def _begin_weights_gradient(plan: Plan, layer: Layer, d_out: View, out: View | None) -> tuple[View | None, ...]:
    """Gives its terms from `bias_down`, and itself, as columns. It stays zero for a choice of no expert."""
    fill(plan, out)
    of_bias = out and layer.bias_down and views.element_by_element(plan.scratch(out.shape, dtypes.float32))
    if of_bias:
        plan.launch(bias_terms, d_out, layer.bias_down, views.element_by_element(layer.experts), of_bias)
    return tuple(each and _as_column(plan, each) for each in (of_bias, out))
