"""What torch's settings ask of a product."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def _device_type(x: Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"  # autocast refuses to be asked about "meta"


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled(_device_type(x))


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(_device_type(x), enabled=False) if is_autocast(x) else nullcontext()


def product_type(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(_device_type(x)) if is_autocast(x) else x.dtype


def wants_tf32(x: Tensor) -> bool:
    """The fused ops would multiply such a tensor exactly, and take several times as long as torch."""
    return product_type(x) == torch.float32 and _allows_tf32()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
