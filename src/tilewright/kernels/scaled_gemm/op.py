"""`scaled_matmul`: fp8 and fp4 products, with scales for the tensor, for rows and columns, or for blocks."""

from dataclasses import replace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.tensor_core import SCALE_BLOCKS, check_microscaled
from tilewright.kernels.common.repacking import repacked
from tilewright.kernels.gemm.epilogues import scaled
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.kernels.gemm.steps import SCALE_BLOCK, PromotedStep, Step
from tilewright.kernels.scaled_gemm.microscaled_plans import plan_microscaled
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import arguments, views
from tilewright.runtime.planning.arguments import NARROW_RESULTS, QUANTIZED, check_choice, check_tensors, listed
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.targets import Feature

_SHORT_SUMS = (89, 90)  # these targets' tensor cores keep 13 bits of an fp8 sum
_WORTH_STREAMING, _THIN = 2**24, 64  # a smaller product would not make up for repacking its scales
_TENSOR_SCALES = "tensor_scale_a", "tensor_scale_b"


def _fake(out_dtype: object, fast_accum: object, **given: Any) -> Any:
    return arrays.empty(given["a"], *_checked_result(arguments.without_data(given), out_dtype, fast_accum))


def _flops(result: Any, a: Any, **_: Any) -> Any:
    return 2 * result.numel() * a.shape[1] * _as_operand(arguments.without_data({"a": a})["a"]).dtype.numbers


@op(decompose=lambda **given: arguments.refuse_gradients("scaled_matmul", given), fake=_fake, flops=_flops)
def scaled_matmul(
    a: Any, b: Any, scale_a: Any, scale_b: Any, *, out_dtype: object, fast_accum: bool = False,
    tensor_scale_a: Any = None, tensor_scale_b: Any = None,
) -> Any:  # fmt: skip
    """`(a * scale_a) @ (b * scale_b)` for fp8 or fp4 matrices. The scales' shapes and types say how they apply.

    `fast_accum` leaves the whole sum to the tensor cores, which on Ada and Hopper keep only 13 bits of it.
    Beside e8m0 or e4m3 scales, each operand may have a float32 `tensor_scale` too, as in NVFP4.
    """
    given = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    given |= {"tensor_scale_a": tensor_scale_a, "tensor_scale_b": tensor_scale_b}
    return run_planned("scaled_matmul", plan_scaled_matmul, given, out_dtype, fast_accum)[0]


def plan_scaled_matmul(plan: Plan, given: dict[str, Any], out_dtype: object, fast_accum: bool = False) -> None:
    shape, dtype = _checked_result(given, out_dtype, fast_accum)
    a, b, scale_a, scale_b = _as_operand(given["a"]), _as_operand(given["b"]), given["scale_a"], given["scale_b"]
    if _is_microscaled(given):
        epilogues = [(scaled, scales)] if (scales := _tensor_scales(given)) else []
        return plan_microscaled(plan, a, b, scale_a, scale_b, plan.result(shape, dtype), epilogues)
    (m, k), n = a.shape, b.shape[1]
    of_a, span_a = _by_rows(scale_a, "scale_a", m, k, is_transposed=False)
    of_b, span_b = _by_rows(scale_b, "scale_b", n, k, is_transposed=True)
    c = plan.result(shape, dtype)
    if not (span_a or span_b):
        step = Step() if fast_accum or plan.place.target.capability not in _SHORT_SUMS else PromotedStep()
        of_b = views.transposed(of_b) if isinstance(of_b, View) else of_b
        return plan_product(plan, Product.with_epilogues(a, b, c, [(scaled, (of_a, of_b))], step=step))
    if not (isinstance(of_a, View) and isinstance(of_b, View)):
        raise InvalidTypeError("Beside block scales, the other scale must be a tensor too.")
    if fast_accum:
        raise InvalidValueError("fast_accum does not go with block scales: each block is scaled and added in float32.")
    of_a = of_a.broadcast_to((cdiv(m, span_a or 1), cdiv(k, SCALE_BLOCK)))
    of_b = of_b.broadcast_to((cdiv(n, span_b or 1), cdiv(k, SCALE_BLOCK)))
    return plan_block_scaled(plan, Product(a, b, c), of_a, of_b, (span_a or 1, span_b or 1))


def plan_block_scaled(plan: Plan, product: Product, of_a: View, of_b: View, spans: tuple[int, int]) -> None:
    """Both scales are `[rows, blocks]`, of A and of B's transpose. `spans` has the rows that share one."""
    (m, k), n = product.a.shape, product.b.shape[1]
    is_large = m * n * k >= _WORTH_STREAMING and min(m, n) > _THIN
    streams = [span == 1 and is_large and plan.place.target.has(Feature.WGMMA) for span in spans]
    # TMA wants each step's scales side by side.
    by_a, by_b = (
        repacked(plan, views.transposed(each), True) if is_streamed else views.transposed(each)
        for each, is_streamed in zip((of_a, of_b), streams, strict=True)
    )
    step = PromotedStep(scale_spans=spans, streams=(streams[0], streams[1]))
    plan_product(plan, replace(product, scales=(views.transposed(by_a), by_b), step=step))


def _checked_result(given: dict[str, Any], out_dtype: object, fast_accum: object) -> tuple[tuple[int, ...], DType]:
    a, b = given["a"], given["b"]
    check_tensors(a=a, b=b)
    check_choice("fast_accum", fast_accum, (False, True))
    if _as_operand(a).dtype not in QUANTIZED or _as_operand(b).dtype not in QUANTIZED:
        raise InvalidTypeError(
            f"scaled_matmul takes {listed(QUANTIZED)}, not {a.dtype} and {b.dtype}.", "ops.quantize makes those."
        )
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        hint = "fp4 is packed along k on both sides." if _as_operand(a).dtype.is_packed else ""
        raise InvalidValueError(f"scaled_matmul multiplies [m, k] by [k, n], not {a.shape} by {b.shape}.", hint)
    if out_dtype is None or as_dtype(out_dtype) not in NARROW_RESULTS:
        raise InvalidTypeError(f"The out_dtype of scaled_matmul is {listed(NARROW_RESULTS)}, not {out_dtype}.")
    if _is_microscaled(given):
        _check_microscales(_as_operand(a), _as_operand(b), given["scale_a"], given["scale_b"])
        _tensor_scales(given)
    elif any(given.get(name) is not None for name in _TENSOR_SCALES):
        raise InvalidValueError("A tensor_scale goes with e8m0 or e4m3 scales.", "Multiply it into float32 ones.")
    return (a.shape[0], b.shape[1]), as_dtype(out_dtype)


def _as_operand(x: View) -> View:
    """NumPy has no type for packed fp4, so bytes stand for it."""
    return replace(x, dtype=dtypes.float4_e2m1fn_x2) if x.dtype is dtypes.uint8 else x


def _is_microscaled(given: dict[str, Any]) -> bool:
    return any(_as_operand(given[name]).dtype.is_packed for name in ("a", "b")) or any(
        isinstance(given[name], View) and given[name].dtype in SCALE_BLOCKS for name in ("scale_a", "scale_b")
    )


def _check_microscales(a: View, b: View, scale_a: Any, scale_b: Any) -> None:
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if not isinstance(scale, View):
            raise InvalidTypeError(
                f"In MXFP8, MXFP4 and NVFP4, `{name}` is a tensor with a scale for each block, not {scale!r}.",
                "tensor_scale_a and tensor_scale_b take one for the whole operand besides.",
            )
    check_microscaled(a.dtype, b.dtype, scale_a.dtype, scale_b.dtype)
    depth, block = a.shape[1] * a.dtype.numbers, SCALE_BLOCKS[scale_a.dtype]
    blocks = (depth + block - 1) // block
    for name, scale, shape in (("scale_a", scale_a, (a.shape[0], blocks)), ("scale_b", scale_b, (blocks, b.shape[1]))):
        if scale.shape != shape:
            raise InvalidValueError(
                f"`{name}` has shape {scale.shape}; with a {scale.dtype} for each {block} of the {depth} numbers "
                f"along k, it has shape {shape}."
            )


def _tensor_scales(given: dict[str, Any]) -> tuple[Any, ...]:
    """Both, each a number or a 1 x 1 view; or none."""
    scales: list[Any] = []
    for name in _TENSOR_SCALES:
        scale = given.get(name)
        if not isinstance(scale, View):
            scales.append(1.0 if scale is None else arguments.as_float(f"`{name}`", scale))
        elif scale.dtype is not dtypes.float32:
            raise InvalidTypeError(f"`{name}` must be float32, not {scale.dtype}.")
        elif any(size != 1 for size in scale.shape):
            raise InvalidValueError(f"`{name}` has one element, not shape {scale.shape}.")
        else:
            scales.append(replace(scale, shape=(1, 1), strides=(0, 0)))
    return tuple(scales) if any(given.get(name) is not None for name in _TENSOR_SCALES) else ()


def _by_rows(scale: Any, name: str, rows: int, depth: int, *, is_transposed: bool) -> tuple[Any, int | None]:
    """The scale as `[rows, blocks]` or a number, and for block scales how many rows share one."""
    if not isinstance(scale, View):
        if scale is None or isinstance(scale, bool):
            raise InvalidTypeError(f"`{name}` must be a float32 tensor or a number, not {scale}.")
        return arguments.as_float(f"`{name}`", scale), None
    if scale.dtype is not dtypes.float32:
        raise InvalidTypeError(f"`{name}` must be float32, not {scale.dtype}.", "The scales of MXFP8 are e8m0.")
    if len(scale.shape) <= 2 and all(size == 1 for size in scale.shape):
        return replace(scale, shape=(1, 1), strides=(0, 0)), None
    blocks = cdiv(depth, SCALE_BLOCK)
    # Where two shapes are equal, so are their meanings.
    spans = ((rows, 1), None), ((rows, blocks), 1), ((cdiv(rows, SCALE_BLOCK), blocks), SCALE_BLOCK)
    order = -1 if is_transposed else 1
    for shape, span in spans:
        if scale.shape[::order] == shape:
            return views.transposed(scale) if is_transposed else scale, span
    shapes = listed(dict.fromkeys(shape[::order] for shape, _ in spans))
    raise InvalidValueError(
        f"`{name}` has shape {scale.shape}; for these operands it has one element, or shape {shapes}."
    )
