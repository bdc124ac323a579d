"""An accelerated model where people train: the Trainer, PEFT, checkpointing and torch.compile."""

import copy

import pytest
import torch
from attentions import QUIET
from machines import sampled

transformers = pytest.importorskip("transformers")

from accelerated import (  # noqa: E402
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
    stock_model,
)

from tilewright import models  # noqa: E402

pytestmark = QUIET


@sampled("sm_90")
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(machine, family, is_reentrant):
    ours, stock = pair(family, output_router_logits=False)
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with running(machine, ours):
        assert_same_step(ours, stock, batch(3, 32))


@sampled("sm_90")
def test_accumulated_gradients_are_those_of_the_whole_batch(machine):
    (ours, stock), inputs = pair(), batch(2)
    count = (inputs["labels"][:, 1:] != -100).sum()
    with running(machine, ours):
        for row in range(2):
            step(ours, {name: each[row, None] for name, each in inputs.items()} | {"num_items_in_batch": count})
    step(stock, inputs)
    assert_same_gradients(ours, stock)


def trained(model, folder, is_gpu, **options):
    rows = [{name: each[0] for name, each in batch(seed=seed).items()} | {"unused": 1} for seed in range(4)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, per_device_train_batch_size=1, per_device_eval_batch_size=1, use_cpu=not is_gpu,
        gradient_accumulation_steps=2, optim="sgd", learning_rate=0.1, logging_steps=1, save_steps=2, report_to="none",
        disable_tqdm=True, **options,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:1],
        compute_metrics=lambda found: {"size": abs(found.predictions).mean()},
    )  # fmt: skip
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    scores = trainer.evaluate()
    return torch.tensor([*losses, scores["eval_loss"], scores["eval_size"]])


@sampled("sm_90")
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-3), ({"label_smoothing_factor": 0.1}, 1e-3), ({"bf16": True, "gradient_checkpointing": True}, 0.02)],
)
def test_the_trainer(machine, options, tolerance, tmp_path):
    pytest.importorskip("accelerate")
    (ours, stock), unbuilt = pair(), []
    ours.register_forward_hook(lambda model, inputs, output: unbuilt.append(getattr(output.logits, "elements", 0)))
    with running(machine, ours):
        found = trained(ours, tmp_path / "ours", machine.is_gpu, **options)
    assert_near(found, trained(stock, tmp_path / "stock", machine.is_gpu, **options), tolerance)
    assert "label_smoothing_factor" in options or unbuilt[:4] == [None] * 4
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours" / "checkpoint-2")
    for parameter, exact in zip(saved.parameters(), stock.parameters(), strict=True):
        assert_near(parameter, exact, tolerance)


def with_adapters(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@sampled("sm_90")
@pytest.mark.parametrize("is_first", [False, True], ids=["after PEFT", "before PEFT"])
@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, {"gated_mlp", "linear_cross_entropy"}),
        ({"target_modules": "all-linear"}, {"gated_activation", "linear_cross_entropy"}),
        ({"target_modules": ["o_proj", "down_proj", "lm_head"]}, {"gated_activation"}),
        ({"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "post_attention_layernorm"]}, {"gated_mlp"}),
    ],
)
def test_lora(machine, is_first, options, ops):
    ours, stock = stock_model("qwen2"), with_adapters(stock_model("qwen2"), **options)
    ours = models.accelerate(ours) if is_first else ours
    ours = with_adapters(ours, **options)
    ours = ours if is_first else models.accelerate(ours)
    with running(machine, ours):
        found, exact = assert_same_step(ours, stock, batch(3, 32))
        assert ops <= ops_in(found.loss)
        assert_near(ours.merge_and_unload()(batch(3, 32)["input_ids"].to(ours.device)).logits, exact.logits)


@pytest.mark.exhaustive
def test_lora_on_experts():
    options = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    ours, stock = (with_adapters(stock_model("gpt_oss"), **options) for _ in range(2))
    with simulated():
        found, _ = assert_same_step(models.accelerate(ours), stock)
    assert "moe" in ops_in(found.loss)


@pytest.mark.exhaustive
def test_lora_on_layers_in_fp8():
    ours, stock = (with_adapters(stock_model(initializer_range=0.05), target_modules="all-linear") for _ in range(2))
    with simulated():
        found, _ = assert_same_step(models.accelerate(ours, fp8=True), stock, batch(3, 32), 0.2)
    assert "fp8_linear" in ops_in(found.loss) and not ours.acceleration.left


@pytest.mark.exhaustive
def test_a_model_whose_layers_are_offloaded(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    stock = stock_model("qwen2")
    ours = accelerate.disk_offload(copy.deepcopy(stock), tmp_path, execution_device=torch.device("cpu"))
    with simulated():
        found = models.accelerate(ours)(**batch())
    assert_near(found.loss, stock(**batch()).loss)
    assert not ours.acceleration.left and {"rotary", "rms_norm", "linear_cross_entropy"} <= ops_in(found.loss)


@pytest.mark.exhaustive
def test_a_vocabulary_that_grows_afterwards():
    ours, stock = pair("qwen2")
    for model in (ours, stock):
        torch.manual_seed(0)
        shaken(model).resize_token_embeddings(48, mean_resizing=False)
    with simulated():
        assert "linear_cross_entropy" in ops_in(assert_same_step(ours, stock)[0].loss)


@sampled("sm_90")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("what", ["model", "layers"])
def test_torch_compile(machine, family, what):
    torch.compiler.reset()
    ours, stock = pair(family, output_router_logits=False)
    on_cpu = "eager" if family == "qwen3_next" else "aot_eager"  # there, the stock model's backward pass fails too
    for module in [ours] if what == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="inductor" if machine.is_gpu else on_cpu)
    with running(machine, ours):
        for length in (8, 6):
            found, exact = assert_same_step(ours, stock, batch(2, length))
            assert found.logits.elements is None
            assert_near(found.logits, exact.logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("wrapper", ["LoRA", "mixed precision"])
def test_logits_from_a_model_that_is_compiled_inside_a_wrapper(wrapper):
    torch.compiler.reset()
    ours, stock = pair("qwen2")
    if wrapper == "LoRA":
        ours, stock = (with_adapters(model, target_modules=["q_proj"]) for model in (ours, stock))
    else:
        ours.forward = pytest.importorskip("accelerate.utils").convert_outputs_to_fp32(ours.forward)
    with simulated():
        found, exact = assert_same_step(torch.compile(ours, backend="aot_eager"), stock)
    assert found.logits.elements is None
    assert_near(found.logits, exact.logits)


@pytest.mark.exhaustive
def test_logits_from_a_compiled_model_under_autocast():
    torch.compiler.reset()
    ours, stock = pair(initializer_range=0.1)
    ours.compile(fullgraph=True, backend="aot_eager")
    with simulated(), torch.autocast("cpu", torch.bfloat16):
        found, exact = ours(**batch()), stock(**batch())
        assert_near(found.loss, exact.loss, 0.01)
        assert found.logits.dtype == torch.bfloat16
        assert_near(found.logits, exact.logits, 0.03)
        assert_near(ours(**batch(), output_logits=True).logits, exact.logits, 0.03)
