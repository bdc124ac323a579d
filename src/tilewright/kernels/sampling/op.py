"""`sample`, and the operator behind it."""

from typing import Any

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.dropout import new_seed
from tilewright.kernels.sampling.plans import plan_sample, result_specs
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import check_choice, without_data
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import fakes


def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    seeds: Any = None,
    positions: Any = None,
    min_p_first: bool = False,
    return_valid: bool = False,
) -> Any:
    """An int64 token for each row, drawn from `softmax(logits / temperature)` after top-k, top-p and min-p.

    Each setting is a number, or a tensor with one for each row. Temperature 0 is argmax. Ties at a cut all stay.
    It draws by torch's generator; or with `seeds`, by each row's own seed and position, whatever else is in the batch.
    `return_valid` adds a bool for each row: false if it has a NaN or +inf, only -inf, or a setting out of range.
    """
    if type(min_p_first) is not bool or type(return_valid) is not bool:
        check_choice("min_p_first", min_p_first, (False, True))
        check_choice("return_valid", return_valid, (False, True))
    if temperature is None:
        raise InvalidTypeError("temperature must be a number or a tensor, not None.")
    seed = None
    if seeds is not None:
        positions = 0 if positions is None else positions
    elif positions is not None:
        raise InvalidValueError("There are positions, but no seeds for them to count from.")
    elif type(temperature) in (int, float) and temperature == 0:
        seeds = positions = 0  # an argmax leaves the generator alone, and saves its launch
    else:
        seed = new_seed(logits)
    logits, temperature, top_p, min_p = map(_detached, (logits, temperature, top_p, min_p))
    results = _sample(logits, temperature, top_p, min_p, top_k, seeds, positions, seed, min_p_first, return_valid)
    return results if return_valid else results[0]


def _detached(value: Any) -> Any:
    """A token has no gradient, as an argmax has none."""
    return value.detach() if arrays.is_torch(value) and value.requires_grad else value


def _fake(min_p_first: bool, return_valid: bool, **given: Any) -> tuple[Any, ...]:
    return tuple(fakes(given["logits"], result_specs(without_data(given), return_valid)))


@op(fake=_fake, name="sample")
def _sample(
    logits: Any,
    temperature: Any,
    top_p: Any,
    min_p: Any,
    top_k: Any,
    seeds: Any,
    positions: Any,
    seed: Any,
    min_p_first: bool,
    return_valid: bool,
) -> tuple[Any, ...]:
    """`seed` is the generator's, for a call with no `seeds`."""
    given = {"logits": logits, "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given["seeds"], given["positions"], given["seed"] = seeds, positions, seed
    return tuple(run_planned("sample", plan_sample, given, min_p_first, return_valid))
