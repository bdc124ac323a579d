"""scaled_matmul against `torch._scaled_mm`, and quantize against a copy."""

from __future__ import annotations

from typing import Any

import typer

from tilewright import ops
from tilewright.cli.bench_matmul import LARGE_SHAPES, Shape
from tilewright.cli.comparisons import Line, compare, report
from tilewright.cli.gpu import native_target, sixteen_bit_type
from tilewright.cli.output import print_table
from tilewright.cli.skipping import Skipped
from tilewright.cli.timing import check_error, device_seconds
from tilewright.targets import Feature

SHAPES = [(2048, 2048, 2048), *LARGE_SHAPES]
_QUANTIZED_SHAPE = 16384, 4096
_GROUPS: list[Any] = ["tensor", "row", "column", (1, 128), (128, 1), (128, 128)]


def bench_scaled_matmul(torch: Any) -> dict[str, Any] | Skipped:
    if not native_target(torch).has(Feature.MMA_FP8):
        return Skipped((), "scaled_matmul", "torch has no fp8 product before sm_89.")
    figures = {}
    for name, fast in (("accurate", False), ("fast", True)):
        lines = [_measure(torch, shape, "row scales", "row", "column", fast) for shape in SHAPES]
        figures[name] = report(f"e4m3 x @ w.T, {name} accumulation", "torch", lines, mean_of=len(lines))
    case = "1 x 128 and 128 x 128"
    line: Line = Skipped(SHAPES[1], case, "torch has these scales only on sm_90.")
    if native_target(torch).capability == 90:
        line = _measure(torch, SHAPES[1], case, (1, 128), (128, 128), False)
    return figures | {"blocks": report("e4m3 x @ w.T, block scales", "torch", [line])}


def _dequantized(values: Any, scales: Any) -> Any:
    """For sizes that the scales divide."""
    for axis in (0, 1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.double() * scales


def _measure(torch: Any, shape: Shape, case: str, of_a: Any, of_b: Any, fast: bool) -> Line:
    m, n, k = shape

    def inputs() -> tuple[Any, ...]:
        x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
        (a, scale_a), (b, scale_b) = ops.quantize(x, per=of_a), ops.quantize(w.T, per=of_b)
        # torch takes block scales in one order only, and row scales with the strides of new tensors.
        scale_a, scale_b = (
            s.flatten().view(s.shape) if 1 in s.shape else s.T.contiguous().T for s in (scale_a, scale_b)
        )
        return a, b, scale_a, scale_b

    return compare(
        torch,
        shape,
        case,
        inputs=inputs,
        ours=lambda *given: ops.scaled_matmul(*given, out_dtype=torch.bfloat16, fast_accum=fast),
        rival=lambda *given: torch._scaled_mm(*given, out_dtype=torch.bfloat16, use_fast_accum=fast),
        exact=lambda a, b, scale_a, scale_b: _dequantized(a, scale_a) @ _dequantized(b, scale_b),
        allowed_error=torch.finfo(torch.bfloat16).eps * (2 if fast else 1),
        flops=2 * m * n * k,
    )


def bench_quantize(torch: Any) -> dict[str, Any]:
    """Each element counts as read once and written once."""
    dtype = sixteen_bit_type(torch)
    x = torch.randn(_QUANTIZED_SHAPE, dtype=getattr(torch, dtype), device="cuda")
    for per in _GROUPS:
        error = float((_dequantized(*ops.quantize(x, per=per)) - x).norm() / x.double().norm())
        check_error(error, 2**-5, f"quantize per {per}")
    rivals: list[Any] = [lambda call, per=per: ops.quantize(x, per=per) for per in _GROUPS]
    *seconds, copy_seconds = device_seconds(torch, [*rivals, lambda call: x.clone()], 8)
    figures = {f"per {per}": 3 * x.numel() / each / 1e12 for per, each in zip(_GROUPS, seconds, strict=True)}
    figures["torch's copy"] = 4 * x.numel() / copy_seconds / 1e12
    typer.echo("\nquantize, {} x {} in row-major {} to e4m3".format(*x.shape, dtype))
    print_table(["scales", "TB/s"], [(name, f"{speed:.2f}") for name, speed in figures.items()])
    return {"shape": _QUANTIZED_SHAPE, "terabytes_per_second": figures}
