"""What `accelerate` does not know for certain, or does not own, stays as it is."""

import copy
import functools
import inspect
import json
import pickle
from types import MethodType

import pytest
import torch
from attentions import QUIET

transformers = pytest.importorskip("transformers")

from accelerated import (  # noqa: E402
    FAMILIES,
    assert_near,
    assert_same_step,
    batch,
    ops_in,
    pair,
    simulated,
    stock_model,
)
from transformers.models.llama import modeling_llama as llama  # noqa: E402

import tilewright as tw  # noqa: E402
from tilewright import models  # noqa: E402
from tilewright.models.acceleration import parts  # noqa: E402

pytestmark = QUIET
LAYER = "model.layers.0"


def left_in(model, **options):
    return models.accelerate(model, **options).acceleration.left


def test_it_says_what_it_replaced_and_what_it_left(capsys):
    model = stock_model(hidden_act="relu", num_hidden_layers=3)
    assert models.accelerate(model) is model
    assert capsys.readouterr().err.splitlines() == [
        "Tilewright replaced: loss, attention (3), residuals (3), rotary (3), norms (7).",
        "  It left MLPs in model.layers.0.mlp, model.layers.1.mlp and 1 more: we have no MLP with ReLU.",
    ]
    kinds, report = [type(each) for each in model.modules()], model.acceleration
    assert models.accelerate(model, verbose=False).acceleration == report
    assert [type(each) for each in model.modules()] == kinds and not capsys.readouterr().err


@pytest.mark.parametrize("family", ["gpt2", "granite", "olmo2"])
def test_another_family_is_untouched(family):
    model = stock_model(family).eval()
    before, config = model(**batch()).logits, model.config
    assert list(left_in(model)) == ["everything"] and not model.acceleration.replaced
    assert torch.equal(model(**batch()).logits, before) and model.config is config


def test_a_module_that_is_no_model_and_a_model_in_float64():
    assert "no model of transformers" in left_in(torch.nn.Linear(2, 2))["everything"][""]
    assert left_in(stock_model().double()) == {"everything": {"": "it is in float64"}}


@pytest.mark.parametrize(("arguments", "message"), [({"model": "gpt2"}, "not str"), ({"fp8": "no"}, "True or False")])
def test_bad_arguments(arguments, message):
    with pytest.raises(tw.Error, match=message):
        models.accelerate(**{"model": torch.nn.Linear(2, 2)} | arguments)


def test_another_model_with_the_same_config_is_untouched():
    stock = stock_model("qwen3_moe")
    before = stock(**batch()).loss
    models.accelerate(type(stock)(stock.config))
    assert torch.equal(stock(**batch()).loss, before)


def doubled(function):
    return functools.wraps(function)(lambda *arguments, **keywords: 2 * function(*arguments, **keywords))


class DoubledNorm(llama.LlamaRMSNorm):
    forward = doubled(llama.LlamaRMSNorm.forward)


class OwnAttention(llama.LlamaAttention):
    pass


def wrap_forward(module):
    module.forward = MethodType(doubled(type(module).forward), module)


ALTERATIONS = {
    "subclass": (
        lambda model, patch: setattr(model.model.layers[0], "post_attention_layernorm", DoubledNorm(32)),
        {"norms"},
    ),
    "patched class": (lambda model, patch: patch(llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)), {"MLPs"}),
    "patched instance": (lambda model, patch: wrap_forward(model.model.layers[0].mlp), {"MLPs"}),
    "patched helper": (lambda model, patch: patch(llama, "rotate_half", doubled(llama.rotate_half)), {"rotary"}),
    "other tables": (lambda model, patch: wrap_forward(model.model.rotary_emb), {"rotary"}),
    "own attention": (
        lambda model, patch: setattr(model.model.layers[0], "self_attn", OwnAttention(model.config, 0)),
        {"attention", "rotary"},
    ),
    "other implementation": (
        lambda model, patch: setattr(model.config, "_attn_implementation", "flash_attention_2"),
        {"attention"},
    ),
    "attention weights": (lambda model, patch: setattr(model.config, "output_attentions", True), {"attention"}),
    "own loss": (lambda model, patch: setattr(model, "loss_function", lambda logits, **_: logits.sum()), {"loss"}),
    "head with a bias": (lambda model, patch: setattr(model, "lm_head", torch.nn.Linear(32, 40)), {"loss"}),
    "code of a newer release": (lambda model, patch: patch(parts, "_LAYERS", {}), {"residuals"}),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_altered_part_is_left_and_named(name, monkeypatch):
    (alter, left), model = ALTERATIONS[name], stock_model()
    alter(model, monkeypatch.setattr)
    assert left_in(model).keys() == left


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["subclass", "patched class", "patched instance", "patched helper", "own attention"])
def test_an_altered_part_still_counts(name, monkeypatch):
    stock = stock_model()
    ALTERATIONS[name][0](stock, monkeypatch.setattr)
    with simulated():
        assert_same_step(models.accelerate(copy.deepcopy(stock)), stock)


def test_experts_and_heads_that_the_ops_do_not_take():
    assert left_in(stock_model("qwen3_moe", hidden_act="relu")).keys() == {"experts"}
    assert left_in(stock_model("mixtral", num_local_experts=1025)).keys() == {"experts", "routers"}
    assert left_in(stock_model("mixtral"), fp8=True).keys() == {"products in fp8"}
    model = stock_model(head_dim=514)
    assert "514" in left_in(model)["attention"][f"{LAYER}.self_attn"]
    assert model.config._attn_implementation == "eager"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "path", ["input_layernorm", "post_attention_layernorm", "self_attn.k_proj", "mlp.up_proj", "mlp.act_fn", "mlp"]
)
def test_a_hook_that_is_added_afterwards_runs(path):
    ours, stock = pair()
    for model in (ours, stock):
        model.get_submodule(f"{LAYER}.{path}").register_forward_hook(lambda module, inputs, out: 2 * out)
    with simulated():
        assert_same_step(ours, stock, batch(3, 32))


@pytest.mark.exhaustive
def test_tf32_is_left_to_torch(request):
    settings, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(settings, "fp32_precision", before))
    settings.fp32_precision = "tf32"
    ours, stock = pair("qwen2_moe")
    with simulated():
        found, _ = assert_same_step(ours, stock)
    assert not {"gated_mlp", "moe", "linear_cross_entropy"} & ops_in(found.loss)


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_next", "gpt_oss"])
def test_checkpoints_go_both_ways(family, tmp_path):
    ours, stock = pair(family, fp8=True)
    assert list(ours.state_dict()) == list(stock.state_dict()) and repr(ours) == repr(stock)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    for model, name in ((ours, "ours"), (stock, "stock")):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes(), file.name
    assert "tilewright" not in json.dumps(ours.config.to_dict())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert type(loaded) is type(stock)
    assert_near(loaded(**batch()).logits, stock(**batch()).logits)
    assert not any(ours.load_state_dict(loaded.state_dict()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameters_are_the_same_objects_and_copies_stay_accelerated(family):
    model = stock_model(family)
    before = list(model.parameters())
    assert not left_in(model)
    assert all(one is other for one, other in zip(before, model.parameters(), strict=True))
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [type(each) for each in copied.modules()] == [type(each) for each in model.modules()]
