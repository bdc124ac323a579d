"""The launches of a product with packed weights, and of its input's gradient."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from tilewright import dtypes
from tilewright.cuda.driver import Device
from tilewright.kernels.common.repacking import fill, padded_scratch, repacked, with_merged
from tilewright.kernels.gemm.epilogues import Epilogue, Inputs, multiply
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.kernels.gemm.split_k import Work, add_partial_sums
from tilewright.kernels.quantized_gemm.activations import narrow_rows, permute_columns
from tilewright.kernels.quantized_gemm.configs import Config
from tilewright.kernels.quantized_gemm.costs import Choice, Launch, Model, pick
from tilewright.kernels.quantized_gemm.dequantize import dequantize_columns
from tilewright.kernels.quantized_gemm.kernel import SCHEDULE, quantized_gemm, scaled
from tilewright.kernels.quantized_gemm.main_loop import SPLIT_UNIT
from tilewright.kernels.quantized_gemm.packed_views import PackedViews
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated, larger
from tilewright.targets import Feature

_MOST_WIDENED_BYTES = 64 * 2**20
_model = lru_cache(256)(Model)


@dataclass(frozen=True)
class QuantizedProduct:
    x: View
    weights: PackedViews
    bias: View | None  # [1, n]
    out: View
    over_gains: View | None = None  # [m, 1], if the rows of `x` have factors of their own besides

    def columns(self, start: int, stop: int) -> "QuantizedProduct":
        bias, out = self.bias and views.columns(self.bias, start, stop), views.columns(self.out, start, stop)
        return replace(self, weights=self.weights.rows(start, stop), bias=bias, out=out)


def as_matrix(plan: Plan, x: View) -> View:
    """With all its leading axes as one."""
    return views.with_axis(x, 0) if len(x.shape) == 1 else with_merged(plan, x, range(len(x.shape) - 1))


def _model_of(plan: Plan, product: QuantizedProduct) -> Model:
    target, machine, form = plan.place.target, plan.place.machine, product.weights.description.encoding.format
    memory_rate = machine.memory_rate if isinstance(machine, Device) else None
    return _model(target, plan.place.sms, memory_rate, form)


def plan_quantized_product(plan: Plan, product: QuantizedProduct, is_invariant: bool) -> None:
    (m, n), k = product.out.shape, product.x.shape[1]
    if k == 0:
        return fill(plan, product.out, product.bias and product.bias.broadcast_to((m, n)))
    product = with_fast_activations(plan, product)
    model, launch = _model_of(plan, product), partial(launch_choice, plan, product)
    choice = calculated(pick, model, m, n, k, is_invariant)
    if plan.place.rehearsal:
        plan.expect(*(partial(launch_tiles, plan, product, each) for each in model.launches))
    return plan.prefer(partial(launch, choice), partial(launch, choice, stand_in=model.configs[0]))


def with_fast_activations(plan: Plan, product: QuantizedProduct) -> QuantizedProduct:
    x, weights = product.x, product.weights
    if weights.order:
        plan.launch(permute_columns, x, weights.order, x := padded_scratch(plan, x.shape, x.dtype))
    if x.dtype is dtypes.float16 or not _has_only_float16(plan):
        return replace(product, x=repacked(plan, x, needs_rows=True))
    narrow, over_gains = _narrowed(plan, x, weights)
    return replace(product, x=narrow, over_gains=over_gains)


def _has_only_float16(plan: Plan) -> bool:
    return plan.place.target.has(Feature.MMA_VOLTA) and not plan.place.target.has(Feature.BF16)


def _narrowed(plan: Plan, x: View, weights: PackedViews, of_columns: View | None = None) -> tuple[View, View]:
    """With a factor for each row of its product with the widened weights."""
    narrow, over_gains = padded_scratch(plan, x.shape, dtypes.float16), plan.scratch((x.shape[0], 1), dtypes.float32)
    plan.launch(narrow_rows, x, narrow, over_gains, 1 / weights.description.encoding.gain(narrow.dtype), of_columns)
    return narrow, views.element_by_element(over_gains)


def launch_choice(plan: Plan, product: QuantizedProduct, choice: Choice, stand_in: Config | None = None) -> None:
    """A `stand_in` is one configuration that gives the same bits, whatever the choice."""
    parts = [(product.columns(0, choice.first_rows), Launch(choice.first))] if choice.first else []
    rest = product.columns(choice.first_rows, product.out.shape[1]) if choice.first else product
    for part, launch in (*parts, (rest, Launch(*choice[2:]))):
        launch_tiles(plan, part, Launch(stand_in, launch.splits * launch.config.splits, True) if stand_in else launch)


def scaling(product: QuantizedProduct) -> tuple[Epilogue, Inputs]:
    """What turns the main loop's sums into the result."""
    over_gain = product.over_gains or 1 / product.weights.description.encoding.gain(product.x.dtype)
    inputs = product.weights.product_factors, over_gain, *[product.bias] * bool(product.bias)
    varies = (False, True), (bool(product.over_gains), False), (False, True)
    return Epilogue(((scaled, len(inputs)),), varies[: len(inputs)]), inputs


def launch_tiles(plan: Plan, product: QuantizedProduct, launch: Launch) -> None:
    (config, splits, is_serial), x, weights, out = launch, product.x, product.weights, product.out
    encoding, group = weights.description.encoding, config.group
    epilogue, inputs = scaling(product)
    groups = cdiv(out.shape[0], group[0]) * cdiv(out.shape[1], group[1])
    through_memory = not is_serial and splits > 1
    sums = plan.scratch((groups, splits * group[0], group[1]), dtypes.float32) if through_memory else None
    work = Work._make((0, groups, splits if through_memory else 1, sums, None))
    plan.launch(
        quantized_gemm,
        *(x, weights.streamed, out, inputs, work, splits if is_serial else None),
        epilogue=replace(epilogue, part=config.part),
        **config.keywords(plan.place.target, encoding, weights.group_bytes),
    )
    if through_memory:
        plan.launch(add_partial_sums, out, inputs, work, group=group, schedule=SCHEDULE, epilogue=epilogue)


def plan_dequantized(plan: Plan, weights: PackedViews, out: View, first: int = 0, *, is_scaled: bool = True) -> None:
    """The columns from `first` on, in their packed order."""
    encoding = weights.description.encoding
    plan.launch(
        dequantize_columns,
        weights.streamed,
        weights.product_factors if is_scaled else None,
        out,
        first,
        encoding=encoding,
    )


def plan_input_gradient(plan: Plan, gradient: View, weights: PackedViews, out: View, is_invariant: bool) -> None:
    """`gradient @ weights`. The packed order runs along the other axis, so a few columns at a time are widened."""
    n, k = gradient.shape[1], out.shape[1]
    if n == 0:
        return fill(plan, out)
    in_order = padded_scratch(plan, out.shape, out.dtype) if weights.order else out
    epilogues: list[Any] = []
    if gradient.dtype is dtypes.float16 or _has_only_float16(plan):  # the weights themselves need not fit float16
        gradient, over_gains = _narrowed(plan, gradient, weights, weights.product_factors)
        epilogues.append((multiply, (over_gains,)))
    gradient = repacked(plan, gradient, needs_rows=False)
    most = larger(_MOST_WIDENED_BYTES // (n * out.dtype.size * SPLIT_UNIT), 1) * SPLIT_UNIT
    count = int(cdiv(k, most))
    each = cdiv(k, count * SPLIT_UNIT) * SPLIT_UNIT
    widened = padded_scratch(plan, (n, each if count > 1 else k), gradient.dtype)
    for first in (number * each for number in range(count)):
        part = views.columns(in_order, first, first + each)
        columns = views.columns(widened, 0, part.shape[1])
        plan_dequantized(plan, weights, columns, first, is_scaled=not epilogues)
        plan_product(plan, Product.with_epilogues(gradient, columns, part, epilogues, batch_invariant=is_invariant))
    if weights.order:
        plan.launch(permute_columns, in_order, weights.order, out, undoes=True)
    return None
