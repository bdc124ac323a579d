"""Launches the GEMM with an epilogue of another family's, whose time the cost model does not know."""

from functools import cache
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.gemm.configs import Arithmetic, Config, Tile, configs_for
from tilewright.kernels.gemm.kernel import gemm
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.targets import Feature, Target

_MOST_SUMS = 128 * 128  # of a block without ping-pong, to leave the epilogue its registers


def ping_pong(m: int, n: int, cluster: tuple[int, int], *, transposed: bool = False) -> Tile:
    """Two warpgroups take turns, so that each one's epilogue runs under the other's MMAs."""
    return Tile(m, n, 128, (1, 4) if transposed else (4, 1), 1.0, cluster, transposed=transposed, ping_pong=True)


@cache
def config_for(target: Target, dtype: DType, with_wgmma: Tile) -> Config:
    if target.has(Feature.WGMMA) and dtype.size == 2:
        return with_wgmma.on(target, dtype, Arithmetic.PLAIN)
    return next(each for each in configs_for(target, dtype) if each.m * each.n <= _MOST_SUMS)


def launch_gemm(plan: Plan, config: Config, a: Any, b: Any, c: Any, inputs: Any, epilogue: Any) -> None:
    """The operands are aligned. `c` gives the grid of tiles, and what is stored is up to the epilogue."""
    plan.launch(gemm, a, b, c, inputs, epilogue=epilogue, **config.keywords())


def only_sizes(plan: Plan, m: int, n: int) -> View:
    """Stands for the `c` of a product that is never stored as it is."""
    return views.element_by_element(plan.scratch((1, 1), dtypes.float32).broadcast_to((m, n)))
