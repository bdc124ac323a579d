"""`tilewright build`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary, compile_program
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidValueError
from tilewright.isa.tensor_core import SCALE_BLOCKS
from tilewright.kernels.attention_backward import attention_backward
from tilewright.kernels.fft_conv import convolve_rows
from tilewright.kernels.gemm import gemm
from tilewright.kernels.quantize_microscaled import quantize_microscaled
from tilewright.ops.attention_checks import Settings
from tilewright.ops.attention_op import named
from tilewright.ops.attention_shapes import plan_attention, plan_attention_gradients
from tilewright.ops.convolution import plan_fft_conv
from tilewright.ops.convolution_configs import configs_for
from tilewright.ops.linear_op import plan_linear_attention
from tilewright.ops.matrix_product import plan_matmul
from tilewright.ops.norm_plans import plan_norm, plan_norm_gradients
from tilewright.ops.plans import Plan
from tilewright.ops.quantization import plan_quantize
from tilewright.ops.rotary_op import plan_rotary
from tilewright.ops.scaled_product import plan_scaled_matmul
from tilewright.ops.softmax_op import plan_softmax, plan_softmax_gradient
from tilewright.ops.symmetric_product import plan_syrk
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.places import simulate
from tilewright.targets import as_target

_SIDE = 8192  # the arrays are never touched, so they take no memory
_MICROSCALED = {  # each format's elements and scales
    "mxfp8": (dtypes.float8_e4m3fn, dtypes.float8_e8m0fnu),
    "mxfp4": (dtypes.float4_e2m1fn_x2, dtypes.float8_e8m0fnu),
    "nvfp4": (dtypes.float4_e2m1fn_x2, dtypes.float8_e4m3fn),
}


class _Compilation(Plan):
    """Compiles the first kernel that an op would launch, or else the `wanted` one."""

    binary: Binary | None = None
    wanted: Kernel | None = None

    def launch(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> None:
        target = self.place.target
        if not self.binary and self.wanted in (None, kernel):
            self.binary = compile_program(kernel._program(arguments, target, **keywords), target.capability)


def _compiled(
    planner: Callable[..., None], given: dict[str, Any], *constants: Any, wanted: Kernel | None = None
) -> Binary:
    plan = _Compilation("build", {name: array for name, array in given.items() if array is not None})
    plan.wanted = wanted
    planner(plan, given | plan.views, *constants)
    assert plan.binary
    return plan.binary


def _matrix(dtype: DType, columns: int = _SIDE) -> np.ndarray[Any, Any]:
    return np.empty((_SIDE, columns), dtype.numpy)


def _matmul(dtype: DType, precision: str = "ieee") -> Binary:
    given = {"a": _matrix(dtype), "b": _matrix(dtype).T, "bias": None, "out": None}
    return _compiled(plan_matmul, given, None, None, precision)


def _scaled_matmul(dtype: DType) -> Binary:
    if dtype.is_packed:
        raise InvalidValueError("The scales of fp4 differ by format.", "The dtype is mxfp4 or nvfp4.")
    scales = _matrix(dtypes.float32, 1)
    given = {"a": _matrix(dtype), "b": _matrix(dtype).T, "scale_a": scales, "scale_b": scales.T}
    return _compiled(plan_scaled_matmul, given, dtypes.bfloat16)


def _microscaled(op: str, name: str) -> Binary:
    element, scale = _MICROSCALED[name]
    if op == "quantize":
        per = 1, SCALE_BLOCKS[scale]
        return _compiled(plan_quantize, {"x": _matrix(dtypes.bfloat16)}, element, per, wanted=quantize_microscaled)
    if op != "scaled_matmul":
        raise InvalidValueError(f"Only scaled_matmul and quantize have {name}; {op} does not.")
    x, scales = _matrix(element, _SIDE // element.numbers), _matrix(scale, _SIDE // SCALE_BLOCKS[scale])
    given = {"a": x, "b": x.T, "scale_a": scales, "scale_b": scales.T}
    return _compiled(plan_scaled_matmul, given, dtypes.bfloat16, wanted=gemm)


def _attention(dtype: DType, is_backward: bool = False) -> Binary:
    q = np.empty((2, 16, _SIDE, 128), dtype.numpy)
    if not is_backward:
        return _compiled(plan_attention, named(q, q, q), Settings(), False)
    results = {"out": q, "statistics": np.empty((3, *q.shape[:3]), np.float32), "d_out": q, "d_statistics": None}
    return _compiled(plan_attention_gradients, named(q, q, q) | results, Settings(), False, wanted=attention_backward)


def _fft_conv(dtype: DType) -> Binary:
    """At the longest length that is one block."""

    def planner(plan: Plan, given: dict[str, Any]) -> None:
        length = configs_for(plan.place.target, dtype, keeps_filter=True)[-1].size
        plan_fft_conv(plan, {name: replace(x, shape=(*x.shape[:-1], length)) for name, x in given.items()}, True)

    return _compiled(planner, {"u": _matrix(dtype)[None], "kernel": _matrix(dtype)}, wanted=convolve_rows)


def _linear_attention(dtype: DType) -> Binary:
    q = np.empty((8, 16, _SIDE, 128), dtype.numpy)
    given = {"q": q, "k": q, "v": q, "log_decay": np.empty(q.shape[:3], np.float32), "initial_state": None}
    return _compiled(plan_linear_attention, given)


def _norm(dtype: DType, centres: bool, is_backward: bool = False) -> Binary:
    x, settings = _matrix(dtype), (centres, (_SIDE,))
    bias, column = x[0] if centres else None, _matrix(dtypes.promote(dtype, dtypes.float32), 1)
    if not is_backward:
        return _compiled(
            plan_norm, {"input": x, "weight": x[0], "bias": bias, "residual": None, "seed": None}, settings
        )
    given = {"total": x, "weight": x[0], "mean": column if centres else None, "gain": column, "seed": None}
    types = dtype, None, dtype, dtype if centres else None
    return _compiled(plan_norm_gradients, given | {"d_out": x, "d_total": None}, settings, types)


def _rotary(dtype: DType) -> Binary:
    table = _matrix(dtypes.float32, 64)
    return _compiled(plan_rotary, {"x": np.empty((2, 16, _SIDE, 128), dtype.numpy), "cos": table, "sin": table})


# What builds each op for large operands, and the type that it has by default.
_OPS: dict[str, tuple[Callable[[DType], Binary], str]] = {
    "matmul": (_matmul, "bf16"),
    "scaled_matmul": (_scaled_matmul, "e4m3"),
    "quantize": (lambda dtype: _compiled(plan_quantize, {"x": _matrix(dtypes.bfloat16)}, dtype), "e4m3"),
    "syrk": (lambda dtype: _compiled(plan_syrk, {"a": _matrix(dtype), "c": None}), "bf16"),
    "attention": (_attention, "f16"),
    "attention_backward": (lambda dtype: _attention(dtype, is_backward=True), "f16"),
    "fft_conv": (_fft_conv, "bf16"),
    "linear_attention": (_linear_attention, "bf16"),
    "layer_norm": (partial(_norm, centres=True), "bf16"),
    "layer_norm_backward": (partial(_norm, centres=True, is_backward=True), "bf16"),
    "rms_norm": (partial(_norm, centres=False), "bf16"),
    "rms_norm_backward": (partial(_norm, centres=False, is_backward=True), "bf16"),
    "softmax": (lambda dtype: _compiled(plan_softmax, {"input": _matrix(dtype)}), "bf16"),
    "softmax_backward": (
        lambda dtype: _compiled(plan_softmax_gradient, dict.fromkeys(("out", "d_out"), _matrix(dtype))),
        "bf16",
    ),
    "rotary": (_rotary, "bf16"),
}


def build(
    op: Annotated[str, typer.Argument(metavar="OP", help=f"One of: {', '.join(_OPS)}.")],
    target: Annotated[str, typer.Option(help="Such as sm_90.")] = "sm_90",
    dtype: Annotated[
        str | None,
        typer.Option(
            help="Such as float16, f64, int8, tf32, e5m2 or nvfp4. By default bf16, f16 for attention, e4m3 for fp8."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("build"),
) -> None:
    """Write an op's CUDA source and cubin, and show its registers, shared memory and spills. Needs no GPU."""
    if op not in _OPS:
        raise InvalidValueError(f"There is no op {op!r}.", f"The ops are: {', '.join(_OPS)}.")
    built_for, (compiled, default) = as_target(target), _OPS[op]
    if dtype == "tf32" and op != "matmul":
        raise InvalidValueError(f"Only matmul has tf32; {op} does not.")
    type_name = dtype if dtype and dtype in ("tf32", *_MICROSCALED) else as_dtype(dtype or default).short
    with simulate(built_for):  # which only names the target
        if type_name in _MICROSCALED:
            binary = _microscaled(op, type_name)
        else:
            binary = _matmul(dtypes.float32, "tf32") if dtype == "tf32" else compiled(as_dtype(type_name))
    out.mkdir(parents=True, exist_ok=True)
    for suffix, content in (("cu", binary.source.encode()), ("cubin", binary.cubin)):
        path = out / f"{op}_{built_for}_{type_name}.{suffix}"
        path.write_bytes(content)
        typer.echo(f"wrote {path}")
    typer.echo(f"registers: {binary.registers}")
    typer.echo(f"shared memory: {binary.shared_bytes:,} bytes")
    typer.echo(f"spills: {binary.spill_bytes} bytes")
