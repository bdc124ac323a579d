"""What a report's cases run on: the GPU at hand, or the simulator in its place."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import tilewright as tw
from tilewright.errors import MissingPackageError
from tilewright.harness.gpu import INSTALL_TORCH
from tilewright.targets import Feature, as_target

Size = TypeVar("Size")
_GPU_RUNS = 3  # a race need not show the first time


def import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise MissingPackageError("The report needs torch, which is not installed.", f"Run: {INSTALL_TORCH}") from None


@dataclass(frozen=True)
class Subject:
    """Inputs and right answers are made on the CPU, so a case does not rest on torch's GPU kernels."""

    target: str
    is_simulated: bool

    def size(self, on_gpu: Size, simulated: Size) -> Size:
        return simulated if self.is_simulated else on_gpu

    def sixteen_bit_dtype(self, prefers_bfloat16: bool = True) -> Any:
        torch = import_torch()
        return torch.bfloat16 if prefers_bfloat16 and as_target(self.target).has(Feature.BF16) else torch.float16

    def runs(self, function: Callable[..., Sequence[Any]], *tensors: Any) -> Iterator[list[Any]]:
        """The results of each of a few calls with these CPU tensors, back on the CPU."""
        moved = [_moved(tensor, self.size("cuda", "cpu")) for tensor in tensors]
        for _ in range(self.size(_GPU_RUNS, 1)):
            with tw.simulate(self.target) if self.is_simulated else nullcontext():
                results = function(*moved)
            yield [result.detach().cpu() for result in results]


def _moved(tensor: Any, device: str) -> Any:
    """With its strides and its offset, which `to` alone would lose."""
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return whole.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
