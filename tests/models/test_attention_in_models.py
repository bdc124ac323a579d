"""attention in Hugging Face's models, with random weights, and the examples."""

import copy
import importlib.util
import runpy
import sys

import pytest
import torch
from attentions import QUIET, integers, moved, operands, running_on, surroundings as surroundings
from machines import has_gpu, sampled
from places import ROOT

import tilewright as tw
from tilewright import ops
from tilewright.models.attention_backend import transformers_attention

pytestmark = QUIET
needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
on_gpu_or_exhaustive = pytest.mark.gpu if has_gpu() else pytest.mark.exhaustive
SMALL = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "initializer_range": 0.2}
GROUPED = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def pair(machine, kind, maker="AutoModelForCausalLM", **settings):
    """A float16 model with our attention, and the same in float32 with the eager one, on the CPU."""
    import transformers

    ops.register_with_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    ours, stock = (
        getattr(transformers, maker).from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("tilewright", "eager")
    )
    stock.load_state_dict(ours.half().state_dict())
    return ours.to("cuda" if machine.is_gpu else "cpu"), stock


def assert_near(logits, exact):
    assert (logits.float().cpu() - exact).norm() < 0.01 * exact.norm()


def check_generation(machine, ours, stock, padding, **options):
    """Each step's logits, against the stock model on the whole text at once."""
    prompt = torch.randint(3, 50, (len(padding), 7))
    mask = (torch.arange(7) >= torch.tensor(padding)[:, None]).long()
    options |= {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    with running_on(machine):
        tokens, shown = moved(machine, (prompt, mask))
        made = ours.generate(tokens, attention_mask=shown, output_logits=True, return_dict_in_generate=True, **options)
    for row, start in enumerate(padding):
        exact = stock(made.sequences[row, None, start:-1].cpu()).logits[0, -3:]
        assert_near(torch.stack(made.logits, 1)[row], exact)


@needs_transformers
@sampled("sm_90", quick=["sm_90"])
@pytest.mark.exhaustive
def test_generation_with_padding_and_grouped_heads(machine):
    check_generation(machine, *pair(machine, "llama", **GROUPED), [0, 3])


@needs_transformers
@sampled(only_simulated=["sm_90"])
@pytest.mark.parametrize("padding", [[0], [0, 3]])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.5, "num_hidden_layers": 2}),
    ],
)
def test_caches_windows_and_soft_capping(machine, kind, settings, cache, padding):
    check_generation(machine, *pair(machine, kind, **GROUPED | settings), padding, cache_implementation=cache)


@needs_transformers
@sampled(only_simulated=["sm_90"])
def test_a_prompt_in_two_parts(machine):
    (ours, stock), tokens = pair(machine, "llama", **GROUPED), torch.randint(50, (1, 9))
    with running_on(machine), torch.no_grad():
        logits = ours(tokens[:, 5:], past_key_values=ours(tokens[:, :5]).past_key_values).logits
    assert_near(logits, stock(tokens).logits[:, 5:])


@needs_transformers
@sampled(only_simulated=["sm_90"])
@pytest.mark.parametrize("use_cache", [False, True])  # with one, the model makes no mask of the sequences
def test_packed_sequences(machine, use_cache):
    (ours, stock), tokens, offsets = pair(machine, "llama", **GROUPED), torch.randint(50, (1, 9)), integers(0, 4, 9)
    packing = {
        "position_ids": torch.tensor([[*range(4), *range(5)]]),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
    }
    with running_on(machine):
        logits = ours(tokens, use_cache=use_cache, **packing).logits
    assert_near(logits, torch.cat([stock(part).logits for part in tokens.split([4, 5], 1)], 1))


@needs_transformers
@sampled(only_simulated=["sm_90"])
def test_an_encoder_and_decoder_with_position_biases(machine):
    sizes = {"vocab_size": 50, "d_model": 64, "d_ff": 64, "num_heads": 2, "num_layers": 1}
    ours, stock = pair(machine, "t5", "AutoModelForSeq2SeqLM", **sizes)
    inputs = {"input_ids": torch.randint(50, (2, 8)), "decoder_input_ids": torch.randint(50, (2, 5))}
    inputs["attention_mask"] = (torch.arange(8) < torch.tensor([[8], [5]])).long()
    with running_on(machine) as run:
        assert_near(ours(**inputs).logits, stock(**inputs).logits)
    assert run.instructions


@needs_transformers
@sampled(only_simulated=["sm_90"])
def test_a_compiled_model(machine):
    (ours, stock), tokens = pair(machine, "llama", **GROUPED), torch.randint(50, (1, 9))
    with running_on(machine):
        logits = torch.compile(ours, fullgraph=True, backend="aot_eager")(tokens, use_cache=False).logits
    assert_near(logits, stock(tokens).logits)


@needs_transformers
@sampled(only_simulated=["sm_90"])
@pytest.mark.parametrize("kind", ["llama", "doge"])  # one hands its mask on, and one changes it
def test_layers_compiled_one_by_one(machine, kind):
    (ours, stock), tokens = pair(machine, kind, **GROUPED), torch.randint(50, (1, 9))
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    with running_on(machine):
        for length in (9, 7, 5):
            assert_near(ours(tokens[:, :length], use_cache=False).logits, stock(tokens[:, :length]).logits)


@needs_transformers
@sampled(only_simulated=["sm_90"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradients_of_sinks_with_checkpointing(machine, use_reentrant):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 2, "sliding_window": 4}
    (ours, stock), tokens = pair(machine, "gpt_oss", **GROUPED | experts), torch.randint(50, (1, 9))
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with running_on(machine):
        for model in (ours, stock):
            model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    for name, weight in ours.named_parameters():
        if name.endswith(("sinks", "q_proj.weight")):
            exact = stock.get_parameter(name).grad
            assert (weight.grad - exact).norm() < 0.03 * exact.norm()


@needs_transformers
@sampled(only_simulated=["sm_90"], quick=["sm_90"])
def test_an_unpadded_causal_model_builds_no_mask(machine):
    (ours, stock), tokens, masks = pair(machine, "llama", **GROUPED), torch.randint(50, (1, 9)), []
    layer = ours.model.layers[0].self_attn
    layer.register_forward_pre_hook(lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True)
    with running_on(machine), torch.no_grad():
        assert_near(ours(tokens, attention_mask=torch.ones_like(tokens)).logits, stock(tokens).logits)
    (mask,) = masks
    assert mask.to("cpu").detach().built is None and mask.shape == (1, 1, 9, 9) and mask.built is None
    assert torch.equal(mask[0, 0], torch.ones(9, 9, dtype=torch.bool).tril())


@needs_transformers
@sampled("sm_90", quick=["sm_90"])
@pytest.mark.parametrize("batch", ["padded", "packed"])
@pytest.mark.exhaustive
def test_padding_windows_and_packing_build_no_mask(machine, batch):
    settings = GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "num_hidden_layers": 2}
    (ours, stock), tokens, masks = pair(machine, "gemma2", **settings), torch.randint(50, (2, 12)), []
    is_token = torch.stack([torch.arange(12) >= 3, torch.arange(12) < 8]) | (batch == "packed")
    positions = torch.tensor([[*range(4), *range(8)], [*range(11), 0]])
    inputs = {"attention_mask": is_token.long()} if batch == "padded" else {"position_ids": positions}
    for layer in ours.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
        )
    with running_on(machine):
        found = ours(
            moved(machine, tokens), use_cache=False, **{n: moved(machine, x) for n, x in inputs.items()}
        ).logits
    exact = stock(tokens, use_cache=False, **inputs).logits
    assert_near(found[is_token], exact[is_token])
    for logits in (found, exact):
        logits[is_token].float().square().mean().backward()
    name = "model.layers.0.self_attn.k_proj.weight"
    assert_near(ours.get_parameter(name).grad, stock.get_parameter(name).grad)
    assert [mask.built for mask in masks] == [None, None]


@needs_transformers
@pytest.mark.parametrize(("queries", "offset"), [(9, 0), (4, 5), (4, 0)])
def test_a_pattern_is_built_as_transformers_builds_it(queries, offset):
    from transformers import masking_utils as theirs

    from tilewright.models.masks import transformers_mask

    documents = torch.tensor([[0] * 2 + [1] * 7, [0] * 9])
    for function in (
        theirs.causal_mask_function,
        theirs.sliding_window_causal_mask_function(3),
        theirs.sliding_window_bidirectional_mask_function(2),
        theirs.and_masks(theirs.causal_mask_function, theirs.packed_sequence_mask_function(documents)),
    ):
        given = {"q_offset": offset, "mask_function": function, "allow_is_causal_skip": False}
        given["attention_mask"] = torch.arange(9) >= torch.tensor([[0], [3]])
        ours = transformers_mask(2, queries, 9, dtype=torch.bool, **given)
        assert torch.equal(ours, theirs.sdpa_mask(2, queries, 9, **given))


@needs_transformers
def test_a_mask_that_a_model_changes_in_place_is_honoured():
    from tilewright.models.masks import transformers_mask

    mask, (q, k, v) = transformers_mask(1, 4, 4, dtype=torch.float16), operands(4, 4)
    mask[..., 1:] = -torch.inf
    with tw.simulate("sm_90"):
        out, _ = transformers_attention(None, q, k, v, mask)
    assert torch.equal(out, v[:, :, :1].expand(1, 4, 1, 64))


def test_dropout_does_nothing_in_evaluation():
    q, k, v = operands(1, 1)
    with tw.simulate("sm_90"):
        assert torch.equal(transformers_attention(torch.nn.Module().eval(), q, k, v, None, dropout=0.9)[0], v)


@needs_transformers
def test_a_refused_switch_changes_nothing():
    import transformers

    ops.register_with_transformers()
    vision = {"model_type": "clip_vision_model", "num_attention_heads": 1, "num_hidden_layers": 1} | SMALL
    config = transformers.LlavaConfig(text_config=GROUPED | {"head_dim": 640}, vision_config=vision)
    model, parts = transformers.LlavaModel(config), (config, config.text_config, config.vision_config)
    with pytest.raises(tw.UnsupportedError, match="LlamaAttention has heads of size 640"):
        model.set_attn_implementation("tilewright")
    assert [part._attn_implementation for part in parts] == ["sdpa"] * 3
    model.set_attn_implementation({"text_config": "eager", "vision_config": "tilewright"})
    assert [part._attn_implementation for part in parts] == ["sdpa", "eager", "tilewright"]


@needs_transformers
def test_a_model_that_will_never_call_it_says_so():
    import transformers

    ops.register_with_transformers()
    with pytest.warns(UserWarning, match="bloom has attention code of its own"):
        transformers.BloomModel(transformers.BloomConfig(vocab_size=50, attn_implementation="tilewright"))


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "indices", "cache", "cu_seq_lens_q"])
def test_what_cannot_be_honoured_is_refused(name):
    with pytest.raises(tw.Error, match=f"`{name}`"):
        transformers_attention(None, *operands(4, 4), None, **{name: torch.ones(1)})


def test_registering_needs_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(tw.Error, match="pip install"):
        ops.register_with_transformers()


@needs_transformers
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpt2_example_on_random_weights(device):
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=128, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval().to(device)
    example("gpt2")["compare"](model, torch.randint(1, 50, (1, 6)).to(device), 2)


@needs_transformers
@pytest.mark.exhaustive
def test_the_gpt2_example_on_distilgpt2(capsys):
    example("gpt2")["main"](["--model", "distilbert/distilgpt2", "--tokens", "3"])
    assert "The texts are the same" in capsys.readouterr().out


@on_gpu_or_exhaustive
@pytest.mark.parametrize("name", ["score_functions", pytest.param("llama_training", marks=needs_transformers)])
def test_example_runs_and_checks_itself(name):
    example(name)["main"]()
