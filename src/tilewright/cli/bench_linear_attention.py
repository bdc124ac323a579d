"""linear_attention against `chunk_simple_gla`, from the optional package fla-core."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright import ops
from tilewright.cli.comparisons import Line, compare, report
from tilewright.cli.gpu import sixteen_bit_type
from tilewright.cli.linear_cases import recurrence
from tilewright.cli.skipping import Skipped

SHAPES = [(8, 4096, 32, 64), (8, 4096, 16, 128)]
FEW_HEADS = (1, 16384, 8, 128)
Function = Callable[..., Any]  # on `[batch, length, heads, size]`, as fla and most models have their tensors


def bench_linear_attention(torch: Any, tables: Sequence[str] = ("forward", "both")) -> dict[str, Any] | Skipped:
    try:
        peer = importlib.import_module("fla.ops.simple_gla").chunk_simple_gla
    except ImportError as error:
        return Skipped((), "linear_attention", f"its rival cannot be imported ({error}). Run: pip install fla-core")
    measure = partial(_measure, torch, lambda *inputs: peer(*inputs, scale=1.0)[0])
    title = "linear_attention{}, as batch x length x heads x size; the work counted is the recurrence's"
    figures = {}
    if "forward" in tables:
        lines = [measure(shape, False) for shape in (*SHAPES, FEW_HEADS)]
        figures["forward"] = report(title.format(""), "fla", lines, mean_of=len(SHAPES))
    if "both" in tables:
        lines = [measure(shape, True) for shape in SHAPES]
        figures["both"] = report(title.format(" with all four gradients"), "fla", lines)
    return figures


def _on_tokens_first(function: Function) -> Function:
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def _measure(torch: Any, rival: Function, shape: tuple[int, int, int, int], with_gradients: bool) -> Line:
    dtype, (batch, length, heads, size) = sixteen_bit_type(torch), shape

    def inputs() -> list[Any]:
        q, k, v, d_out = (torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for _ in range(4))
        log_decay = torch.nn.functional.logsigmoid(torch.randn(shape[:3], device="cuda") + 4)
        return [q, k, v, log_decay, d_out] if with_gradients else [q, k, v, log_decay]

    def query_gradient(function: Function, *tensors: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in tensors[:4]]
        return torch.autograd.grad(function(*leaves), leaves, tensors[4])[0]

    ours, exact = _on_tokens_first(ops.linear_attention), _on_tokens_first(lambda *inputs: recurrence(*inputs)[0])
    return compare(
        torch,
        shape,
        dtype,
        inputs=inputs,
        ours=partial(query_gradient, ours) if with_gradients else ours,
        rival=partial(query_gradient, rival) if with_gradients else rival,
        exact=(lambda q, k, v, log_decay, d_out: exact(d_out, v, k, log_decay)) if with_gradients else exact,
        allowed_error=torch.finfo(getattr(torch, dtype)).eps,
        flops=(3 if with_gradients else 1) * 4 * batch * length * heads * size * size,
    )
