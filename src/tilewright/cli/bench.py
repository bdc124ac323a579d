"""`tilewright bench`."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright import __version__
from tilewright.cli.bench_matmul import LARGE_SHAPES, OTHER_SHAPES, measure_host, measure_matmul
from tilewright.cli.gpu import torch_with_gpu
from tilewright.cli.output import print_table
from tilewright.cuda import driver, nvrtc
from tilewright.errors import InvalidValueError
from tilewright.targets import Feature, nearest_target

_OLDER_PROGRAMS = ((80, "bfloat16"), (75, "float16"))


def _matmul(torch: Any) -> dict[str, Any]:
    native = nearest_target(driver.device(torch.cuda.current_device()).capability)
    dtype = "bfloat16" if native.has(Feature.BF16) else "float16"
    results = [measure_matmul(torch, shape, dtype) for shape in LARGE_SHAPES + OTHER_SHAPES]
    for capability, older_dtype in _OLDER_PROGRAMS:
        if native.capability > capability and native.shared_bytes >= nearest_target(capability).shared_bytes:
            results += [measure_matmul(torch, shape, older_dtype, f"sm_{capability}") for shape in LARGE_SHAPES[:2]]
    print_table(results[0].headings, [result.cells() for result in results])
    host = measure_host(torch, dtype)
    times = [(name, f"{s:.2f} s" if s > 1e-3 else f"{s * 1e6:.1f} us") for name, s in host.items()]
    print_table(["on the host", "time"], times)
    return {"device": [asdict(result) for result in results], "host_seconds": host}


_OPS = {"matmul": _matmul}


def bench(
    op: Annotated[
        str | None, typer.Argument(metavar="[OP]", help=f"One of: {', '.join(_OPS)}. All by default.")
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the figures there too.")
    ] = None,
) -> None:
    """Check each op on the GPU, then time it against its rivals in the same run."""
    if op is not None and op not in _OPS:
        raise InvalidValueError(f"There is no op {op!r}.", f"The ops are: {', '.join(_OPS)}.")
    if json_file and (json_file.is_dir() or not json_file.parent.is_dir()):
        raise InvalidValueError(f"{json_file} cannot be written: it is a folder, or its folder does not exist.")
    torch = torch_with_gpu()
    torch.manual_seed(0)
    setting = {
        "gpu": torch.cuda.get_device_name(),
        "tilewright": __version__,
        "torch": torch.__version__,
        "nvrtc": "{}.{}".format(*nvrtc.version()),
    }
    typer.echo(", ".join(f"{name} {value}" for name, value in setting.items()).removeprefix("gpu "))
    figures = {name: measure(torch) for name, measure in _OPS.items() if op in (None, name)}
    if json_file:
        json_file.write_text(json.dumps(setting | figures, indent=2) + "\n")
