"""`accelerate`: goes through a model, and replaces each part that it knows for certain."""

import copy
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from tilewright.errors import InvalidTypeError, UnsupportedError
from tilewright.harness.gpu import is_first_rank
from tilewright.models.acceleration import parts
from tilewright.models.acceleration.report import Report
from tilewright.models.acceleration.stock import NotKnownError, is_of_known_family
from tilewright.models.attention_backend import NAME, register_with_transformers

Model = TypeVar("Model", bound=nn.Module)
Modules = dict[str, Any]
_transformers = importlib.import_module("transformers")
# Others, such as FlashAttention or a ring, find the ends of packed documents in ways of their own.
_LIKE_OUR_ATTENTION = "eager", "sdpa", "flex_attention", NAME


def accelerate(model: Model, *, fp8: bool = False, verbose: bool = True) -> Model:
    """Makes that one Hugging Face model use Tilewright's ops, in place, and gives it back.

    Its `state_dict` is unchanged. What it does not know for certain, it leaves as it is. `model.acceleration` says what
    was replaced and what was left, and with `verbose` that is printed too.
    With `fp8`, the products of attention's projections and of the dense MLPs are in fp8, in both passes.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"accelerate takes a torch module, not {type(model).__name__}.", "Load the model first.")
    for name, flag in (("fp8", fp8), ("verbose", verbose)):
        if not isinstance(flag, bool):
            raise InvalidTypeError(f"{name} is True or False, not {flag!r}.")
    report = Report()
    if owners := _by_owner(model, report):
        register_with_transformers()
        _unshare_configs(model)
    for owner, modules in owners.items():
        _switch_attention(owner, modules, report)
        _switch_experts(owner, modules, report)
        for name, module in modules.items():
            for part, replace in parts.replacements_for(name, module, owner, fp8):
                _attempt(report, part, [name], replace)
    vars(model)["acceleration"] = report
    if verbose and is_first_rank():
        print(report, file=sys.stderr)
    return model


def _attempt(report: Report, part: str, names: list[str], replace: Callable[[], object]) -> None:
    try:
        replace()
    except NotKnownError as reason:
        report.left.setdefault(part, {}).update(dict.fromkeys(names, str(reason)))
    else:
        report.replaced.setdefault(part, []).extend(names)


def _by_owner(model: nn.Module, report: Report) -> dict[Any, Modules]:
    """For each model of a known family in there, the modules that are its own, and not those of a model within it."""
    owners: dict[Any, Modules] = {}
    for name, module, owner in _with_owners("", model, None):
        if owner is not None:
            owners.setdefault(owner, {})[name] = module
    for owner, modules in list(owners.items()):
        name = next(iter(modules))
        if not is_of_known_family(owner):
            reason = f"{type(owner).__name__} is not of a known family"
        elif any(each.dtype == torch.float64 for each in owner.parameters()):
            reason = "it is in float64"
        else:
            continue
        del owners[owner]
        if not any(name.startswith(f"{outer}.".lstrip(".")) for outer in report.left.get("everything", ())):
            report.left.setdefault("everything", {})[name] = reason
    if not owners and not report.left:
        report.left["everything"] = {"": f"{type(model).__name__} has no model of transformers in it"}
    return owners


def _with_owners(name: str, module: nn.Module, owner: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    owner = module if isinstance(module, _transformers.PreTrainedModel) else owner
    yield name, module, owner
    for key, child in module.named_children():
        yield from _with_owners(f"{name}.{key}".lstrip("."), child, owner)


def _unshare_configs(model: nn.Module) -> None:
    """The implementations are set in the config, which other models may have been built from too."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), _transformers.PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(config, copies)


def _switch_attention(owner: Any, modules: Modules, report: Report) -> None:
    layers = {name: module for name, module in modules.items() if name.rpartition(".")[2] == "self_attn"}

    def switch() -> None:
        if (before := owner.config._attn_implementation) not in _LIKE_OUR_ATTENTION:
            raise NotKnownError(f'the model was set to "{before}", which may read a batch differently from "sdpa"')
        if owner.config.output_attentions:
            raise NotKnownError("the config has `output_attentions`, and ours stores no weights")
        for layer in layers.values():  # they all get one mask, in the form that the implementation likes
            parts.check_runs_stock_code(layer)
        try:
            owner.set_attn_implementation(NAME)
        except UnsupportedError as error:
            raise NotKnownError(str(error).splitlines()[0].removesuffix(".")) from None

    if layers:
        _attempt(report, "attention", list(layers), switch)


def _switch_experts(owner: Any, modules: Modules, report: Report) -> None:
    layers = {name: module for name, module in modules.items() if name.rpartition(".")[2] == "experts"}

    def switch() -> None:
        for layer in layers.values():
            parts.check_experts(layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer)  # in PEFT's LoRA
        owner.config._experts_implementation_internal = NAME

    if layers:
        _attempt(report, "experts", list(layers), switch)
