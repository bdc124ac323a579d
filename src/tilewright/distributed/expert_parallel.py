"""A mixture of experts, of which each rank holds an equal part."""

from types import SimpleNamespace
from typing import Any

from tilewright.distributed import fallback
from tilewright.distributed.collectives import GATHER_ROWS, SCATTER_ROWS, exchange
from tilewright.distributed.expert_plans import described_layer, plan_layer, plan_renumbering
from tilewright.distributed.lookup import group_for, name_of
from tilewright.kernels.moe import op as local
from tilewright.kernels.moe.op import NAMES
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import no_second_derivative, without_data
from tilewright.runtime.planning.running import run_planned

_OF_TOKENS = "x", "experts", "weights"


def moe(
    x: Any, w_up: Any, w_down: Any, experts: Any, weights: Any, *, activation: str = "swiglu", bias_up: Any = None,
    bias_down: Any = None, interleaved: bool = False, alpha: float | None = None, limit: float | None = None,
    group: Any = None,
) -> Any:  # fmt: skip
    """`ops.moe` for this rank's tokens, with this rank's experts in `w_up`, `w_down` and the biases.

    `experts` counts through all ranks' experts, in order of rank.
    """
    settings = local.settings_of(activation, interleaved, alpha, limit)
    return layer(x, w_up, w_down, experts, weights, bias_up, bias_down, settings, name_of(group))


def _with_all_tokens(inputs: tuple[Any, ...], group: str | None) -> tuple[Any, ...]:
    """For `ops.moe` with this rank's experts alone."""
    given, ranks = dict(zip(NAMES, inputs, strict=True)), group_for(group, inputs[0])
    given |= {name: exchange(given[name], GATHER_ROWS, group) for name in _OF_TOKENS}
    place = ranks.rank, ranks.size, given["w_up"].shape[0]
    (given["experts"],) = run_planned("moe", plan_renumbering, {"experts": given["experts"]}, *place)
    return tuple(given.values())


def _saved(result: Any, settings: tuple[Any, ...], group: str | None, **given: Any) -> Any:
    """Not the first product: it has room for all ranks' tokens, since they may all come here."""
    return SimpleNamespace(inputs=tuple(given[name] for name in NAMES), settings=settings, group=group)


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    names = tuple(name for name in NAMES if getattr(wanted, name))
    return dict(zip(names, layer_backward(saved.inputs, gradient, saved.settings, names, saved.group), strict=True))


@op(
    backward=_gradients,
    save=_saved,
    autocast=local.AUTOCAST,
    fake=lambda group, **given: local.fake_forward(keeps=False, **given)[0],
    flops=local.forward_flops,
    name="distributed_moe",
)
def layer(
    x: Any, w_up: Any, w_down: Any, experts: Any, weights: Any, bias_up: Any, bias_down: Any,
    settings: tuple[Any, ...], group: str | None,
) -> Any:  # fmt: skip
    inputs, ranks = (x, w_up, w_down, experts, weights, bias_up, bias_down), group_for(group, x)
    given = dict(zip(NAMES, inputs, strict=True))
    if not ranks.why_no_peers:
        return ranks.run("moe", plan_layer, given, settings)[0]
    local.checked_layer(without_data(given), settings)
    fallback.agree(ranks, x, described_layer(given, settings))
    gathered = dict(zip(NAMES, _with_all_tokens(inputs, group), strict=True))
    return exchange(local.moe_forward(**gathered, settings=settings, keeps=False)[0], SCATTER_ROWS, group)


@op(
    backward=no_second_derivative("moe"),
    save=lambda result, **_: None,
    fake=local.fake_backward,
    flops=local.backward_flops,
    name="distributed_moe_backward",
)
def layer_backward(
    inputs: tuple[Any, ...], d_out: Any, settings: tuple[Any, ...], wanted: tuple[str, ...], group: str | None
) -> tuple[Any, ...]:
    gathered = _with_all_tokens(inputs, group)
    found = local.moe_backward(gathered, None, exchange(d_out, GATHER_ROWS, group), settings, wanted)
    pairs = zip(wanted, found, strict=True)
    return tuple(exchange(each, SCATTER_ROWS, group) if name in _OF_TOKENS else each for name, each in pairs)
