"""`quantize`: makes an operand of `scaled_matmul`, and its scales."""

from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.tensor_core import SCALE_BLOCKS
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.gemm.steps import SCALE_BLOCK
from tilewright.kernels.quantize import fp8 as kernels
from tilewright.kernels.quantize.columns import quantize_column_blocks, quantize_columns
from tilewright.kernels.quantize.fp8 import MOST_PARTS, Shape
from tilewright.kernels.quantize.microscaled import quantize_microscaled
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import arguments, views
from tilewright.runtime.planning.arguments import NARROW_RESULTS, QUANTIZED, check_choice, check_tensors, listed
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes
from tilewright.targets import Feature

_MICROSCALES: dict[object, DType] = {
    group: scale for scale, block in SCALE_BLOCKS.items() for group in ((1, block), (block, 1))
}
# How many rows and columns share a scale. None stands for all of them.
_GROUPS: dict[object, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "column": (None, 1),
    (1, SCALE_BLOCK): (1, SCALE_BLOCK),
    (SCALE_BLOCK, 1): (SCALE_BLOCK, 1),
    (SCALE_BLOCK, SCALE_BLOCK): (SCALE_BLOCK, SCALE_BLOCK),
    **{group: group for block in SCALE_BLOCKS.values() for group in ((1, block), (block, 1))},
}
_TILE_ELEMENTS = 8192
STRIP_BLOCKS = 8  # that share a strip of whole columns
_STRIP_WIDTH, _STRIP_ROWS_PER_WARP = 64, 16
_FOR_LONG_STRIPS = 200 * 1024  # of shared memory


def _fake(x: Any, dtype: object, per: object, order: object) -> Any:
    return fakes(x, _checked_results(arguments.without_data({"x": x})["x"], dtype, per, order))


@op(decompose=lambda **given: arguments.refuse_gradients("quantize", given), fake=_fake)
def quantize(
    x: Any, dtype: object = "e4m3", *, per: str | tuple[int, int] = "tensor", order: str | None = None
) -> tuple[Any, ...]:
    """A matrix as fp8 or fp4 values and their scales, whose product is nearly `x`.

    There is a float32 scale `per` "tensor", "row" or "column", or for each block of (1, 128), (128, 1) or (128, 128).
    Blocks of (1, 32) or (32, 1) have e8m0 scales: MXFP8, or with "e2m1" MXFP4. With "e2m1", blocks of (1, 16) or
    (16, 1) give NVFP4: values, e4m3 scales, and thirdly a float32 scale for the tensor.
    `order` is how the values lie in memory: "row" or "column". By default they follow the scales' groups, or `x`.
    """
    return tuple(run_planned("quantize", plan_quantize, {"x": x}, dtype, per, order))


def plan_quantize(plan: Plan, given: dict[str, Any], dtype: object, per: object = "row", order: object = None) -> None:
    x = given["x"]
    out, scales, *of_tensor = (plan.result(*result) for result in _checked_results(x, dtype, per, order))
    if 0 in scales.shape and not of_tensor:
        return
    rows, columns = _GROUPS[per]
    if columns == 1 or (rows == columns and _is_column_major(x)):
        x, out, scales = map(views.transposed, (x, out, scales))
        rows, columns = columns, rows
    along = 0 if _is_column_major(out) else 1
    # Ragged loads, transposes and conversion in software each need more registers.
    is_light = arrays.type_of(x).ends_aligned and x.dtype.size == 2 and x.strides[1] == along == 1
    blocks = 3 if is_light and plan.place.target.has(Feature.FP8) else 2
    if per in _MICROSCALES:
        _plan_microscaled(plan, x, out, scales, of_tensor, blocks)
    elif rows == along == 1 and _is_column_major(x):
        _plan_by_columns(plan, *map(views.transposed, (x, out, scales)), in_blocks=bool(columns))
    elif rows and columns:
        tile = max(rows, _TILE_ELEMENTS // columns), columns
        launch = {"blocks_per_sm": blocks} if rows == 1 else {"blocks_per_sm": blocks - 1, "warps": 16}
        plan.launch(kernels.quantize_blocks, x, out, scales, tile=tile, along=along, by_rows=rows == 1, **launch)
    elif rows and x.strides[1] == along == 1 and 0 < x.shape[1] <= _TILE_ELEMENTS:  # a row fits in registers
        width = max(power_of_two(x.shape[1]), 256)
        tile = _TILE_ELEMENTS // width, width
        plan.launch(kernels.quantize_blocks, x, out, scales, tile=tile, along=1, by_rows=True, blocks_per_sm=blocks)
    elif rows:
        plan.launch(kernels.quantize_rows, x, out, scales, tile=_tile_for(x, out), along=along, blocks_per_sm=blocks)
    else:
        tile = _tile_for(x, out)
        parts = _largest_in_parts(plan, x, tile, blocks)
        launch = {"grid": parts.shape[0], "blocks_per_sm": blocks}
        plan.launch(kernels.quantize_whole, x, out, scales, parts, tile=tile, along=along, **launch)


def _plan_by_columns(plan: Plan, x: View, out: View, scales: View, *, in_blocks: bool) -> None:
    is_light = arrays.type_of(x).ends_aligned and x.dtype.size == 2 and plan.place.target.has(Feature.FP8)
    if in_blocks:
        tile = SCALE_BLOCK, SCALE_BLOCK
        return plan.launch(quantize_column_blocks, x, out, scales, tile=tile, blocks_per_sm=1 + is_light)
    target = plan.place.target
    warps, stages = (16, 6) if is_light and target.shared_bytes >= _FOR_LONG_STRIPS else (4, 2)
    tile = warps * _STRIP_ROWS_PER_WARP, _STRIP_WIDTH
    cluster = 1, STRIP_BLOCKS if target.has(Feature.CLUSTERS) and x.shape[0] >= STRIP_BLOCKS * tile[0] else 1
    return plan.launch(quantize_columns, x, out, scales, tile=tile, stages=stages, warps=warps, cluster=cluster)


def _largest_in_parts(plan: Plan, x: View, tile: Shape, blocks_per_sm: int) -> View:
    tiles = cdiv(x.shape[0], tile[0]) * cdiv(x.shape[1], tile[1])
    grid = min(max(tiles, 1), blocks_per_sm * plan.place.sms, MOST_PARTS)  # an empty matrix has a scale too
    parts = plan.scratch((grid,), dtypes.float32)
    plan.launch(kernels.find_largest, x, parts, tile=tile, grid=grid, blocks_per_sm=blocks_per_sm)
    return parts


def _plan_microscaled(plan: Plan, x: View, out: View, scales: View, of_tensor: list[View], blocks_per_sm: int) -> None:
    how = {"block": SCALE_BLOCKS[scales.dtype], "order": "column" if _is_column_major(out) else "row"}
    if not of_tensor:
        return plan.launch(quantize_microscaled, x, out, scales, **how)
    by_rows = views.transposed(x) if _is_column_major(x) else x
    parts = _largest_in_parts(plan, by_rows, _tile_for(by_rows, by_rows), blocks_per_sm)
    grid = 1 if 0 in x.shape else None
    return plan.launch(quantize_microscaled, x, out, scales, *of_tensor, parts, grid=grid, **how)


def _is_column_major(x: View) -> bool:
    return bool(x.strides[0] == 1 and x.strides[1] != 1)


def _tile_for(x: View, out: View) -> Shape:
    """Long rows, unless one side runs down the columns, which then need whole sectors."""
    width = 1024 if x.shape[1] > 512 and not (_is_column_major(x) or _is_column_major(out)) else 256
    return _TILE_ELEMENTS // width, width


def _checked_results(x: Any, dtype: object, per: object, order: object) -> list[TensorSpec]:
    check_tensors(x=x)
    if x.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"quantize takes {listed(NARROW_RESULTS)}, not {x.dtype}.")
    if len(x.shape) != 2:
        raise InvalidValueError(f"quantize takes a matrix, not shape {x.shape}.")
    if (element := as_dtype(dtype)) not in QUANTIZED:
        raise InvalidTypeError(f"quantize gives {listed(QUANTIZED)}, not {element}.")
    check_choice("per", per, _GROUPS)
    scale = _MICROSCALES.get(per, dtypes.float32)
    if element.is_packed and scale is dtypes.float32:
        raise InvalidValueError(f"For fp4, per is {listed(_MICROSCALES)}, not {per!r}.")
    if scale is dtypes.float8_e4m3fn and not element.is_packed:
        raise InvalidValueError(f'per={per} is NVFP4, whose dtype is "e2m1".', "MXFP8 has blocks of 32.")
    check_choice("order", order, (None, "row", "column"))
    rows, columns = group = _GROUPS[per]
    if order is None:
        order = "column" if (_is_column_major(x) if rows == columns else columns == 1) else "row"
    counts = tuple((size + side - 1) // side if side else 1 for size, side in zip(x.shape, group, strict=True))
    shape = tuple(
        (size + 1) // 2 if element.is_packed and side != 1 else size for size, side in zip(x.shape, group, strict=True)
    )
    values = TensorSpec(shape, element, (1, 0) if order == "column" else (0, 1))
    if scale is dtypes.float32:
        # A step of the product reads the scales of one block along the depth, so those lie together.
        return [values, TensorSpec(counts, scale, (1, 0) if rows == 1 else (0, 1))]
    of_tensor = [TensorSpec((1, 1), dtypes.float32, (0, 1))] if scale is dtypes.float8_e4m3fn else []
    return [values, TensorSpec(counts, scale, (0, 1) if rows == 1 else (1, 0)), *of_tensor]
