"""`tilewright tune`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cuda import driver
from tilewright.dtypes import as_dtype
from tilewright.harness.gpu import native_target, sixteen_bit_type, torch_with_gpu
from tilewright.harness.output import check_writable
from tilewright.kernels.gemm import tunings
from tilewright.kernels.gemm.configs import configs_for
from tilewright.kernels.gemm.costs import Gpu, Model
from tilewright.kernels.gemm.fitting import fit, share_of_best
from tilewright.kernels.gemm.timings import measure, shapes_for, with_cluster_shares
from tilewright.runtime.progress import progress_bar


def _shown(items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
    with progress_bar(is_shown=True) as bar:
        yield from bar.track(items, total, description=description)


def tune(
    shapes: Annotated[int, typer.Option(min=20, help="How many random shapes to time.")] = 600,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write there, and change no setting.")] = None,
) -> None:
    """Time matrix products on this GPU, and fit the model that picks their tiles. Results' last bits may change."""
    if out:
        check_writable(out)
    torch = torch_with_gpu()
    device, target = driver.device(torch.cuda.current_device()), native_target(torch)
    dtype, built_in = as_dtype(sixteen_bit_type(torch)), tunings.built_in()
    configs = configs_for(target, dtype)

    def model_with(tuning: tunings.Tuning) -> Model:
        return Model(Gpu(target, device.sms, device.memory_rate, tuning), configs, configs, dtype, dtype)

    start = with_cluster_shares(torch, configs, replace(built_in, gpu=device.name, sms=device.sms, target=target.name))
    before = model_with(start)
    timings = measure(torch, before, shapes_for(before, shapes), _shown)
    tuning = fit(model_with, start, timings)
    tunings.write(path := out or tunings.path_for(device), tuning)
    old, new = (share_of_best(model_with, each, timings) for each in (built_in, tuning))
    typer.echo(f"{device.name}, {device.sms} SMs: {len(timings):,} timings.")
    typer.echo(f"On those, its choices reach {new:.1%} of the best one's speed; the built-in ones reach {old:.1%}.")
    typer.echo(f"wrote {path}")
