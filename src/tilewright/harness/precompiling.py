"""`precompile`: fills the cache ahead of time, with no GPU."""

import importlib.util
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

from tilewright.cuda import cache, driver, nvrtc
from tilewright.dtypes import as_dtype
from tilewright.errors import CudaError, FileError, InvalidValueError
from tilewright.harness.families import by_op
from tilewright.harness.rehearsing import Calls, Usage
from tilewright.runtime.builds import background
from tilewright.runtime.places import Rehearsal, choosing
from tilewright.runtime.progress import progress_bar
from tilewright.targets import TargetName, as_target

HEAD_SIZES = (64, 128)
WIDTHS = (2048, 4096)
_SOME_SMS = 132  # the kernels do not depend on it


def precompile(
    ops: str | Iterable[str],
    dtypes: Any = "bfloat16",
    *,
    target: TargetName | None = None,
    head_sizes: Sequence[int] = HEAD_SIZES,
    widths: Sequence[int] = WIDTHS,
    gradients: bool = False,
    progress: bool = True,
) -> int:
    """Builds the kernels that these ops need for any number of tokens, on all cores, and says how many were new.

    `dtypes` is a type or a list of them. Given a `target`, it needs no GPU. `head_sizes` are those of attention, rotary
    and linear attention; `widths` those of the norms, softmax and quantize. `gradients` adds the backward passes.
    """
    known: dict[str, Calls] = by_op("rehearsal", "REHEARSALS")
    names = [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name not in known]:
        raise InvalidValueError(f"There is no op {unknown[0]!r}.", f"The ops are: {', '.join(known)}.")
    for name, sizes in (("head_sizes", head_sizes), ("widths", widths)):
        if not (isinstance(sizes, Sequence) and sizes and all(isinstance(n, Integral) and int(n) > 0 for n in sizes)):
            raise InvalidValueError(f"{name} is a list of whole numbers above 0, not {sizes!r}.")
    if gradients and not importlib.util.find_spec("torch"):
        raise InvalidValueError("The ops have gradients only through torch, which is not installed.")
    types = [as_dtype(each) for each in (dtypes if isinstance(dtypes, list | tuple) else [dtypes])]
    if os.environ.get("TILEWRIGHT_DUMP"):
        raise InvalidValueError("With TILEWRIGHT_DUMP set, no kernel is stored for a later process.")
    rehearsal = Rehearsal(_device_for(target))
    _check_cache_is_writable()
    with progress_bar(progress) as bar:
        with choosing(rehearsal):
            for name in bar.track(names, description="planning"):
                for usage in (
                    Usage(dtype, head_sizes, widths, trains) for dtype in types for trains in {False, gradients}
                ):
                    _rehearse(known[name], usage)
        task = bar.add_task("compiling", total=len(rehearsal.builds))
        background.run_all(rehearsal.builds, lambda ended: bar.update(task, completed=ended))
    for path, build in rehearsal.builds.items():
        if not path.exists():
            build()  # for its error or its warning
    return len(rehearsal.builds)


def _device_for(target: TargetName | None) -> driver.Device:
    if target is not None:
        wanted = as_target(target)
        nvrtc.check_supported(wanted.capability)
        return driver.Device(0, wanted.name, wanted.capability, _SOME_SMS, wanted.shared_bytes, None)
    try:
        device = driver.device(0)
    except CudaError as error:
        raise CudaError("There is no GPU here to build for.", "Name its target, such as sm_90.") from error
    nvrtc.check_suits(device)
    return device


def _check_cache_is_writable() -> None:
    try:
        cache.directory().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.directory()).close()
    except OSError as error:
        hint = "Set TILEWRIGHT_CACHE_DIR to a folder that can be."
        raise FileError(f"The cache, {cache.directory()}, cannot be written: {error.strerror}.", hint) from error


def _rehearse(calls: Calls, usage: Usage) -> None:
    torch: Any = usage.trains and importlib.import_module("torch")
    with torch.inference_mode(False) if usage.trains else nullcontext():  # which also turns gradients on
        for results in calls(usage):
            learnt = [
                x for x in (results if isinstance(results, tuple) else [results]) if usage.trains and x.requires_grad
            ]
            if learnt:
                torch.autograd.backward(learnt, [torch.empty_like(x) for x in learnt])
