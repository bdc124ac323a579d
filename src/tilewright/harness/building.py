"""Compiling the kernel that an op would launch on large operands, with no GPU."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.cuda.nvrtc import Binary, compile_program
from tilewright.dtypes import DType
from tilewright.runtime import arrays
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.places import place_for
from tilewright.runtime.planning.plans import Plan

SIDE = 8192  # the arrays are never touched, so they take no memory


class Build(NamedTuple):
    for_type: Callable[[DType], Binary]
    usual_type: str = "bf16"
    formats: Mapping[str, Callable[[], Binary]] = {}  # what --dtype may name besides a type


class _Compilation(Plan):
    binary: Binary | None = None
    wanted: Kernel | None = None

    def launch(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> None:
        if not self.binary and self.wanted in (None, kernel):
            self.binary = compile_program(self.program(kernel, *arguments, **keywords), self.place.target.capability)


def compiled(
    planner: Callable[..., None], given: dict[str, Any], *constants: Any, wanted: Kernel | None = None
) -> Binary:
    """The first kernel that the planner launches, or else the `wanted` one."""
    tensors = {name: arrays.describe(array, name).tensor for name, array in given.items() if array is not None}
    plan = _Compilation(place_for({}), tensors)
    plan.wanted = wanted
    planner(plan, given | plan.views, *constants)
    assert plan.binary
    return plan.binary


def matrix(dtype: DType, columns: int = SIDE, batch: tuple[int, ...] = ()) -> np.ndarray[Any, Any]:
    return np.empty((*batch, SIDE, columns), dtype.numpy)
