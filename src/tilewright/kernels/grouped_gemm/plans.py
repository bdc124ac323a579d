"""The launches of grouped products."""

from dataclasses import replace
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.kernels.common.repacking import fill, repacked
from tilewright.kernels.gemm.configs import Arithmetic, Config
from tilewright.kernels.gemm.epilogues import Epilogue
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.gemm.plans import step_for
from tilewright.kernels.gemm.steps import Step
from tilewright.kernels.grouped_gemm import configs
from tilewright.kernels.grouped_gemm.kernel import GroupedGemm, grouped_gemm, grouped_outer_products
from tilewright.kernels.grouped_gemm.products import (
    DenseProduct,
    ElementwiseEpilogue,
    GroupEpilogue,
    Operands,
    PackedProduct,
    Results,
)
from tilewright.kernels.grouped_gemm.row_tiles import RowTiles, list_tiles, order_by_size, zero_other_rows
from tilewright.kernels.quantized_gemm.configs import tiles_for
from tilewright.kernels.quantized_gemm.packed_views import PackedViews
from tilewright.kernels.quantized_gemm.plans import QuantizedProduct, scaling, with_fast_activations
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View


def index_scratch(plan: Plan, *shape: int) -> View:
    return views.element_by_element(plan.scratch(shape, dtypes.int32))


def room_for_tiles(plan: Plan, rows: int, groups: int, height: int) -> RowTiles:
    shapes = (groups + 1,), (3, rows // height + groups + 2), (1,)
    return RowTiles._make(index_scratch(plan, *shape) for shape in shapes)


def listed_tiles(plan: Plan, offsets: Any, rows: int, height: int) -> RowTiles:
    tiles = room_for_tiles(plan, rows, offsets.shape[0] - 1, height)
    plan.launch(list_tiles, views.element_by_element(offsets), rows, tiles, height=height)
    return tiles


def main_loop(config: Config, step: Step = Step()) -> MainLoop:
    return MainLoop(*config[:3], config.stages, config.split, config.transposed, step, config.ping_pong)


def launch_keywords(config: Config) -> dict[str, Any]:
    warps = prod(config.split) * (2 if config.ping_pong else 1)
    return {"warps": warps, "cluster": config.cluster, "blocks_per_sm": config.blocks_per_sm}


def dense_gemm(config: Config, epilogue: GroupEpilogue, step: Step = Step()) -> GroupedGemm:
    loop = main_loop(config, step_for(config, step))
    product = DenseProduct(loop, config.m <= configs.THIN_ROWS, configs.pairs_of_strips(config))
    return GroupedGemm((config.m, config.n), product, epilogue, configs.BAND, config.ping_pong)


def plan_grouped_product(
    plan: Plan, a: View, b: View, offsets: View, out: View, scales: tuple[View, ...] = (), step: Step = Step()
) -> None:
    if 0 in (*a.shape, *b.shape):
        return fill(plan, out)
    arithmetic = Arithmetic.BLOCK_SCALED if scales else Arithmetic.PLAIN
    choices = configs.configs(plan.place.target, a.dtype, "rows", arithmetic)
    config, is_8_bit = configs.for_groups(choices, a.shape[0], b.shape[0]), a.dtype.size == 1
    a, b = repacked(plan, a, needs_rows=True), views.transposed(repacked(plan, views.transposed(b), is_8_bit))
    tiles = listed_tiles(plan, offsets, a.shape[0], config.group[0])
    plan.launch(zero_other_rows, tiles.bounds, out)
    gemm = dense_gemm(config, ElementwiseEpilogue(Epilogue(part=config.part)), step)
    arguments = Operands._make((a, b, None, scales)), Results._make((out, ())), out.shape[1]
    return plan.launch(grouped_gemm, tiles, *arguments, gemm=gemm, **launch_keywords(config))


def plan_packed_product(plan: Plan, a: View, weights: PackedViews, offsets: View, out: View) -> None:
    """`weights` has the rows of all the groups' matrices, one after another."""
    if 0 in (*a.shape, *out.shape):
        return fill(plan, out)
    (rows, width), groups, target = out.shape, offsets.shape[0] - 1, plan.place.target
    product = with_fast_activations(plan, QuantizedProduct(a, weights, None, out))
    config = configs.for_groups([each for each in tiles_for(target)[0] if each.splits == 1], rows, groups)
    tiles = listed_tiles(plan, offsets, rows, config.m)
    plan.launch(zero_other_rows, tiles.bounds, out)

    def by_group(of_rows: Any) -> Any:
        return of_rows and views.split(of_rows, 1, of_rows.shape[1] // groups).permuted(1, 0, 2)

    words = views.split(weights.words, 0, weights.words.shape[0] // groups)
    matrices = words, *map(by_group, weights.streamed[1:])
    epilogue, (factors, over_gain) = scaling(product)
    keywords = config.keywords(target, weights.description.encoding, weights.group_bytes)
    stores = ElementwiseEpilogue(replace(epilogue, part=config.part))
    return plan.launch(
        grouped_gemm,
        *(tiles, Operands._make((product.x, matrices, None, ())), Results._make((out, (by_group(factors), over_gain)))),
        width,
        gemm=GroupedGemm((config.m, config.n), PackedProduct(keywords["loop"]), stores, configs.BAND),
        **{name: keywords[name] for name in ("warps", "blocks_per_sm", "cluster")},
    )


def ordered_by_size(plan: Plan, bounds: Any) -> View:
    """The largest groups go first, so that no block is left with a long task at the end."""
    plan.launch(order_by_size, bounds, order := index_scratch(plan, bounds.shape[0] - 1))
    return order


def plan_outer_products(
    plan: Plan, bounds: Any, order: View, a: View, b: View, out: View, sources: View | None = None
) -> None:
    config = configs.configs(plan.place.target, a.dtype, "outer products")[0]
    plan.launch(
        grouped_outer_products,
        *(bounds, order, repacked(plan, a, needs_rows=True), sources, repacked(plan, b, needs_rows=True), out),
        loop=main_loop(config),
        epilogue=Epilogue(part=config.part),
        **launch_keywords(config),
    )
