"""The norms, softmax and rotary against a plain copy, and against what torch.compile makes of torch's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import typer

from tilewright.cli.gpu import sixteen_bit_type
from tilewright.cli.output import print_table
from tilewright.cli.row_formulas import ROW_OPS, calls, exact_passes, operands, passes
from tilewright.cli.skipping import Skipped, or_skipped, print_skipped, trying_rival
from tilewright.cli.timing import check_error, device_seconds

Shape = tuple[int, ...]
# Each is several times any L2, so one set of inputs is enough.
SHAPES: list[Shape] = [(131072, 1024), (32768, 4096), (8192, 16384), (1024, 131072), (24576, 5120), (2670, 50257)]
HEADS: list[Shape] = [(8, 32, 4096, 128), (16, 32, 4096, 64)]
_CALLS = 4
_HEADINGS = "shape", "op", "TB/s", "of a copy", "of torch.compile", "backward ms", "torch.compile's", "ratio", "error"


@dataclass(frozen=True)
class RowLine:
    shape: Shape
    case: str
    terabytes_per_second: float
    of_copy: float
    of_compiled: float
    backward_ms: float
    compiled_backward_ms: float
    backward_ratio: float
    error: float  # the worst of the result and the gradients

    def cells(self) -> list[str]:
        _, _, *figures, error = asdict(self).values()
        return [" x ".join(map(str, self.shape)), self.case, *(f"{figure:.3f}" for figure in figures), f"{error:.2e}"]


def bench_rows(torch: Any, op: str) -> dict[str, Any]:
    dtype = sixteen_bit_type(torch)
    cases = [(op, shape) for shape in SHAPES]
    if op not in ROW_OPS:
        cases = [(case, shape) for case in (op, f"{op} interleaved") for shape in HEADS]
    lines = [or_skipped(torch, shape, case, partial(measure, torch, case, shape, dtype)) for case, shape in cases]
    typer.echo(f"\n{op} in {dtype}. Each element counts as read once and written once")
    print_table(_HEADINGS, [line.cells() for line in lines if not isinstance(line, Skipped)])
    print_skipped(lines)
    return {"lines": [asdict(line) for line in lines]}


def worst_error(found: list[Any], exact: list[Any]) -> float:
    errors = [(ours - right).norm() / right.norm() for ours, right in zip(found, exact, strict=True)]
    return float(errors[0].new_tensor(errors).max())  # which keeps a NaN


def measure(torch: Any, op: str, shape: Shape, dtype: str, device: str = "cuda") -> RowLine:
    """A graph cannot capture a backward pass alone, so its time is that of both passes less the forward one's."""
    given = operands(torch, op, shape, getattr(torch, dtype), device)
    x, d_out, (ours, stock) = given[0], torch.randn_like(given[0]), calls(torch, op)
    error = worst_error(passes(torch, op, ours, d_out, *given), exact_passes(torch, op, d_out, *given))
    check_error(error, 2 * torch.finfo(x.dtype).eps, f"{op} at {shape}")
    torch.compiler.reset()
    compiled = torch.compile(stock, dynamic=False, fullgraph=True)
    with trying_rival(torch):
        compiled(*given)
        passes(torch, op, compiled, d_out, *given)

    def turns(function: Callable[..., Any]) -> list[Callable[[int], object]]:
        return [
            lambda _: function(*given),
            lambda _: passes(torch, op, function, None, *given),
            lambda _: passes(torch, op, function, d_out, *given),
        ]

    copy, *seconds = device_seconds(torch, [lambda _: x.clone(), *turns(ours), *turns(compiled)], _CALLS)
    forward, backward, rival_forward, rival_backward = (
        each for alone, training, both in (seconds[:3], seconds[3:]) for each in (alone, both - training)
    )
    speeds = 2 * x.nbytes / forward / 1e12, copy / forward, rival_forward / forward
    return RowLine(shape, op, *speeds, 1e3 * backward, 1e3 * rival_backward, rival_backward / backward, error)
