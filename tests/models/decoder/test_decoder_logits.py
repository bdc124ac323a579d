"""The logits of `Decoder` against those of transformers in float32. In the simulator, the checker is on."""

import copy

import pytest
import torch
import transformers
from decoders import (
    check_logits,
    exact_logits,
    generated,
    left_padded,
    random_model,
    running_on,
    worst_error,
)
from machines import sampled

import tilewright as tw
from tilewright import models
from tilewright.models.decoder import decoder as decoder_module, prompts
from tilewright.models.decoder.benchmark import take_rounded_weights

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"original_max_position_embeddings": 8, "factor": 4.0, "rope_theta": 100.0}
# Each has a kernel of its own.
SHAPES = {
    "biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen2, a window in one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    ),
    "bfloat16, heads of 128": ("qwen3", {"dtype": torch.bfloat16, "head_dim": 128, "num_hidden_layers": 1}),
    "heads of 80, not grouped": ("qwen3", {"head_dim": 80, "num_key_value_heads": 4, "num_hidden_layers": 1}),
    "16 heads on one": ("llama", {"num_attention_heads": 16, "num_key_value_heads": 1}),
    "an odd vocabulary of two parts": ("llama", {"vocab_size": 4099, "num_hidden_layers": 1}),
}


@sampled("sm_75", "sm_80", "sm_90", quick=["sm_90"], only_simulated=["sm_100", "sm_120"])
def test_prompts_of_different_lengths(machine):
    check_logits(machine, random_model("qwen3"), (4, 1))


@sampled(only_simulated=["sm_75", "sm_80", "sm_90", "sm_100"])
def test_every_schedule_passes_the_checker_with_keys_split_among_blocks(machine):
    check_logits(machine, random_model(), (390,), 1, simulation={"schedules": 4})


@sampled(only_simulated=["sm_90"])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(machine, name):
    check_logits(machine, random_model(SHAPES[name][0], **SHAPES[name][1]), (5, 2))


@sampled(only_simulated=["sm_80"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0},
        {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
        {"rope_type": "yarn"} | SHORT,
        {"rope_type": "llama3", "low_freq_factor": 0.1, "high_freq_factor": 4.0} | SHORT,
        {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [9.0] * 8} | SHORT,
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_scaling(machine, rope):
    check_logits(machine, random_model(rope_parameters=rope, max_position_embeddings=32), (7,), 1)


@sampled("sm_90", only_simulated=["sm_80"])
def test_a_window_over_split_keys_and_a_prompt_in_chunks(machine, monkeypatch):
    monkeypatch.setattr(prompts, "CHUNK", 700)
    check_logits(machine, random_model("mistral", sliding_window=400), (639, 128), 3)


@sampled(only_simulated=["sm_90"])
def test_activations_that_are_held_a_panel_at_a_time(machine, monkeypatch):
    usual = decoder_module.config_for
    monkeypatch.setattr(decoder_module, "config_for", lambda *a, **k: usual(*a, **k)._replace(held_columns=128))
    check_logits(machine, random_model(hidden_size=1032, intermediate_size=16, num_hidden_layers=1), (1, 1), 1)


@sampled(only_simulated=["sm_80"])
def test_float16_holds_a_huge_activation_times_a_large_norm_weight(machine):
    model = random_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 3] = 20_000
        for layer in model.model.layers:
            layer.input_layernorm.weight[3] = 6
    check_logits(machine, model, (2,), 1)


@sampled("sm_90", only_simulated=["sm_80"])
def test_a_sequence_has_the_same_bits_in_any_batch_and_in_separate_launches(machine):
    model, (tokens, _) = random_model(num_hidden_layers=1), left_padded(*[1] * 8)
    with running_on(machine) as device:
        whole, apart = (models.Decoder(model.to(device), fused=fused) for fused in (True, False))
        runs = [
            decoder.generate(rows, max_new_tokens=3, return_logits=True)[1]
            for decoder, rows in ((whole, tokens), (apart, tokens), (whole, tokens[5:6]))
        ]
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0][5:6], runs[2])


@sampled("sm_75", "sm_90")
def test_a_grid_that_does_not_fit_runs_as_separate_launches(machine):
    check_logits(machine, random_model(), (3,), decoder={"blocks": 1000 if machine.is_gpu else 6})


@sampled("sm_75", "sm_80", "sm_90")
def test_four_bit_weights(machine):
    model, (tokens, mask) = random_model("qwen2", intermediate_size=272, hidden_size=136), left_padded(4, 2)
    before = copy.deepcopy(model.state_dict())
    with running_on(machine) as device:
        decoder = models.Decoder(model, weights="int4", device=device)
        out, logits = decoder.generate(tokens, attention_mask=mask, max_new_tokens=2, return_logits=True)
        assert all(torch.equal(before[name], weight) for name, weight in model.state_dict().items())
        take_rounded_weights(model, decoder)
    assert worst_error(logits, exact_logits(model, out, mask)) < 5e-3
    original, rounded = (each["model.layers.1.mlp.down_proj.weight"].float() for each in (before, model.state_dict()))
    for columns in (slice(128), slice(128, 256), slice(256, None)):
        step = (original[:, columns].amax(1).clamp(min=0) - original[:, columns].amin(1).clamp(max=0)) / 15
        assert ((rounded - original)[:, columns].abs().amax(1) <= 0.52 * step).all()


@sampled("sm_90", only_simulated=["sm_80"])
def test_sampling_follows_the_filters_and_the_seed(machine):
    model, how = random_model(num_hidden_layers=1), {"temperature": 2.0, "top_k": 5, "top_p": 0.9, "min_p": 0.01}
    (first, logits, _), again, other = (generated(machine, model, [1] * 8, seed=seed, **how) for seed in (1, 1, 20))
    assert torch.equal(first, again[0])
    assert not torch.equal(first, other[0])
    ranks = (logits.cpu() > logits.cpu().gather(-1, first[:, 1:, None])).sum(-1)
    assert 0 < ranks.max() < 5


@pytest.mark.exhaustive
def test_a_pretrained_model_in_the_simulator():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    given = tokenizer("Once", return_tensors="pt")
    with tw.simulate("sm_90", check=False, schedules=1, size_limit=2**30, sms=2):
        tokens, logits = models.Decoder(model).generate(**given, max_new_tokens=3, return_logits=True)
    with torch.no_grad():
        stock = model(tokens[:, :-1], logits_to_keep=3).logits.float()
    exact = exact_logits(model, tokens, given.attention_mask)
    assert torch.equal(tokens[:, 1:], logits.argmax(-1))
    assert worst_error(logits, exact) < 1.5 * worst_error(stock, exact)


@pytest.mark.gpu
def test_a_thousand_tokens_on_the_gpu():
    sizes = {"hidden_size": 1024, "intermediate_size": 4616, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = random_model(device="cuda", head_dim=64, num_hidden_layers=4, vocab_size=20_000, **sizes)
    tokens, mask = left_padded(700, 1, 90)
    how = {"attention_mask": mask, "temperature": 1.0, "seed": 0, "return_logits": True}
    out, logits = models.Decoder(model).generate(tokens, max_new_tokens=1000, **how)
    assert len(out[:, -1000:].unique()) > 1000
    assert worst_error(logits, exact_logits(model, out, mask)) < 1e-2


@pytest.mark.gpu
def test_a_hundred_thousand_tokens_give_the_same_bits_twice():
    """They are drawn at random, so a logit that differs anywhere soon changes a token, and then all the later ones."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 64}
    model = random_model("mistral", device="cuda", sliding_window=2048, max_position_embeddings=2**17, **sizes)
    decoder, prompt = models.Decoder(model), torch.tensor([[1]], device="cuda")
    how = {"max_new_tokens": 100_000, "temperature": 1.0, "seed": 0, "return_logits": True}
    (tokens, logits), again = (decoder.generate(prompt, **how) for _ in range(2))
    assert torch.equal(tokens, again[0])
    assert torch.equal(logits, again[1])
    assert logits.isfinite().all()
    assert len(tokens[0, -5000:].unique()) > 50
