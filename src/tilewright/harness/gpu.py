"""Finding the GPU, and the torch that holds its tensors, for the commands that run on one."""

import importlib
import os
from typing import Any

from tilewright.cuda import driver, nvrtc
from tilewright.errors import CudaError
from tilewright.targets import Feature, Target, nearest_target

INSTALL_TORCH = "pip install torch"


def first_gpu(hint: str) -> driver.Device:
    """`hint` says what the command can do without one."""
    try:
        return driver.device(0)
    except CudaError as error:
        raise CudaError(error.args[0], hint) from None


def torch_with_gpu() -> Any:
    """Raises an error that names the first thing missing. From here on no stand-in runs, to be checked or timed."""
    os.environ["TILEWRIGHT_BUILD_JOBS"] = "0"
    nvrtc.check_suits(driver.device(0))
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise CudaError("torch, which holds the GPU's tensors, is not installed.", f"Run: {INSTALL_TORCH}") from None
    if not torch.cuda.is_available():
        raise CudaError(f"torch {torch.__version__} cannot use the GPU.", "Install a CUDA build that suits the driver.")
    return torch


def native_target(torch: Any) -> Target:
    return nearest_target(driver.device(torch.cuda.current_device()).capability)


def sixteen_bit_type(torch: Any) -> str:
    return "bfloat16" if native_target(torch).has(Feature.BF16) else "float16"


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_first_rank() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"
