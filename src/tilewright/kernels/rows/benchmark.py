"""The norms, softmax and rotary against a plain copy, and against what torch.compile makes of torch's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, shape_text
from tilewright.harness.timing import check_error, device_seconds
from tilewright.kernels.common.invariance_benchmark import Trial, cost_table
from tilewright.kernels.rows.formulas import ROW_OPS, calls, exact_passes, operands, passes
from tilewright.kernels.rows.norm_op import layer_norm, rms_norm
from tilewright.kernels.rows.softmax_op import softmax

Shape = tuple[int, ...]
# Each is several times any L2, so one set of inputs is enough.
SHAPES: list[Shape] = [(131072, 1024), (32768, 4096), (8192, 16384), (1024, 131072), (24576, 5120), (2670, 50257)]
HEADS: list[Shape] = [(8, 32, 4096, 128), (16, 32, 4096, 64)]
_CALLS = 4
_HEADINGS = "Shape", "Case", "TB/s", "Of a copy", "Of `torch.compile`", "Backward ms", "Of `torch.compile`", "Error"


@dataclass(frozen=True)
class RowLine:
    shape: Shape
    case: str
    terabytes_per_second: float
    of_copy: float
    of_compiled: float
    backward_ms: float
    backward_ratio: float
    error: float  # the worst of the result and the gradients

    def cells(self) -> list[str]:
        forward = f"{self.terabytes_per_second:.2f}", ratio_text(self.of_copy), ratio_text(self.of_compiled)
        backward = f"{self.backward_ms:.3f}", ratio_text(self.backward_ratio)
        return [shape_text(self.shape), self.case, *forward, *backward, error_text(self.error)]


def bench_rows(torch: Any, op: str) -> Iterator[Table]:
    dtype, cases = sixteen_bit_type(torch), [(op, shape) for shape in SHAPES]
    if op not in ROW_OPS:
        cases = [(case, shape) for case in (op, f"{op} interleaved") for shape in HEADS]
    lines = [or_skipped(torch, shape, case, partial(measure, torch, case, shape, dtype)) for case, shape in cases]
    timed = [line for line in lines if isinstance(line, RowLine)]
    # A backward time is a difference, which noise could make negative.
    ratios = {
        "": [x.of_compiled for x in timed],
        ", backward": [x.backward_ratio for x in timed if x.backward_ratio > 0],
    }
    summary = [Ratios(f"`{op}`{name}", "`torch.compile`", each) for name, each in ratios.items() if each]
    yield Table(f"`{op}` in {dtype}", _HEADINGS, [line.cells() for line in timed], skips_in(lines), summary)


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
    return RowLine(shape, op, *speeds, 1e3 * backward, rival_backward / backward, error)


def invariance_trials(torch: Any, rows: int, width: int, dtype: str, device: str = "cuda") -> Iterator[Trial]:
    """Contiguous rows cost nothing. The others are copied."""

    def inputs(padding: int = 0) -> list[Any]:
        return [torch.randn(rows, width + padding, dtype=getattr(torch, dtype), device=device)[:, :width]]

    for name, ours, settings in (
        ("layer_norm", layer_norm, {"normalized_shape": (width,)}),
        ("rms_norm", rms_norm, {"normalized_shape": (width,)}),
        ("softmax", softmax, {"dim": -1}),
    ):
        functions = partial(ours, **settings), partial(getattr(torch.nn.functional, name), **settings)
        yield Trial((rows, width), name, inputs, *functions)
        yield Trial((rows, width), f"{name}, an odd stride", partial(inputs, 1), *functions)
    yield Trial((rows, width), "softmax along axis 0", inputs, partial(softmax, dim=0), lambda x: x.softmax(0), 1)


def bench_batch_invariant(torch: Any) -> Iterator[Table]:
    trials = [trial for rows in (16, 8192) for trial in invariance_trials(torch, rows, 4096, sixteen_bit_type(torch))]
    yield cost_table(torch, "The norms and `softmax`", trials)


BENCHMARKS: dict[str, Callable[[Any], Iterator[Table]]] = {
    **{op: partial(bench_rows, op=op) for op in (*ROW_OPS, "rotary")},
    "batch_invariant_rows": bench_batch_invariant,
}
