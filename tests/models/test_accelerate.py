"""`accelerate` on each family, against its eager self."""

import copy
from functools import partial

import pytest
import torch
from attentions import QUIET
from machines import sampled

transformers = pytest.importorskip("transformers")

from accelerated import (  # noqa: E402
    FAMILIES,
    SIZES,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    batch,
    ops_in,
    pair,
    running,
    shaken,
    simulated,
    step,
)

import tilewright as tw  # noqa: E402
from tilewright import models  # noqa: E402

pytestmark = QUIET
exhaustive = pytest.mark.exhaustive
IN_EVERY_FAMILY = {"attention", "rotary", "rms_norm", "forked_rms_norm", "linear_cross_entropy"}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention"]}


def expected_ops(family):
    has_experts = "num_experts_per_tok" in FAMILIES[family]
    has_mlp = not has_experts or "shared_expert_intermediate_size" in FAMILIES[family]
    ops = IN_EVERY_FAMILY | ({"moe", "moe_router"} if has_experts else set()) | ({"gated_mlp"} if has_mlp else set())
    return ops | ({"gated_delta_rule", "gated_activation"} if family == "qwen3_next" else set())


@sampled("sm_90", quick=["sm_90"])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients_are_eagers(machine, family):
    ours, stock = pair(family)
    with running(machine, ours):
        found, exact = assert_same_step(ours, stock)
    assert_near(found.logits, exact.logits)
    assert not ours.acceleration.left
    assert expected_ops(family) <= ops_in(found.loss)


@sampled("sm_90")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
        ("llama", {"hidden_act": "gelu_new", "num_hidden_layers": 2}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", WINDOW | {"attn_logit_softcapping": 0.7}),
        ("gemma3_text", WINDOW | {"final_logit_softcapping": None}),
        ("gpt_oss", WINDOW),
        ("qwen3_moe", {"norm_topk_prob": False, "output_router_logits": False}),
    ],
)
def test_other_settings(machine, family, settings):
    ours, stock = pair(family, **settings)
    with running(machine, ours):
        assert_same_step(ours, stock)


@sampled("sm_90")
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_next"])
def test_a_batch_with_enough_tokens_for_one_product_for_q_k_and_v(machine, family):
    ours, stock = pair(family)
    with running(machine, ours):
        found, _ = assert_same_step(ours, stock, batch(3, 32))
    assert "SplitWithSizes" in ops_in(found.loss)


@sampled("sm_90")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("form", ["left", "right", "packed"])
def test_padded_and_packed_batches(machine, family, form):
    (ours, stock), inputs = pair(family), batch(2)
    if form == "packed":
        inputs["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 1]])
    else:
        is_token = torch.arange(8) < torch.tensor([[8], [5]])
        is_token = is_token.flip(1) if form == "left" else is_token
        inputs["labels"] = inputs["labels"].where(is_token & is_token.roll(1, 1), -100)
        inputs["attention_mask"] = is_token.long()
    with running(machine, ours):
        assert_same_step(ours, stock, inputs)


@exhaustive
def test_the_delta_rule_starts_afresh_at_each_of_cu_seq_lens():
    """A convolution of one tap, since transformers' own would reach into the document before."""
    ours, stock = pair("qwen3_next", linear_conv_kernel_dim=1, output_router_logits=False)
    tokens, offsets = batch()["input_ids"], torch.tensor([0, 3, 8], dtype=torch.int32)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    with simulated():
        logits = ours(tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_near(logits, torch.cat([stock(part).logits for part in tokens.split([3, 5], 1)], 1))


@sampled("sm_90")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt_oss", "qwen3_next"])
def test_generation(machine, family):
    ours, stock = (model.eval() for model in pair(family, use_cache=True, output_router_logits=False))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with running(machine, ours):
        found, exact = (
            model.generate(batch(2, 4)["input_ids"].to(model.device), eos_token_id=None, **options)
            for model in (ours, stock)
        )
    assert found.sequences.tolist() == exact.sequences.tolist()
    assert_near(torch.stack(found.logits), torch.stack(exact.logits))


@sampled("sm_90")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "qwen3_next"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_in_bfloat16_it_is_about_as_accurate_as_stock(machine, family, weights):
    """With float32 weights, under autocast. Every expert is chosen, so that rounding cannot change the choice."""
    ours, exact = pair(family, initializer_range=0.1, num_experts_per_tok=4)
    stock = copy.deepcopy(exact).to(weights)
    step(exact, batch(3, 32))
    with running(machine, ours.to(weights)):
        for model in (ours, stock):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=weights == torch.float32):
                output = model(**{name: each.to(model.device) for name, each in batch(3, 32).items()})
            assert (output.loss.dtype, output.logits.dtype) == (torch.float32, torch.bfloat16)
            output.loss.backward()
    ours, stock, exact = (
        torch.cat([each.grad.float().cpu().flatten() for each in model.parameters()]) for model in (ours, stock, exact)
    )
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()


def modules_that_give_views(model):
    found = set()

    def look(name, module, arguments, output):
        first = output[0] if isinstance(output, tuple) else output
        if type(first) is torch.Tensor and first._base is not None:
            found.add(name)

    for name, module in model.named_modules():
        if name.rpartition(".")[2] in ("mlp", "self_attn", "norm") or name[-1:].isdigit():
            module.register_forward_hook(partial(look, name))
    model(**batch())
    return found


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize(
    "family", [each if each == "llama" else pytest.param(each, marks=exhaustive) for each in FAMILIES]
)
def test_a_module_gives_a_view_only_where_stock_does(family, fp8):
    """A view that is changed in place loses FSDP's hook."""
    ours, stock = pair(family, fp8=fp8)
    with simulated():
        assert modules_that_give_views(ours) <= modules_that_give_views(stock)


@sampled("sm_90")
@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_fp8(machine, family):
    ours, stock = pair(family, fp8=True, initializer_range=0.05)
    with running(machine, ours):
        found, exact = (step(model, batch(3, 32)) for model in (ours, stock))
    assert_near(found.loss, exact.loss, 0.01)
    assert_same_gradients(ours, stock, 0.2)
    assert {"fp8_linear", "gated_mlp"} <= ops_in(found.loss) and not {"Mm", "Addmm"} & ops_in(found.loss)
    models.accelerate(ours).zero_grad()
    stock.zero_grad()
    with running(machine, ours):
        assert_same_step(ours, stock)


@exhaustive
def test_gemma_3_with_images():
    text = SIZES | {"query_pre_attn_scalar": 20}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=3, attn_implementation="eager"
    )
    stock = shaken(transformers.Gemma3ForConditionalGeneration(config))
    torch.nn.init.normal_(stock.model.multi_modal_projector.mm_input_projection_weight)
    ours, tokens = models.accelerate(copy.deepcopy(stock)), torch.tensor([[9, 3, 3, 3, 3, 7, 8, 6]])
    inputs = {"input_ids": tokens, "labels": tokens, "token_type_ids": (tokens == 3).long()}
    inputs["pixel_values"] = torch.randn(1, 3, 8, 8)
    with simulated():
        found, exact = (step(model, inputs) for model in (ours, stock))
    assert_near(found.loss, exact.loss)
    assert_same_gradients(ours.model.language_model, stock.model.language_model)
    assert_same_gradients(ours.model.multi_modal_projector, stock.model.multi_modal_projector)
    assert ops_in(found.loss) >= IN_EVERY_FAMILY
    assert ours.acceleration.left == {
        "everything": {"model.vision_tower": "SiglipVisionModel is not of a known family"}
    }
    assert ours.config.text_config is ours.model.language_model.config


@exhaustive
def test_a_classifier():
    ours, stock = pair(maker="AutoModelForSequenceClassification")
    with simulated():
        assert_same_step(ours, stock, batch(2) | {"labels": torch.tensor([1, 0])})


@exhaustive
def test_the_pretrained_smollm2_gives_stocks_loss():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokens = tokenizer("The capital of France is Paris, and that of Italy is Rome.", return_tensors="pt").input_ids
    exact = model(tokens, labels=tokens).loss.item()
    models.accelerate(model.half().requires_grad_(False))
    with tw.simulate("sm_90", check=False, schedules=1, size_limit=2**27):
        output = model(tokens, labels=tokens)
    assert not model.acceleration.left and type(output.logits) is not torch.Tensor  # so the loss is ours too
    assert exact < 4 and output.loss.item() == pytest.approx(exact, rel=2e-3)
