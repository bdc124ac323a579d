"""The checks, tile sizes and launches of the products that span ranks."""

from functools import cache
from math import gcd, prod
from typing import Any

from tilewright.distributed.calls import ACCESSES_IN_FLIGHT, Call, described, senders_for, slab
from tilewright.distributed.groups import Group
from tilewright.distributed.kernels.gemm import gather_and_multiply, multiply_and_reduce
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.common.repacking import fill, repacked, with_merged
from tilewright.kernels.gemm.configs import Arithmetic, Config, configs_for, peak_rate
from tilewright.kernels.gemm.costs import Gpu, Model, pick
from tilewright.kernels.gemm.epilogues import Epilogue
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.gemm.tunings import built_in
from tilewright.kernels.rows.plans import check_floats
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan
from tilewright.symbols import calculated
from tilewright.targets import Feature, Target

GATHER, SCATTER, REDUCE = "all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"


def checked_result(name: str, given: dict[str, Any], ranks: int) -> tuple[int, ...]:
    a, b = given.values()
    check_floats(name, a=a, b=b)
    if a.dtype is not b.dtype:
        raise InvalidTypeError(f"{name} takes two operands of one type, not {a.dtype} and {b.dtype}.")
    if len(a.shape) < 2 or len(b.shape) != 2 or a.shape[-1] != b.shape[0]:
        raise InvalidValueError(f"{name} multiplies [rows, ..., k] by [k, n], not {a.shape} by {b.shape}.")
    if name == SCATTER and a.shape[0] % ranks:
        raise InvalidValueError(f"{name} cannot cut the {a.shape[0]} rows of `a` into equal parts for {ranks} ranks.")
    rows = a.shape[0] * ranks if name == GATHER else a.shape[0] // ranks if name == SCATTER else a.shape[0]
    return rows, *a.shape[1:-1], b.shape[1]


@cache
def _model(target: Target, sms: int, dtype: DType, configs: tuple[Config, ...]) -> Model:
    """The ranks must agree. So it has no GPU's own tuning, and only tiles that suit any order in memory."""

    def suits(config: Config) -> bool:
        in_lines = config.loads_whole_lines((False, False))
        has_registers = prod(config.split) <= 8 and (config.blocks_per_sm == 1 or not target.has(Feature.WGMMA))
        return in_lines and has_registers and config.blocks == 1 and not config.needs_aligned_operands

    # These kernels have no ping-pong, and give such a tile to one warpgroup.
    tiles = [each for each in (config._replace(ping_pong=False) for config in configs) if suits(each)]
    return Model(Gpu(target, sms, None, built_in()), tuple(tiles), (), dtype, dtype)


def plan_product(plan: Plan, given: dict[str, Any], group: Group, name: str) -> None:
    (a, b), ranks, target = given.values(), group.size, plan.place.target
    out = plan.result(checked_result(name, given, ranks), a.dtype)
    call = Call(plan, group, described(name, given))
    if 0 in out.shape:
        return call.meet()
    c = with_merged(plan, out, range(len(out.shape) - 1))
    if 0 in a.shape:
        fill(plan, c)
        return call.meet()
    a, dtype, (k, n) = with_merged(plan, a, range(len(a.shape) - 1)), a.dtype, b.shape
    parts, m = (1, c.shape[0]) if name == REDUCE else (ranks, min(a.shape[0], c.shape[0]))
    model = _model(target, plan.place.sms, dtype, configs_for(target, dtype))
    (config, tiles, *_), b = calculated(pick, model, parts, m, n, k, 0, 0), repacked(plan, b, False)
    warps, rate = prod(config.split), peak_rate(target, dtype, Arithmetic.PLAIN)
    keywords = {
        "loop": MainLoop(config.m, config.n, config.k, config.stages, config.split, config.transposed),
        "epilogue": Epilogue(part=config.part),
        "warps": warps,
        "blocks_per_sm": config.blocks_per_sm,
    }
    if name == GATHER:
        (outbox,) = call.room(((ranks, m, k), dtype), multicast=True)
        assert outbox.peers
        sent = m * k * dtype.size * (ranks if outbox.peers.multicast is None else 1)
        keywords["senders"] = senders_for(sent, ranks * m * n * k / rate, group.sms) * config.blocks_per_sm
        keywords["slab"] = slab(min(k, 512), dtype, warps, ACCESSES_IN_FLIGHT, gcd(config.m, 256))
        by_rank = views.split(c, 0, m)
        return plan.launch(gather_and_multiply, call.signals, call.key, a, outbox, outbox, b, by_rank, **keywords)
    layout = (ranks, cdiv(tiles, ranks), config.m, config.n), dtype
    shares, results = call.room(layout, layout, multicast=True) if name == REDUCE else (*call.room(layout), None)
    assert shares and shares.peers
    accesses = max(ACCESSES_IN_FLIGHT // (power_of_two(ranks) if shares.peers.multicast is None else 1), 1)
    keywords["slab"] = slab(gcd(config.n, 256), dtype, warps, accesses, gcd(config.m, 256))
    keywords["grid"] = cdiv(tiles, cdiv(tiles, group.sms * config.blocks_per_sm))
    a = repacked(plan, a, False)
    tensors = a if name == REDUCE else views.split(a, 0, m), b, shares, results, c
    return plan.launch(multiply_and_reduce, call.signals, call.key, *tensors, **keywords)
