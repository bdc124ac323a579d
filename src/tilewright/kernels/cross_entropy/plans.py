"""The launches of the loss: once for the labels, then for each chunk of tokens, and once to add the losses up."""

from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.kernels.common.repacking import fill, padded_scratch, repacked
from tilewright.kernels.cross_entropy import configs, kernels
from tilewright.kernels.cross_entropy.epilogues import (
    AddingEpilogue,
    Addition,
    Exponentials,
    Labels,
    Softmax,
    SoftmaxEpilogue,
    TileSums,
    gain_bits,
)
from tilewright.kernels.gemm.epilogues import scaled
from tilewright.kernels.gemm.long_epilogues import config_for, launch_gemm, only_sizes
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec

OF_TOKENS = "columns", "label_logits", "losses"


class Settings(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    z_loss: float


def sums_specs(x: View, weight: View, wanted: tuple[str, ...]) -> dict[str, TensorSpec]:
    """The gradients before the loss's own is known. float16 needs that first, since it carries the loss scale."""
    (vocabulary, hidden), is_bfloat16 = weight.shape, x.dtype is dtypes.bfloat16
    specs = {"d_x": TensorSpec(x.shape, x.dtype if is_bfloat16 else dtypes.float32)} if "x" in wanted else {}
    if "weight" in wanted:
        last = configs.rows_rounded_early(vocabulary) if is_bfloat16 else 0
        specs["first_rows"] = TensorSpec((vocabulary - last, hidden), dtypes.float32)
        specs["last_rows"] = TensorSpec((last, hidden), dtypes.float32)
    return specs


def _rows(matrix: View, start: int, stop: int) -> View:
    return views.narrowed(matrix, 0, start, stop - start)


def _as_column(vector: View) -> View:
    return views.element_by_element(views.with_axis(vector, 1))


def _as_vector(one: Any) -> Any:
    """A tensor with one element, or a number."""
    return views.element_by_element(replace(one, shape=(1,), strides=(1,))) if isinstance(one, View) else one


def _scales(given: View) -> kernels.Scales:
    return kernels.Scales._make(_as_vector(_rows(given, i, i + 1)) for i in range(len(kernels.Scales._fields)))


def plan_start(plan: Plan, given: dict[str, Any], settings: Settings, wanted: tuple[str, ...]) -> None:
    """Gives `OF_TOKENS`, the scales, and room for the sums. With none wanted no logit is stored, so it does it all."""
    x, weight, tokens = given["x"], given["weight"], given["x"].shape[:1]
    columns, logits, losses = (plan.result(tokens, each) for each in (dtypes.int32, dtypes.float32, dtypes.float32))
    scales = _scales(plan.result((len(kernels.Scales._fields),), dtypes.float32))
    sums = [plan.result(*spec) for spec in sums_specs(x, weight, wanted).values()]
    if tokens[0]:
        of_labels = views.element_by_element(given["labels"]), settings.ignore_index, settings.softcap
        plan.launch(kernels.find_label_logits, x, weight, *of_labels, Labels._make(map(_as_column, (columns, logits))))
    else:
        for each in sums:
            fill(plan, each)
    divisor = given["num_items_in_batch"]
    divisor = 1.0 if divisor is None and settings.reduction != "mean" else _as_vector(divisor)
    weights = given["weights"] and views.element_by_element(given["weights"])
    arguments = views.element_by_element(columns), weights, divisor, scales
    plan.launch(kernels.find_scales, *arguments, bits=gain_bits(x.dtype))
    if tokens[0] and not wanted:
        plan_chunk(plan, given | dict(zip(OF_TOKENS, (columns, logits, losses), strict=True)), settings, 0, tokens[0])


def plan_chunk(plan: Plan, given: dict[str, Any], constants: tuple[Any, ...], start: int, stop: int) -> None:
    settings, tokens, (vocabulary, hidden) = Settings(*constants), stop - start, given["weight"].shape
    x, weight = repacked(plan, _rows(given["x"], start, stop), True), repacked(plan, given["weight"], False)
    columns, label_logits, losses = (_as_column(_rows(given[name], start, stop)) for name in OF_TOKENS)
    labels, smooths = Labels._make((columns, label_logits)), settings.label_smoothing != 0
    config = config_for(plan.place.target, x.dtype, configs.SMOOTHED_LOGITS_TILE if smooths else configs.LOGITS_TILE)
    tiles, has_gradients = cdiv(vocabulary, config.n), "d_x" in given or "first_rows" in given

    def of_tokens(count: int = 1) -> View:
        return views.element_by_element(plan.scratch((tokens, count), dtypes.float32, order=(1, 0)))

    def of_logits() -> View:
        return padded_scratch(plan, (tokens, tiles * config.n), x.dtype)

    sums, kept = TileSums._make((of_tokens(tiles), of_tokens(tiles), of_tokens(tiles) if smooths else None)), None
    if has_gradients:
        kept = Exponentials._make((of_logits(), of_logits() if smooths and settings.softcap is not None else None))
    logits, inputs = only_sizes(plan, tokens, vocabulary), Softmax._make((labels, sums, kept, settings.softcap))
    launch_gemm(plan, config, x, views.transposed(weight), logits, inputs, SoftmaxEpilogue(config.part, x.dtype))
    rows = kernels.Rows._make(of_tokens() for _ in kernels.Rows._fields) if kept else None
    terms = kernels.Terms._make((settings.label_smoothing, settings.z_loss, settings.softcap))
    plan.launch(kernels.find_losses, labels, sums, vocabulary, terms, losses, rows)
    if not kept or not hidden:
        return
    scales, factors = _scales(given["scales"]), of_tokens()
    scaled_x = padded_scratch(plan, (tokens, hidden), x.dtype) if "first_rows" in given else None
    plan.launch(
        kernels.prepare_products,
        *(x, labels, rows, sums.references, Exponentials._make(_in_tiles(each, config.n) for each in kept)),
        settings.label_smoothing / vocabulary if smooths else None,
        given["weights"] and views.element_by_element(_rows(given["weights"], start, stop)),
        *(scales.heaviest, factors, scaled_x),
        width=config.n,
    )
    d_logits: Any = kept.values
    d_logits = views.columns(d_logits, 0, vocabulary)
    if "d_x" in given:
        epilogues: Any = [(scaled, (factors, scales.of_products))]
        plan_product(plan, Product.with_epilogues(d_logits, weight, _rows(given["d_x"], start, stop), epilogues))
    if scaled_x:
        bands, addition = (given["first_rows"], given["last_rows"]), (scales.of_products, int(start == 0))
        _add_to_weight_sums(plan, views.transposed(d_logits), scaled_x, bands, Addition._make(addition))


def _in_tiles(matrix: Any, width: int) -> Any:
    return matrix and views.split(matrix, 1, width)


def _add_to_weight_sums(plan: Plan, d_logits: View, x: View, bands: tuple[View, ...], addition: Addition) -> None:
    config, start = config_for(plan.place.target, x.dtype, configs.WEIGHT_GRADIENT_TILE), 0
    for band in bands:
        if band.shape[0]:
            own = _rows(d_logits, start, start + band.shape[0])
            launch_gemm(plan, config, own, x, band, addition, AddingEpilogue(config.part))
        start += band.shape[0]


def plan_total(plan: Plan, given: dict[str, Any]) -> None:
    losses, out = views.element_by_element(given["losses"]), _as_vector(plan.result((), dtypes.float32))
    plan.launch(kernels.add_losses, losses, _scales(given["scales"]).divisor, out)


def plan_scaled(plan: Plan, given: dict[str, Any], dtype: DType) -> None:
    """One matrix of the others' rows, times `factor` if there is one."""
    bands, start = [each for name, each in given.items() if name != "factor"], 0
    out = plan.result((sum(band.shape[0] for band in bands), bands[0].shape[1]), dtype)
    for band in bands:
        if 0 not in band.shape:
            plan.launch(kernels.scale_into, band, _as_vector(given["factor"]), _rows(out, start, start + band.shape[0]))
        start += band.shape[0]
