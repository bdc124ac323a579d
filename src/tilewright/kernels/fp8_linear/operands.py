"""Plans fp8 operands with a scale for each block, and their products."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.kernels.common.repacking import repacked
from tilewright.kernels.gemm.epilogues import add
from tilewright.kernels.gemm.plans import Product
from tilewright.kernels.gemm.steps import SCALE_BLOCK
from tilewright.kernels.quantize.both_ways import Blocks, BothWays, quantize_both_ways, unchanged
from tilewright.kernels.scaled_gemm.op import plan_block_scaled
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec
from tilewright.targets import Feature


class Operand(NamedTuple):
    """`[rows, depth]`, with zeros up to whole blocks."""

    values: View
    scales: View  # [rows, blocks], or with a row for each block
    by_rows: bool = False

    def blocks(self, axis: int, first: int, count: int) -> "Operand":
        assert not self.by_rows
        values = views.narrowed(self.values, axis, first * SCALE_BLOCK, count * SCALE_BLOCK)
        return Operand(values, views.narrowed(self.scales, axis, first, count))


def operand_specs(rows: int, depth: int) -> list[TensorSpec]:
    blocks = cdiv(rows, SCALE_BLOCK), cdiv(depth, SCALE_BLOCK)
    padded = tuple(count * SCALE_BLOCK for count in blocks)
    return [TensorSpec(padded, dtypes.float8_e4m3fn), TensorSpec(blocks, dtypes.float32)]


def scratch_operand(plan: Plan, rows: int, depth: int) -> Operand:
    values, scales = (plan.scratch(*spec) for spec in operand_specs(rows, depth))
    return Operand(values, scales)


def token_specs(rows: int, depth: int) -> list[TensorSpec]:
    """For the forward pass: no token then affects another, and each row's outliers are rounded exactly."""
    values, scales = operand_specs(rows, depth)
    return [values, TensorSpec((values.shape[0], scales.shape[1]), scales.dtype, (1, 0))]


def quantized_tokens(
    plan: Plan, sources: Sequence[View], transpose: Operand | None, function: Callable[..., Any] = unchanged
) -> Operand:
    values, scales = (plan.scratch(*spec) for spec in token_specs(*sources[0].shape))
    plan_quantized(plan, sources, [(tokens := Operand(values, scales, by_rows=True), transpose)], function)
    return tokens


def by_name(rounded: tuple[Any, ...]) -> dict[str, Any]:
    """`rounded` is empty, or has the values and scales of `x` in fp8, and perhaps those of its transpose."""
    return dict(zip(("rounded_values", "rounded_scales"), rounded, strict=False))


def already_rounded(given: dict[str, Any]) -> Operand | None:
    return Operand(given["rounded_values"], given["rounded_scales"], True) if "rounded_values" in given else None


def _scales(operand: Operand) -> View:
    return operand.scales if operand.by_rows else views.element_by_element(operand.scales)


def both_ways(matrix: Operand | None, transpose: Operand | None) -> BothWays:
    return BothWays._make(each and Blocks._make((each.values, _scales(each))) for each in (matrix, transpose))


def plan_quantized(
    plan: Plan,
    sources: Sequence[View],
    outputs: Sequence[tuple[Operand | None, Operand | None]],
    function: Callable[..., Any] = unchanged,
) -> None:
    """Each output has room for a matrix and for its transpose, if they are wanted."""
    results = tuple(both_ways(*pair) for pair in outputs)
    sources = tuple(repacked(plan, each, needs_rows=True) for each in sources)
    by_rows = any(matrix and matrix.by_rows for matrix, _ in outputs)
    is_light = len(sources) * sources[0].dtype.size == 2 and not by_rows and plan.place.target.has(Feature.FP8)
    plan.launch(quantize_both_ways, sources, results, function=function, by_rows=by_rows, blocks_per_sm=1 + is_light)


def quantized(plan: Plan, x: View, *, matrix: bool = False, transpose: bool = False) -> tuple[Any, Any]:
    pair = (
        scratch_operand(plan, *x.shape) if matrix else None,
        scratch_operand(plan, *x.shape[::-1]) if transpose else None,
    )
    if matrix or transpose:
        plan_quantized(plan, [x], [pair])
    return pair


def plan_fp8_product(plan: Plan, a: Operand, b: Operand, out: View, addend: View | None = None) -> None:
    """`a @ b.T + addend`."""
    left, right = (views.narrowed(each.values, 0, 0, rows) for each, rows in zip((a, b), out.shape, strict=True))
    epilogues: Any = [(add, (addend,))] if addend else []
    product = Product.with_epilogues(left, views.transposed(right), out, epilogues)
    plan_block_scaled(plan, product, _scales(a), _scales(b), (1 if a.by_rows else SCALE_BLOCK, SCALE_BLOCK))
