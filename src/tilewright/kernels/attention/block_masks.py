"""`block_mask`: classifies a mask's blocks once, for both passes of any number of attentions."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from types import FunctionType
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.errors import InvalidValueError
from tilewright.kernels.attention.block_lists import MaskFunction, classify_blocks, list_blocks
from tilewright.kernels.attention.checks import (
    Settings,
    Sizes,
    block_growth,
    checked_sizes,
    list_shapes,
    score_inputs_of,
)
from tilewright.kernels.attention.shapes import four_axes
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import check_tensors, surely, without_data
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes
from tilewright.runtime.planning.user_functions import numbered
from tilewright.runtime.state.reads import reads_of


class BlockMask(NamedTuple):
    """What `block_mask` gives. The form of its tensors may change."""

    by_queries: Any
    by_keys: Any


def block_mask(
    q: Any, k: Any, attn_mask: Any = None, *, mask_function: MaskFunction | None = None, score_inputs: Any = ()
) -> BlockMask:
    """Finds the blocks of scores that a mask hides or leaves whole, for `attention(..., block_mask=)`.

    It looks only at the shapes of `q` and `k`, so one serves every layer that has those and this mask.
    """
    return classified(q, k, k, attn_mask, mask_function, numbered("score_inputs", score_inputs).values())


def classified(
    q: Any, k: Any, v: Any, attn_mask: Any, function: MaskFunction | None, inputs: Iterable[Any]
) -> BlockMask:
    """`v` alone may have some of the batch's axes."""
    given = [x.detach() if getattr(x, "requires_grad", False) else x for x in (q, k, v, attn_mask, *inputs)]
    return BlockMask(*_lists(tuple(given), function))


def _named(q: Any, k: Any, v: Any, attn_mask: Any, *inputs: Any) -> dict[str, Any]:
    return {"q": q, "k": k, "v": v, "attn_mask": attn_mask} | numbered("score_inputs", inputs)


def _checked(given: dict[str, Any], function: MaskFunction | None) -> tuple[Sizes, list[TensorSpec]]:
    """The lists have one entry along the batch, or the heads, where neither the mask nor the function varies."""
    if given["attn_mask"] is None and function is None:
        raise InvalidValueError("block_mask needs an `attn_mask` or a `mask_function`.")
    check_tensors(**{name: given[name] for name in "qkv"})
    unused = dict.fromkeys(("key_lengths", "query_offsets", "key_offsets"))
    unused |= {
        name: replace(given[name], dtype=dtypes.float16) for name in "qkv"
    }  # autocast may have yet to match them
    sizes, mask = checked_sizes(given | unused, Settings(enable_gqa=True, mask_function=function)), given["attn_mask"]
    varies = (
        [not (surely(n == 1) or surely(step == 0)) for n, step in zip(mask.shape, mask.strides, strict=True)]
        if mask
        else []
    )
    batch = prod(sizes.batch) if any(varies[:-3]) or _reads(function, 0) else 1
    heads = sizes.heads if any(varies[-3:-2]) or _reads(function, 1) else 1
    return sizes, [TensorSpec((batch, heads, *shape), dtypes.int32) for shape in list_shapes(sizes.queries, sizes.keys)]


def _reads(function: MaskFunction | None, number: int) -> bool:
    """Whether it may use that argument."""
    if type(function) is not FunctionType or (code := function.__code__).co_argcount <= number:
        return function is not None
    return code.co_varnames[number] in reads_of(code).variables or not {"locals", "vars", "eval"}.isdisjoint(
        code.co_names
    )


def _fake(given: tuple[Any, ...], function: MaskFunction | None) -> tuple[Any, ...]:
    return fakes(given[0], _checked(without_data(_named(*given)), function)[1])


@op(fake=_fake, name="block_mask")
def _lists(given: tuple[Any, ...], function: MaskFunction | None) -> tuple[Any, ...]:
    return tuple(run_planned("block_mask", _plan_lists, _named(*given), function))


def _plan_lists(plan: Plan, given: dict[str, Any], function: MaskFunction | None) -> None:
    sizes, specs = _checked(given, function)
    by_queries, by_keys = (views.element_by_element(plan.result(*spec)) for spec in specs)
    shape, queries = (*by_queries.shape[:3], by_keys.shape[2]), sizes.queries
    if 0 in shape or 0 in sizes.scores:
        return
    mask = given["attn_mask"] and four_axes(plan, given["attn_mask"].broadcast_to(sizes.scores), sizes)
    is_one_row = function is None and mask.strides[2] == 0  # as with padding
    classes = plan.scratch((*shape[:2], 1 if is_one_row else shape[2], shape[3]), dtypes.uint8)
    classes, inputs = views.element_by_element(classes), tuple(score_inputs_of(given).values())
    sides = 1 if is_one_row else queries, sizes.keys
    mask = mask and replace(mask, shape=(*mask.shape[:2], *sides))
    plan.launch(classify_blocks, classes, mask, inputs, sides, block_growth(queries), function=function)
    plan.launch(list_blocks, classes.broadcast_to(shape), by_queries, by_keys)
