"""Plans fp8 operands with a scale for each block, and their products."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.kernels.common.repacking import repacked
from tilewright.kernels.gemm.epilogues import add
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.kernels.gemm.steps import SCALE_BLOCK, PromotedStep
from tilewright.kernels.quantize.both_ways import BLOCK, BothWays, quantize_both_ways, unchanged
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec


class Operand(NamedTuple):
    """`[rows, depth]`, with zeros up to whole blocks."""

    values: View
    scales: View

    def blocks(self, axis: int, first: int, count: int) -> "Operand":
        return Operand._make(
            views.narrowed(each, axis, first * side, count * side)
            for each, side in zip(self, (SCALE_BLOCK, 1), strict=True)
        )


def operand_specs(rows: int, depth: int) -> list[TensorSpec]:
    blocks = cdiv(rows, SCALE_BLOCK), cdiv(depth, SCALE_BLOCK)
    padded = tuple(count * SCALE_BLOCK for count in blocks)
    return [TensorSpec(padded, dtypes.float8_e4m3fn), TensorSpec(blocks, dtypes.float32)]


def scratch_operand(plan: Plan, rows: int, depth: int) -> Operand:
    return Operand._make(plan.scratch(*spec) for spec in operand_specs(rows, depth))


def plan_quantized(
    plan: Plan,
    sources: Sequence[View],
    outputs: Sequence[tuple[Operand | None, Operand | None]],
    function: Callable[..., Any] = unchanged,
) -> None:
    """Each output has room for a matrix and for its transpose, if they are wanted."""
    both_ways = tuple(
        BothWays._make(each and Operand(each.values, views.element_by_element(each.scales)) for each in pair)
        for pair in outputs
    )
    sources = tuple(repacked(plan, each, needs_rows=True) for each in sources)
    blocks_per_sm = 2 if len(sources) * sources[0].dtype.size == 2 else 1
    plan.launch(quantize_both_ways, sources, both_ways, function=function, blocks_per_sm=blocks_per_sm)


def quantized(plan: Plan, x: View, *, matrix: bool = False, transpose: bool = False) -> tuple[Any, Any]:
    pair = (
        scratch_operand(plan, *x.shape) if matrix else None,
        scratch_operand(plan, *x.shape[::-1]) if transpose else None,
    )
    if matrix or transpose:
        plan_quantized(plan, [x], [pair])
    return pair


def plan_fp8_product(plan: Plan, a: Operand, b: Operand, out: View, bias: View | None = None) -> None:
    """`a @ b.T + bias`."""
    left, right = (views.narrowed(each.values, 0, 0, rows) for each, rows in zip((a, b), out.shape, strict=True))
    scales = views.element_by_element(a.scales), views.element_by_element(views.transposed(b.scales))
    epilogues: Any = [(add, (bias,))] if bias else []
    how = {"scales": scales, "step": PromotedStep(scale_spans=BLOCK)}
    plan_product(plan, Product.with_epilogues(left, views.transposed(right), out, epilogues, **how))
