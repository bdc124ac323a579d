"""The launches of a matrix product: repack what tensor cores cannot read, multiply, and add up split-K's sums."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.cuda.driver import Device
from tilewright.dtypes import DType
from tilewright.kernels.common.repacking import LINE_BYTES, padded_scratch, repacked
from tilewright.kernels.gemm.configs import Arithmetic, Config, configs_for, stand_in_config
from tilewright.kernels.gemm.costs import Choice, Gpu, Model, example_choices, pick
from tilewright.kernels.gemm.epilogues import ElementwiseFunction, Epilogue, Inputs, TriangleEpilogue
from tilewright.kernels.gemm.kernel import gemm
from tilewright.kernels.gemm.main_loop import MainLoop
from tilewright.kernels.gemm.schedule_checks import check_schedule
from tilewright.kernels.gemm.split_k import Work, add_partial_sums
from tilewright.kernels.gemm.split_precision import CUT_TILE, PIECES, SplitStep, choose_product, cut_in_pieces
from tilewright.kernels.gemm.stand_in import Summation, stand_in
from tilewright.kernels.gemm.steps import MicroscaledStep, PromotedStep, Step
from tilewright.kernels.gemm.tile_scheduler import Schedule, in_bands, in_bands_of_columns, lower_triangle
from tilewright.kernels.gemm.tunings import built_in, tuning_for
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime import arrays
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated, larger
from tilewright.targets import Feature

_WORTH_REPACKING = 2**24  # multiply-adds; below it, another launch costs more than slow loads do
# Below these, cutting the operands in pieces takes longer than it saves, and the FMAs' own error is the smaller.
_LEAST_SPLIT_SIDE, _LEAST_SPLIT_DEPTH = 128, 256
_MOST_SUMS = 192  # in a thread's registers, in both accumulators together


@dataclass(frozen=True)
class Product:
    """Matrices over the same batch axes. Each of `inputs` is a number, or a view of `c`'s shape."""

    a: View
    b: View
    c: View
    inputs: tuple[Any, ...] = ()
    scales: tuple[View, ...] = ()
    schedule: Schedule = Schedule()
    step: Step = Step()
    epilogue: Epilogue = Epilogue()
    is_wanted: View | None = None  # as in `Work`
    batch_invariant: bool = False  # whether every element must be summed in one order, whatever the sizes of `c`

    @classmethod
    def with_epilogues(
        cls, a: View, b: View, c: View, epilogues: list[tuple[ElementwiseFunction, tuple[Any, ...]]], **others: Any
    ) -> Product:
        """Broadcasts the operands' batches, and each epilogue's inputs against `c`."""
        a, b = (x.broadcast_to((*c.shape[:-2], *x.shape[-2:])) for x in (a, b))
        inputs = [x.broadcast_to(c.shape) if isinstance(x, View) else x for _, given in epilogues for x in given]
        epilogue = Epilogue(tuple((function, len(given)) for function, given in epilogues))
        return cls(a, b, c, tuple(inputs), epilogue=epilogue, **others)


def plan_product(plan: Plan, product: Product, *, may_split: bool = False) -> None:
    """With `may_split`, float32 goes to the tensor cores in pieces, where that is faster."""
    if 0 in product.c.shape:
        return
    product, (m, n) = _with_few_batch_axes(product), product.c.shape[-2:]
    is_large = min(m, n) >= _LEAST_SPLIT_SIDE and product.a.shape[-1] >= _LEAST_SPLIT_DEPTH
    may_split = may_split and not product.batch_invariant  # one row's range decides for all whether pieces will do
    if may_split and is_large and product.a.dtype is dtypes.float32 and plan.place.target.has(Feature.BF16):
        for each in _in_pieces_or_not(plan, product):
            _plan_tiles(plan, each)
    else:
        _plan_tiles(plan, _with_fast_operands(plan, product))


def _in_pieces_or_not(plan: Plan, product: Product) -> tuple[Product, Product]:
    a, b = product.a, views.transposed(product.b)
    of_a, exponents_a = _pieces(plan, a)
    of_b, exponents_b = (of_a, exponents_a) if b == a else _pieces(plan, b)
    chosen = plan.scratch((2,), dtypes.int32)
    plan.launch(choose_product, exponents_a, exponents_b, a.shape[-1], chosen)
    first, second = (replace(chosen, address=chosen.address + 4 * i, shape=(1,)) for i in range(2))
    of_b, epilogue = [views.transposed(piece) for piece in of_b], product.epilogue
    epilogue = replace(epilogue, sums_alike=False) if isinstance(epilogue, TriangleEpilogue) else epilogue
    operands: dict[str, Any] = {"a": of_a[0], "b": of_b[0], "scales": (*of_a[1:], *of_b[1:])}
    split = replace(product, **operands, step=SplitStep(), epilogue=epilogue, is_wanted=first)
    return split, replace(product, is_wanted=second)


def _pieces(plan: Plan, operand: View) -> tuple[list[View], View]:
    """Contiguous along the same axis as the operand. Also gives each tile's range of exponents."""
    if arrays.type_of(operand).unit_axis == len(operand.shape) - 2:
        pieces, exponents = _pieces(plan, views.transposed(operand))
        return [views.transposed(piece) for piece in pieces], exponents
    distinct = views.without_repeats(operand, range(len(operand.shape) - 2))
    pieces = [padded_scratch(plan, distinct.shape, dtypes.bfloat16) for _ in range(PIECES)]
    tiles = prod(distinct.shape[:-2]) * prod(map(cdiv, distinct.shape[-2:], CUT_TILE))
    plan.launch(cut_in_pieces, distinct, tuple(pieces), exponents := plan.scratch((2, tiles), dtypes.int32))
    return [piece.broadcast_to(operand.shape) for piece in pieces], exponents


def _plan_tiles(plan: Plan, product: Product) -> None:
    (*batch, m, n), size = product.c.shape, product.a.dtype.size
    pitches = (larger(*x.strides[-2:]) * size % LINE_BYTES for x in (product.a, product.b))
    model, launch = model_of(plan, product), partial(launch_product, plan, product)
    choice = calculated(pick, model, prod(batch), m, n, product.a.shape[-1], *pitches)
    if plan.is_for_all_sizes:  # too many to build in the background of a process that may need one
        plan.expect(*(partial(launch, each) for each in example_choices(model)))
    if has_stand_in(product):
        plan.prefer(partial(launch, choice), partial(launch_stand_in, plan, product, choice))
    else:
        launch(choice)


class _Needs(NamedTuple):
    """What narrows a product's configurations down."""

    depth_is_contiguous: tuple[bool, bool]  # in each operand
    is_aligned: bool
    has_long_epilogue: bool
    is_triangle: bool
    is_batch_invariant: bool


def model_of(plan: Plan, product: Product) -> Model:
    a, b, (target, machine) = product.a, product.b, (plan.place.target, plan.place.machine)
    needs = _Needs(
        (a.strides[-1] == 1, b.strides[-2] == 1),
        arrays.type_of(a).aligned and arrays.type_of(b).aligned,
        _has_long_epilogue(product),
        isinstance(product.epilogue, TriangleEpilogue),
        product.batch_invariant,
    )
    if isinstance(machine, Device):
        gpu = Gpu(target, machine.sms, machine.memory_rate, tuning_for(machine, target))
    else:
        gpu = Gpu(target, plan.place.sms, None, built_in())
    return _model(gpu, a.dtype, product.c.dtype, _arithmetic(product), needs, product.schedule.count)


@lru_cache(256)
def _model(gpu: Gpu, operand: DType, result: DType, arithmetic: Arithmetic, needs: _Needs, count: Any) -> Model:
    configs = tails = tuple(
        each for each in configs_for(gpu.target, operand, arithmetic) if _suits(each, operand, needs)
    )
    if needs.is_triangle:
        configs = tuple(config for config in configs if _suits_a_triangle(config, configs[0]))
        tails = tuple(config for config in tails if not config.transposed)
    return Model(gpu, configs, tails, operand, result, arithmetic, count, splits_depth=not needs.is_batch_invariant)


def _arithmetic(product: Product) -> Arithmetic:
    step = product.step
    if isinstance(step, SplitStep):
        return Arithmetic.SPLIT
    if isinstance(step, MicroscaledStep):
        return Arithmetic.MICROSCALED
    if not isinstance(step, PromotedStep):
        return Arithmetic.TF32 if step.precision == "tf32" else Arithmetic.PLAIN
    if not product.scales:
        return Arithmetic.PROMOTED
    return Arithmetic.BLOCK_SCALED if step.scale_spans[1] > 1 else Arithmetic.COLUMN_SCALED


def _suits(config: Config, operand: DType, needs: _Needs) -> bool:
    if not config.loads_whole_lines(needs.depth_is_contiguous):
        return False
    if config.needs_aligned_operands and not needs.is_aligned:
        return False
    sums = config.m * config.n * Step().sum_type(operand).size // (4 * 32 * prod(config.split))
    return not needs.has_long_epilogue or sums <= _room(config, operand, needs)


def _suits_a_triangle(config: Config, first: Config) -> bool:
    """Its groups must be square. The oblong tiles are timed only in the usual order, where neighbours share more."""
    return config.group[0] == config.group[1] and (config.m == config.n or config is first)


def _has_long_epilogue(product: Product) -> bool:
    return (
        product.inputs[1] is not None
        if isinstance(product.epilogue, TriangleEpilogue)
        else bool(product.epilogue.functions)
    )


def _room(config: Config, operand: DType, needs: _Needs) -> int:
    """The registers that sums may take, beside an epilogue and its inputs."""
    if operand.size == 8:
        return 64
    if prod(config.split) > 8:
        return 64 if needs.is_triangle else 96
    return 160


def _with_few_batch_axes(product: Product) -> Product:
    """Merges those that the strides allow, and into the rows where one B serves them all."""
    for axis in reversed(range(len(product.c.shape) - 2)):
        a, b, c = product.a, product.b, product.c
        with_rows = [a, c, *(x for x in product.inputs if isinstance(x, View))]
        if c.shape[axis] * c.shape[axis + 1] > arrays.LONGEST_AXIS or not all(
            views.can_merge(x, axis) for x in with_rows
        ):
            continue
        if axis == len(c.shape) - 3 and b.strides[axis] == 0 and not isinstance(product.epilogue, TriangleEpilogue):
            b = views.without_axis(b, axis)
        elif axis < len(c.shape) - 3 and views.can_merge(b, axis):
            b = views.merged(b, axis)
        else:
            continue
        inputs = tuple(views.merged(x, axis) if isinstance(x, View) else x for x in product.inputs)
        product = replace(product, a=views.merged(a, axis), b=b, c=views.merged(c, axis), inputs=inputs)
    return product


def _with_fast_operands(plan: Plan, product: Product) -> Product:
    a, b, (m, n) = product.a, views.transposed(product.b), product.c.shape[-2:]
    # Tensor cores transpose only 16-bit elements as they read them.
    reads_shared = plan.place.target.has(Feature.WGMMA) or plan.place.target.has(Feature.TCGEN05)
    needs_rows = a.dtype.size == 1 or (product.step.precision == "tf32" and reads_shared)
    if product.batch_invariant and (a.dtype.size == 8 or product.step.precision == "tf32"):
        # The order in memory picks tf32's instruction, and the order of float64's terms, so it may not depend on m.
        fast_a, fast_b = repacked(plan, a, needs_rows=True), repacked(plan, b, needs_rows)
    elif prod(a.shape) * n < _WORTH_REPACKING:
        return product
    else:
        fast_a = repacked(plan, a, needs_rows) if n > 16 else a
        fast_b = fast_a if b == a else repacked(plan, b, needs_rows) if m > 16 else b
    return replace(product, a=fast_a, b=views.transposed(fast_b))


def step_for(config: Config, step: Step) -> Step:
    if not isinstance(step, PromotedStep):
        return step
    sums = config.m * config.n // (32 * prod(config.split))
    return replace(step, rows=config.m // 2 if 2 * sums > _MOST_SUMS else config.m)


def _epilogue_and_inputs(product: Product, config: Config) -> tuple[Epilogue, Inputs]:
    inputs = tuple(views.without_repeats(x, (-2, -1)) if isinstance(x, View) else x for x in product.inputs)
    if isinstance(product.epilogue, TriangleEpilogue):
        return replace(product.epilogue, side=config.group[0]), inputs
    varies = tuple((x.shape[-2] > 1, x.shape[-1] > 1) if isinstance(x, View) else (False, False) for x in inputs)
    return replace(product.epilogue, varies=varies), inputs


def launch_product(plan: Plan, product: Product, choice: Choice) -> None:
    (config, whole, tail, cut, splits), schedule = choice, product.schedule
    epilogue, inputs = _epilogue_and_inputs(product, config)

    def multiply(tiles: Config, schedule: Schedule, work: Work) -> None:
        how = {"step": step_for(tiles, product.step), "epilogue": replace(epilogue, part=tiles.part)}
        arguments = product.a, product.b, product.c, inputs, product.scales, work
        plan.launch(gemm, *arguments, schedule=schedule, **how, **tiles.keywords())

    if schedule.order not in (in_bands, lower_triangle):
        (m, n), (down, across) = product.c.shape[-2:], config.group
        check_schedule(schedule.order, cdiv(m, down), cdiv(n, across), plan.place.target)
    if config.goes_by_rows and schedule.order is in_bands and not (tail and whole):
        schedule = Schedule(in_bands_of_columns)
    if whole:
        multiply(config, schedule, Work._make((0, whole, 1, None, product.is_wanted)))
    if not tail:
        return
    finer = replace(schedule, finer=(config.group[0] // tail.group[0], config.group[1] // tail.group[1]))
    shape, sum_type = (cut, splits * tail.group[0], tail.group[1]), product.step.sum_type(product.a.dtype)
    partial_sums = plan.scratch(shape, sum_type) if splits > 1 else None
    work = Work._make((whole * prod(finer.finer), cut, splits, partial_sums, product.is_wanted))
    multiply(tail, finer, work)
    if splits > 1:
        plan.launch(add_partial_sums, product.c, inputs, work, group=tail.group, schedule=finer, epilogue=epilogue)


def has_stand_in(product: Product) -> bool:
    """For a plain product of any type, with any functions as its epilogue, in the usual order of tiles."""
    is_plain = type(product.step) is Step and type(product.epilogue) is Epilogue
    return is_plain and product.schedule == Schedule() and product.is_wanted is None


def launch_stand_in(plan: Plan, product: Product, choice: Choice) -> None:
    """Gives the same bits as `launch_product`, with one kernel whatever the choice."""
    assert has_stand_in(product)
    (config, whole, tail, cut, splits), (*batch, m, n) = choice, product.c.shape
    own = stand_in_config(plan.place.target, product.a.dtype, _arithmetic(product))
    first = Summation(config.splits, config.k // own.k)
    last = Summation(splits, tail.k // own.k) if tail else first
    if tail and whole:
        finer = config.group[0] // own.m, config.group[1] // own.n
        tiles = (whole + cut * prod(tail.group) // prod(config.group)) * prod(finer)
        counts = tiles, whole * prod(finer), finer
    else:
        counts = prod(batch) * cdiv(m, own.m) * cdiv(n, own.n), 0, (1, 1)
    epilogue, inputs = _epilogue_and_inputs(product, own)
    plan.launch(
        stand_in,
        *(product.a, product.b, product.c, inputs, *counts, first, last),
        loop=MainLoop(own.m, own.n, own.k, own.stages, own.split, step=product.step),
        epilogue=replace(epilogue, part=own.part),
        warps=prod(own.split),
        blocks_per_sm=own.blocks_per_sm,
    )
