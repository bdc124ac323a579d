"""What `Decoder` refuses, how it stops and streams, and what it does to its model."""

import copy
import gc
import os
import re
import shutil

import pytest
import torch
import transformers
from building import launched
from decoders import left_padded, random_model, running_on
from machines import sampled
from safetensors.torch import load_model, save_model
from typer.testing import CliRunner

import tilewright as tw
from tilewright import models
from tilewright.cli import app
from tilewright.kernels.decoder.arguments import NO_TOKEN, ModelShape
from tilewright.models.decoder import benchmark
from tilewright.models.decoder.requests import sampling_settings
from tilewright.models.decoder.streaming import until_stopped

PROMPT = torch.tensor([[5, 6, 7]])


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def decoder_of(model, target="sm_80", **options):
    with tw.simulate(target):
        return models.Decoder(model, **options)


def changed(change):
    change(model := random_model())
    return model


def pruned(model):
    weight = model.model.layers[1].mlp.down_proj.weight
    weight.data = weight.data[:, :80]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: "a name", {}, "a model of transformers, not str"),
        (lambda: random_model("gemma"), {}, "this is gemma"),
        (lambda: random_model().model, {}, "LlamaForCausalLM, and this is a LlamaModel"),
        (lambda: random_model(hidden_act="gelu"), {}, "'gelu'"),
        (lambda: random_model(dtype=torch.float32), {}, "is torch.float32"),
        (lambda: random_model(head_dim=256), {}, "head_dim .* 256"),
        (lambda: random_model(intermediate_size=100), {}, "intermediate_size .* 100"),
        (lambda: random_model(device="meta"), {}, "meta device"),
        (lambda: changed(lambda m: setattr(m, "lm_head", torch.nn.Identity())), {}, "`lm_head`, which is a Identity"),
        (lambda: changed(lambda m: m.model.norm.register_forward_hook(print)), {}, "`model.norm` has a hook"),
        (lambda: changed(lambda m: setattr(m.model.norm, "forward", abs)), {}, "`model.norm` has a hook or a forward"),
        (lambda: changed(lambda m: setattr(m.model.rotary_emb, "rope_type", "mine")), {}, "rope_type='mine'"),
        (lambda: random_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), {"max_length": 3000}, "2,048"),
        (lambda: random_model(dtype=torch.bfloat16), {"target": "sm_75"}, "sm_75 has no bfloat16"),
        (lambda: changed(lambda m: setattr(m.config, "num_hidden_layers", 1)), {}, "number of layers is 2, .* 1"),
        (lambda: changed(pruned), {}, r"`model.layers.1.mlp.down_proj.weight.shape` is \(64, 80\)"),
        (lambda: changed(lambda m: setattr(m.model.norm, "variance_epsilon", 1)), {}, "`model.norm.variance_epsilon`"),
        (lambda: changed(lambda m: setattr(m.model.layers[1].self_attn, "scaling", 1)), {}, "self_attn.scaling` is 1"),
        (lambda: changed(lambda m: m.model.rotary_emb.inv_freq.div_(4)), {}, "`rotary_emb` does not follow"),
        (lambda: changed(lambda m: m.config.rope_parameters.update(rope_theta=10.0)), {}, "`rotary_emb` does not"),
        (lambda: random_model(sliding_window=5), {"max_length": 6}, "sliding_window in a Llama's config, .* most 5"),
        (random_model, {"target": "sm_70"}, "the first target that does is sm_75"),
        (random_model, {"weights": "int3"}, "'int3'"),
        (random_model, {"weights": "int4"}, "four bits, intermediate_size .* 104"),
        (random_model, {"blocks": 0}, "blocks must be at least 1"),
    ],
)
def test_a_model_is_refused_by_name(make, options, message):
    with pytest.raises(tw.Error, match=message):
        decoder_of(make(), **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_new_tokens": 8}, "3 tokens and max_new_tokens=8 are past this Decoder's max_length, which is 10"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"input_ids": PROMPT.expand(9, 3)}, "batch of 1 to 8"),
        ({"input_ids": PROMPT[0]}, r"\[batch, length\]"),
        ({"input_ids": PROMPT.float()}, "int64"),
        ({"input_ids": PROMPT + 144}, "token 150"),
        ({"input_ids": PROMPT[:, :0]}, "no tokens"),
        ({"attention_mask": torch.zeros(1, 3)}, "only padding"),
        ({"attention_mask": torch.ones(1, 4)}, "attention_mask"),
        ({"temperature": -1.0}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": torch.tensor([3])}, "top_k is one number"),
        ({"seed": -1}, "seed"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"num_beams": 4}, "num_beams=4"),
        ({"do_sample": True}, "do_sample=True"),
        ({"do_sample": False, "temperature": 0.7}, "do_sample=False"),
        ({"token_healing": True}, "token_healing=True"),
        ({"streamer": print}, "streamer needs the methods put and end"),
    ],
)
def test_a_request_is_refused_before_any_work(given, message):
    decoder = decoder_of(random_model(), max_length=10)
    with tw.simulate("sm_80"), launched() as programs, pytest.raises(tw.Error, match=message):
        decoder.generate(**{"input_ids": PROMPT, "max_new_tokens": 1} | given)
    assert not programs


def test_a_default_of_the_model_that_would_change_its_tokens_is_not_ignored():
    decoder = decoder_of(changed(lambda model: model.generation_config.update(repetition_penalty=1.1)), max_length=3)
    with tw.simulate("sm_80"):
        with pytest.raises(tw.UnsupportedError, match=r"repetition_penalty=1\.1, which the model's generation_config"):
            decoder.generate(PROMPT, max_new_tokens=1)
        with pytest.raises(tw.Error, match="max_length"):  # the last of the checks
            decoder.generate(PROMPT, max_new_tokens=1, repetition_penalty=1.0, do_sample=False, suppress_tokens=[])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sequences_stop_one_by_one_and_are_padded(device):
    drawn, steps, streamer = torch.tensor([[4, 5], [9, 6], [7, 8], *[[1, 1]] * 20], device=device), [], Recorder()
    tokens = torch.zeros(len(drawn) + 1, 2, dtype=torch.int64, device=device)

    def run(number):
        steps.append(number)
        tokens[number + 1] = drawn[number]

    new = until_stopped(run, tokens, [8, 9], 0, streamer)
    assert [*new.tolist(), "end"] == streamer == [[4, 5], [9, 6], [0, 8], "end"]
    assert steps == list(range(6 if device == "cuda" else 3))


@pytest.mark.parametrize("stops", [[], [9]])
def test_logits_that_are_not_numbers_are_an_error_unless_their_sequence_has_stopped(stops):
    tokens = torch.tensor([[0, 0], [9, 5], [NO_TOKEN, 6], [7, NO_TOKEN]])
    with pytest.raises(tw.Error, match="Sequence 1 .* after 2 new" if stops else "Sequence 0 .* after 1 new"):
        until_stopped(lambda _: None, tokens, stops, 0, None)


@sampled("sm_90")
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_float16_that_overflows_is_an_error_and_not_token_0(machine, temperature):
    model = changed(lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(3e4))
    with running_on(machine) as device, pytest.raises(tw.Error, match=r"(?s)NaN or infinite.*float16"):
        models.Decoder(model.to(device)).generate(PROMPT[:, :1], max_new_tokens=2, temperature=temperature)


@sampled("sm_90")
def test_tokens_and_streaming_are_those_of_transformers(machine):
    model, (tokens, mask) = random_model("qwen3", pad_token_id=0), left_padded(4, 2)
    tokens, wide, streams = tokens * mask, copy.deepcopy(model).float(), (Recorder(), Recorder())
    free = wide.generate(tokens, attention_mask=mask, max_new_tokens=3)
    how = {"max_new_tokens": 9, "eos_token_id": [int(free[0, 4]), int(free[1, 6])]}
    with running_on(machine) as device:
        ours = models.Decoder(model.to(device)).generate(tokens.to(device), streamer=streams[0], **how)
    assert ours.tolist() == wide.generate(tokens, streamer=streams[1], **how).tolist()
    assert streams[0] == streams[1]


@pytest.mark.exhaustive
def test_another_length_or_batch_builds_no_kernel_of_its_own():
    decoder = decoder_of(random_model())
    with tw.simulate("sm_80"), launched() as programs:
        decoder.generate(PROMPT, max_new_tokens=1)
        first = set(programs)
        decoder.generate(PROMPT, max_new_tokens=2)
        assert set(programs) == first
        decoder.generate(PROMPT.expand(3, 3), max_new_tokens=200)
    assert len({program for program in programs if program.name == "decode_step"}) == 1


@pytest.mark.gpu
def test_steps_that_are_captured_in_a_graph_replay_with_the_same_bits():
    decoder = models.Decoder(random_model(device="cuda"))
    eager, captured = (decoder._start(list(PROMPT), 20, sampling_settings(0.0), 0) for _ in range(2))
    for number in range(20):
        eager.run(number)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for number in range(20):
            captured.run(number)
    for _ in range(3):
        captured.request.tokens[1:] = 0
        graph.replay()
        assert torch.equal(captured.request.tokens, eager.request.tokens)
        assert torch.equal(captured.request.logits, eager.request.logits)


def test_the_model_shares_its_weights_and_can_still_be_trained_and_saved(tmp_path):
    model = random_model("qwen2", tie_word_embeddings=True)
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        decoder = decoder_of(model)
    assert model.model.layers[1].mlp.up_proj.weight.data_ptr() == decoder._model.gate_up.weights[1, 104].data_ptr()
    assert model.model.embed_tokens.weight.data_ptr() == decoder._model.embedding.data_ptr()
    model(PROMPT, labels=PROMPT).loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "k_proj.bias" not in name)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(weight, loaded[name]) for name, weight in before.items())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_second_decoder_holds_no_weights_twice_and_safetensors_sees_none_shared(device, tmp_path):
    model = random_model(device=device)
    before, make = copy.deepcopy(model.state_dict()), decoder_of if device == "cpu" else models.Decoder
    first, second = make(model), make(model, fused=False)
    assert first._model.gate_up.weights is second._model.gate_up.weights
    del first, second
    gc.collect()
    save_model(model, tmp_path / "weights")
    assert load_model(model, tmp_path / "weights") == (set(), [])
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


def test_a_weight_that_was_replaced_is_in_the_next_decoder():
    old = decoder_of(model := random_model())
    model.model.layers[1].mlp.down_proj.weight.data = torch.ones(64, 104, dtype=model.dtype)
    assert (decoder_of(model)._model.down.weights[1] == 1).all()
    assert not (old._model.down.weights[1] == 1).any()


def test_a_model_that_was_cast_or_has_lost_layers_is_taken():
    model = random_model(dtype=torch.float32, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    del model.model.layers[1]
    assert len(decoder_of(model.bfloat16().half())._model.windows) == 1


def test_a_model_that_was_loaded_in_inference_mode_is_taken():
    with torch.inference_mode():
        model = random_model()
        before = model(PROMPT).logits
        decoder_of(model)
        assert torch.equal(model(PROMPT).logits, before)


def test_the_benchmarks_rival_decodes_as_generate_does():
    model = random_model(dtype=torch.float32)
    with torch.no_grad():
        step = benchmark.static_cache_step(torch, model, PROMPT, lambda forward: forward)
        drawn = [int(step(number)) for number in (0, 1, 2, 0, 1, 2)]
    assert drawn == 2 * model.generate(PROMPT, max_new_tokens=3)[0, 3:].tolist()


@pytest.mark.exhaustive
def test_the_benchmark_checks_and_times_each_case(monkeypatch):
    shape, cases = ModelShape(64, 128, 2, 1, 32, 160, 1e-5), (benchmark.Case(2, 3), benchmark.Case(1, 1, "int4"))
    monkeypatch.setattr(benchmark, "MODELS", {"Tiny": (shape, 1, cases)})
    monkeypatch.setattr(benchmark, "_CHECKED_STEPS", 2)
    monkeypatch.setattr(benchmark, "DEVICE", "cpu")
    monkeypatch.setattr(benchmark, "sixteen_bit_type", lambda _: "bfloat16")
    monkeypatch.setattr(benchmark, "_COPIED_BYTES", 1000)
    monkeypatch.setattr(benchmark, "step_seconds", lambda *_: [1e-4, 3e-4, 2e-6])
    with tw.simulate("sm_80", check=False, schedules=1):
        (table,) = benchmark.BENCHMARKS["decoder"](torch)
    weights = 2 * 64 * (128 + 64 + 3 * 128 + 160)
    assert table.rows[0][:6] == ["2", "3", "bfloat16", "100", "20000", f"{weights / 1e5:.2f}"]
    assert [row[-1] for row in table.rows] == ["3.0"] * 2
    assert all(0 < float(error) < 0.02 for row in table.rows for error in row[-4:-2])


def saved_model(folder, model):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(150)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w1 {{ messages[0]['content'] }}{% if add_generation_prompt %} w2{% endif %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@sampled("sm_90", only_simulated=["sm_80"])
def test_the_command_streams_an_answer_and_its_speed(machine, tmp_path):
    model = changed(lambda model: model.generation_config.update(repetition_penalty=1.1))
    command = ["generate", saved_model(tmp_path, model), "w5 w6", "--max-new-tokens", "3"]
    result = CliRunner().invoke(app, command + ["--simulate", machine.target] * (not machine.is_gpu))
    expected = model.float().generate(torch.tensor([[1, 5, 6, 2]]), max_new_tokens=3, repetition_penalty=1.0)[0, 4:]
    assert result.stdout.split() == [f"w{token}" for token in expected], result.exception
    assert "repetition_penalty=1.1" in result.stderr
    assert re.search(r"3 tokens: the first after [\d.]+ s, and then [\d.,]+ a second", result.stderr)


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), ["w5"], "cannot be loaded"),
        (shutil.rmtree, ["w5"], "There is no folder"),
        (transformers.GPT2Config().save_pretrained, ["w5"], "this is gpt2"),
        (transformers.Qwen2Config(quantization_config={"quant_method": "gptq"}).save_pretrained, ["w5"], "--int4"),
        (lambda folder: os.truncate(folder / "model.safetensors", 99), ["w5"], "cannot be loaded"),
        (lambda folder: list(map(os.unlink, [*folder.glob("token*"), *folder.glob("*.jinja")])), ["w5"], "tokenizer"),
        (str, [os.fsdecode(b"caf\xe9")], "not UTF-8"),
        (str, ["w5", "--top-k", "5"], "--temperature"),
    ],
)
def test_the_command_names_what_it_cannot_use(tmp_path, spoil, arguments, message):
    folder = saved_model(tmp_path, random_model("qwen2"))
    spoil(tmp_path)
    error = CliRunner().invoke(app, ["generate", folder, *arguments, "--simulate", "sm_80"]).exception
    assert isinstance(error, tw.Error)
    assert message in str(error)
