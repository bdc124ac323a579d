"""`tilewright bench`."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli.bench_attention import bench_attention
from tilewright.cli.bench_distributed import bench_distributed, is_first_rank, under_torchrun
from tilewright.cli.bench_fft_conv import bench_fft_conv
from tilewright.cli.bench_fp8 import bench_quantize, bench_scaled_matmul
from tilewright.cli.bench_ladder import bench_ladder
from tilewright.cli.bench_linear_attention import bench_linear_attention
from tilewright.cli.bench_matmul import bench_matmul
from tilewright.cli.bench_rows import bench_rows
from tilewright.cli.bench_setting import setting_of
from tilewright.cli.bench_syrk import bench_syrk
from tilewright.cli.gpu import torch_with_gpu
from tilewright.cli.output import check_writable
from tilewright.cli.skipping import Skipped, or_skipped
from tilewright.errors import CudaError, InvalidValueError

# Each takes torch, prints its tables, and gives its figures for the JSON file.
OPS: dict[str, Callable[[Any], dict[str, Any] | Skipped]] = {
    "matmul": bench_matmul,
    "ladder": bench_ladder,
    "scaled_matmul": bench_scaled_matmul,
    "quantize": bench_quantize,
    "syrk": bench_syrk,
    "attention": bench_attention,
    "fft_conv": bench_fft_conv,
    "linear_attention": partial(bench_linear_attention, tables=("forward",)),
    **{op: partial(bench_rows, op=op) for op in ("layer_norm", "rms_norm", "softmax", "rotary")},
    "distributed": bench_distributed,
    # Last, since it can take minutes, and a run that is cut short keeps what came before.
    "linear_attention_backward": partial(bench_linear_attention, tables=("both",)),
}


def figures_of(torch: Any, op: str) -> dict[str, Any]:
    """Prints the op's tables. If it cannot run at all, the figures are just the reason, as "skipped"."""
    figures = or_skipped(torch, (), op, lambda: OPS[op](torch))
    if isinstance(figures, Skipped):
        typer.echo(f"\n{figures}")
        return {"skipped": figures.skipped}
    return figures


def bench(
    op: Annotated[str | None, typer.Argument(metavar="[OP]", help=f"One of: {', '.join(OPS)}. All by default.")] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the figures there too, after each op.")
    ] = None,
) -> None:
    """Check each op on the GPU, then time it against its rivals in the same run."""
    if op is not None and op not in OPS:
        raise InvalidValueError(f"There is no op {op!r}.", f"The ops are: {', '.join(OPS)}.")
    if under_torchrun() and op != "distributed":
        raise InvalidValueError("Under torchrun, only `bench distributed` runs: the rest would all share one GPU.")
    if json_file:
        check_writable(json_file)
    torch = torch_with_gpu()
    torch.manual_seed(0)
    figures, failed = setting_of(torch), []
    if is_first_rank():
        typer.echo(", ".join(f"{name} {value}" for name, value in figures.items()).removeprefix("gpu "))
    for name in [op] if op else OPS:
        try:
            figures[name] = figures_of(torch, name)
        except Exception as error:
            if op:
                raise
            traceback.print_exc()  # the other ops still get their turn
            figures[name] = {"failed": f"{type(error).__name__}: {error}".splitlines()[0]}
            failed.append(name)
        if json_file and is_first_rank():
            json_file.write_text(json.dumps(figures, indent=2) + "\n")
    if failed:
        raise CudaError(f"The benchmark failed for {', '.join(failed)}; the errors are above.")
