"""The parts that can be replaced: how each is recognised, and what takes its place.

The keys of the tables are fingerprints of transformers' source. The report gives that of any code that is not here.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from tilewright.kernels.delta_rule.configs import DEPTHS
from tilewright.kernels.moe.plans import MOST_EXPERTS
from tilewright.models.acceleration import attention, delta_rule, experts, layers, linears, loss, mlps, norms
from tilewright.models.acceleration.replacing import Replacement, replace
from tilewright.models.acceleration.stock import (
    NotKnownError,
    check_instance,
    fingerprint,
    fingerprint_of_uses,
    known,
    own_forward,
    package_of,
    stock_class,
    undecorated,
)

_NORMS = {
    "50b8139e32ea": norms.PromotingNorm,
    "192b385f090a": norms.Norm,  # gpt-oss
    "87d3c3f8a716": norms.ZeroCenteredNorm,
}
_GATED_NORMS = {"97e83e4eb477": norms.GatedNorm}
_MLPS = {"5b8abf7af12a": mlps.Mlp, "3d1e633d3a91": mlps.JoinedMlp}
_LAYERS = {
    "7b1e09afabb4": layers.Layer,
    "0a62c8bfdfe8": layers.Layer,  # gpt-oss
    "d64840ded288": layers.SandwichLayer,
    "c1abac261fb0": layers.DropoutLayer,
    "54a86bddf44d": layers.HybridLayer,
    "82356bee18d7": layers.HybridLayer,  # from 5.24 on
}
_ROTARIES = {
    "a4b1ee751faf": attention.Attention,
    "4bdcffcb64ce": attention.Attention,  # Phi-3, which may turn only a part of each head
    "ca1e5a9e7916": attention.Attention,  # Qwen3-Next, likewise
    "21362d73d134": attention.AttentionWithHalfTables,
}
_ROUTERS = {
    "793098f9664b": experts.Router,
    "a27fa18e8112": experts.Float32Router,
    "b1633bd68b47": experts.BiasedRouter,
}
# Whether the experts' weights are then transposed, as gpt-oss's are.
_EXPERTS_GATES = {"e0dd9c373504": False, "d2280d6cb449": True}
_FROM_HEAD_TO_LOSS = {"8da9ffc2e9dd": loss.LanguageModel, "658e5707e0f9": loss.SoftCappedLanguageModel}
_LOSSES = {"3454201333f1": None}
# The head, the routers and the delta rule's gates are too sensitive to rounding, or too small to gain.
_IN_FP8 = {f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down", "out")}
_IN_FP8 |= {"in_proj_qkvz"}


def replacements_for(path: str, module: Any, owner: Any, fp8: bool) -> Iterator[tuple[str, Callable[[], object]]]:
    """The parts that a module seems to have. Each comes with a call that replaces it, or else says why not."""
    names = [kind.__name__ for kind in type(module).__mro__]

    def is_a(*endings: str) -> bool:
        return any(name.endswith(endings) for name in names)

    if is_a("RMSNorm"):
        yield "norms", partial(_replace_by_table, module, _NORMS)
    elif is_a("RMSNormGated"):
        yield "norms", partial(_replace_gated_norm, module)
    elif is_a("MLP") and not hasattr(module, "experts"):
        yield "MLPs", partial(_replace_mlp, module)
    elif is_a("DecoderLayer"):
        yield "residuals", partial(_replace_by_table, module, _LAYERS)
    elif is_a("Attention"):
        yield "rotary", partial(_replace_rotary, module, owner)
    elif is_a("Router"):
        yield "routers", partial(_replace_router, module)
    elif is_a("GatedDeltaNet"):
        yield "delta rule", partial(_replace_delta_rule, module)
    elif is_a("ForCausalLM", "ForConditionalGeneration") and module is owner:
        yield "loss", partial(_replace_loss, module)
    elif path.removesuffix(".base_layer").rpartition(".")[2] in _IN_FP8 and not hasattr(module, "base_layer"):
        if fp8:
            yield "products in fp8", partial(_replace_linear, module)
        elif isinstance(module, linears.Fp8Linear):
            module.uses_fp8 = False
    elif fp8 and is_a("Experts"):
        yield "products in fp8", partial(_refuse, "experts are not trained in fp8")


def check_runs_stock_code(module: nn.Module) -> Any:
    forward = own_forward(module)
    check_instance(module)
    return forward


def _by_table(module: nn.Module, table: dict[str, Any]) -> type[Replacement]:
    kind = stock_class(module)
    return known(fingerprint(check_runs_stock_code(module), kind), table, kind.__name__)  # type: ignore[no-any-return]


def _replace_by_table(module: nn.Module, table: dict[str, Any]) -> None:
    replace(module, _by_table(module, table))


def _refuse(reason: str) -> None:
    raise NotKnownError(reason)


def _replace_gated_norm(module: Any) -> None:
    replacement = _by_table(module, _GATED_NORMS)
    if module.activation != "silu":
        raise NotKnownError(f"we have no norm that is gated by {module.activation}")
    replace(module, replacement)


def _replace_mlp(module: nn.Module) -> None:
    replacement: Any = _by_table(module, _MLPS)
    if type(activation := getattr(module, replacement.activation_name)) not in mlps.GATES:
        raise NotKnownError(f"we have no MLP with {type(activation).__name__}")
    replace(module, replacement)


def _replace_linear(module: Any) -> None:
    if stock_class(module) is not nn.Linear:
        raise NotKnownError(f"{type(module).__name__} is not torch's own Linear")
    check_instance(module)
    if not linears.can_use_fp8(module):
        raise NotKnownError(f"its weight is a {type(module.weight).__name__}")
    replace(module, linears.Fp8Linear)
    module.uses_fp8 = True


def _called_by(forward: Any, name: str) -> Any:
    if name not in forward.__code__.co_names:
        raise NotKnownError(f"`{forward.__qualname__}` does not call `{name}`")
    return undecorated(forward.__globals__[name], name)


def _replace_rotary(module: nn.Module, owner: Any) -> None:
    function = _called_by(check_runs_stock_code(module), "apply_rotary_pos_emb")
    replacement = known(fingerprint(function), _ROTARIES, "`apply_rotary_pos_emb`")
    try:
        check_runs_stock_code(owner.rotary_emb)
    except (NotKnownError, AttributeError):
        raise NotKnownError("its tables come from other code, and may not hold one angle for each pair") from None
    replace(module, replacement)


def _check_count_of_experts(count: int) -> None:
    if count > MOST_EXPERTS:
        raise NotKnownError(f"there are {count} experts, and we take up to {MOST_EXPERTS}")


def _replace_router(module: Any) -> None:
    replacement = _by_table(module, _ROUTERS)
    _check_count_of_experts(module.num_experts)
    replace(module, replacement)


def check_experts(module: Any) -> None:
    """Tensor parallelism wraps their forward, which still asks the config for the implementation."""
    own_forward(module)
    check_instance(module, may_be_wrapped=lambda forward: package_of(forward) == "transformers")
    if not hasattr(module, "_apply_gate"):
        raise NotKnownError("they take no other implementation")
    gate = undecorated(type(module)._apply_gate, "_apply_gate")
    is_transposed = known(fingerprint(gate), _EXPERTS_GATES, "their gate")
    form = module.has_gate, module.is_transposed, module.has_bias, not module.is_concatenated
    if form != (True, *[is_transposed] * 3) or getattr(module, "has_post_expert_norm", False):
        raise NotKnownError("their weights are laid out in a way that is new to us")
    if not experts.has_our_gate(module):
        raise NotKnownError(f"we have no experts with {type(module.act_fn).__name__}")
    _check_count_of_experts(module.num_experts)


def _replace_delta_rule(module: Any) -> None:
    """The two functions are interchangeable with fla's, so they cannot come to mean anything else."""
    forward = check_runs_stock_code(module)
    for name in delta_rule.FUNCTIONS:
        parameters = inspect.signature(_called_by(forward, name)).parameters
        if parameters.keys() - {"chunk_size", "kwargs"} != delta_rule.PARAMETERS:
            raise NotKnownError(f"`{name}` has parameters that are new to us")
    if module.head_k_dim > DEPTHS[-1]:
        raise NotKnownError(f"its keys have size {module.head_k_dim}, and we take up to {DEPTHS[-1]}")
    replace(module, delta_rule.DeltaNet)


def _replace_loss(model: Any) -> None:
    uses = fingerprint_of_uses(check_runs_stock_code(model), "logits")
    replacement = known(uses, _FROM_HEAD_TO_LOSS, f"{type(model).__name__}'s head")
    if model.loss_function is not loss.STOCK_LOSS:
        raise NotKnownError("it has a `loss_function` of its own")
    known(fingerprint(undecorated(loss.STOCK_LOSS, "ForCausalLMLoss")), _LOSSES, "`ForCausalLMLoss`")
    head = model.lm_head
    if stock_class(head) is nn.Linear:
        check_instance(head, may_be_wrapped=lambda forward: True)
        replace(head, loss.Head)
    if not loss.can_be_fused(head):
        raise NotKnownError("its head is more than a product: it has an adapter, a bias, hooks or a special weight")
    replace(model, replacement)
