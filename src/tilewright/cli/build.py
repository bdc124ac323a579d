"""`tilewright build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.gemm import gemm
from tilewright.ops.gemm_configs import configs_for
from tilewright.ops.matrix_product import RESULT_TYPES as OPERAND_TYPES
from tilewright.targets import Target, as_target


def _matmul(target: Target, dtype: DType) -> Binary:
    """The configuration for large `x @ w.T`."""
    if dtype not in OPERAND_TYPES:
        raise InvalidTypeError(f"matmul takes {' or '.join(map(str, OPERAND_TYPES))}, not {dtype}.")
    example = np.empty((64, 64), dtype.numpy)
    return gemm.build(target, example, example.T, example, **configs_for(target, dtype)[0].keywords())


_OPS = {"matmul": _matmul}


def build(
    op: Annotated[str, typer.Argument(metavar="OP", help=f"One of: {', '.join(_OPS)}.")],
    target: Annotated[str, typer.Option(help="Such as sm_90.")] = "sm_90",
    dtype: Annotated[str, typer.Option(help="Such as bf16 or float16.")] = "bf16",
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("build"),
) -> None:
    """Write an op's CUDA source and cubin, and show its registers, shared memory and spills. Needs no GPU."""
    if op not in _OPS:
        raise InvalidValueError(f"There is no op {op!r}.", f"The ops are: {', '.join(_OPS)}.")
    built_for, element = as_target(target), as_dtype(dtype)
    binary = _OPS[op](built_for, element)
    out.mkdir(parents=True, exist_ok=True)
    for suffix, content in (("cu", binary.source.encode()), ("cubin", binary.cubin)):
        path = out / f"{op}_{built_for}_{element.short}.{suffix}"
        path.write_bytes(content)
        typer.echo(f"wrote {path}")
    typer.echo(f"registers: {binary.registers}")
    typer.echo(f"shared memory: {binary.shared_bytes:,} bytes")
    typer.echo(f"spills: {binary.spill_bytes} bytes")
