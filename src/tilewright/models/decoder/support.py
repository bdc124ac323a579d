"""Which models the decoding kernel computes. Any other is refused by name, and never guessed at."""

from typing import Any

import torch

from tilewright.errors import InvalidTypeError, UnsupportedError
from tilewright.kernels.decoder.arguments import ModelShape
from tilewright.kernels.decoder.configs import LARGEST_GROUP, LARGEST_HEAD, ROWS
from tilewright.models.decoder.requests import check_count

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
NO_WINDOW = 2**30
_LONGEST = 2**24  # float32 tells these positions apart

_FIXED_ROTARY = "default", "linear", "llama3", "yarn"
# These change their frequencies once a sequence passes a length, after which the cached keys are out of date.
_ROTARY_UP_TO = {"dynamic": "max_position_embeddings", "longrope": "original_max_position_embeddings"}
_ROUNDED_TO_16_BITS: dict[str, Any] = {"rtol": 2**-7, "atol": 2**-24}
_PARTS = "ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding"
_OWN_HOOKS = "transformers.utils.output_capturing"  # they only record
_PLAIN_MODULES = torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.SiLU


def _origin(kind: type) -> tuple[str, str]:
    """`accelerate` keeps both, and computes the same."""
    return kind.__module__, kind.__name__


def check_family(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"Decoder takes the model types {', '.join(FAMILIES)}, and this is {config.model_type}.")


def _check_modules(model: Any) -> None:
    if not hasattr(getattr(model, "config", None), "model_type"):
        raise InvalidTypeError(f"Decoder takes a model of transformers, not {type(model).__name__}.")
    check_family(model.config)
    kind = model.config.model_type
    known = {(f"transformers.models.{kind}.modeling_{kind}", FAMILIES[kind] + part) for part in _PARTS}
    known |= {("transformers.activations", "SiLUActivation"), *map(_origin, _PLAIN_MODULES)}
    if type(model).__name__ != (wanted := f"{FAMILIES[kind]}ForCausalLM"):
        hint = "Merge a PEFT adapter first, with merge_and_unload()." if hasattr(model, "peft_config") else ""
        raise UnsupportedError(f"Decoder takes a {wanted}, and this is a {type(model).__name__}.", hint)
    if model.config.hidden_act not in ("silu", "swish"):
        raise UnsupportedError(
            f"Decoder's MLP has hidden_act='silu', and this model's has {model.config.hidden_act!r}."
        )
    for name, module in model.named_modules():
        if _origin(type(module)) not in known:
            raise UnsupportedError(f"Decoder does not know `{name}`, which is a {type(module).__name__}.")
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if "forward" in vars(module) or any(getattr(hook, "__module__", "") != _OWN_HOOKS for hook in hooks):
            raise UnsupportedError(f"`{name or 'model'}` has a hook or a forward of its own, which Decoder would skip.")
    if missing := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise UnsupportedError(f"`{missing[0]}` has no values: it is on the meta device.")


def _check_types(model: Any) -> None:
    for name, weight in model.named_parameters():
        if weight.dtype not in (torch.float16, torch.bfloat16) or weight.dtype != model.dtype:
            raise UnsupportedError(
                f"Decoder takes weights that are all float16 or all bfloat16, and `{name}` is {weight.dtype}.",
                "Load the model with dtype=torch.bfloat16.",
            )


def _check_agrees(model: Any, shape: ModelShape) -> None:
    """The kernel is built from the config, which a pruned or edited model may no longer follow."""
    heads = {"q_proj": shape.heads, "k_proj": shape.key_heads, "v_proj": shape.key_heads}
    matrices = {"o_proj": "out", "gate_proj": "up", "up_proj": "up", "down_proj": "down"}
    sizes = {name: (count * shape.head_size, shape.hidden) for name, count in heads.items()}
    sizes |= {name: shape.matrices[matrix] for name, matrix in matrices.items()}
    numbers = {"variance_epsilon": shape.eps, "scaling": shape.head_size**-0.5, "max_norm": None}

    def check(what: str, found: Any, wanted: Any) -> None:
        if found != wanted:
            raise UnsupportedError(f"The model's {what} is {found}, and Decoder takes its config's {wanted}.")

    layers = len(model.model.layers)
    check("number of layers", layers, min(layers, model.config.num_hidden_layers))  # transformers runs no more
    for name, module in model.named_modules():
        if wanted := sizes.get(name.rpartition(".")[2]):
            check(f"`{name}.weight.shape`", tuple(module.weight.shape), wanted)
        for attribute, number in numbers.items():
            check(f"`{name}.{attribute}`", getattr(module, attribute, number), number)


def shape_of(model: Any) -> ModelShape:
    """Checks the model."""
    _check_modules(model)
    _check_types(model)
    config, first = model.config, model.model.layers[0]
    heads, key_heads, size = config.num_attention_heads, config.num_key_value_heads, first.self_attn.head_dim
    limits = {
        f"head_dim is a multiple of {ROWS} up to {LARGEST_HEAD}": (size, size % ROWS == 0 and size <= LARGEST_HEAD),
        f"at most {LARGEST_GROUP} heads share a key head": (heads // key_heads, heads <= LARGEST_GROUP * key_heads),
        "hidden_size is a multiple of 8": (config.hidden_size, config.hidden_size % 8 == 0),
        "intermediate_size is a multiple of 8": (config.intermediate_size, config.intermediate_size % 8 == 0),
        "attention is causal": ("is_causal=False", getattr(config, "is_causal", True)),
        "rotary turns all of a head": (turned := 2 * len(model.model.rotary_emb.inv_freq), turned == size),
    }
    for rule, (value, holds) in limits.items():
        if not holds:
            raise UnsupportedError(f"In Decoder, {rule}; this model has {value}.")
    vocabulary = model.lm_head.weight.shape[0]
    if vocabulary > model.model.embed_tokens.weight.shape[0]:
        raise UnsupportedError("This model's lm_head has tokens that its embedding lacks.")
    shape = ModelShape(
        config.hidden_size, config.intermediate_size, heads, key_heads, size, vocabulary, config.rms_norm_eps
    )
    _check_agrees(model, shape)
    return shape


def windows_of(model: Any) -> list[int]:
    """For each layer, how many keys a query sees, with its own."""
    config = model.config
    usual = config.sliding_window if config.model_type == "mistral" else None
    return [
        min(getattr(layer.self_attn, "sliding_window", usual) or NO_WINDOW, NO_WINDOW) for layer in model.model.layers
    ]


def rotary_of(model: Any) -> tuple[Any, float]:
    """The frequencies, and what the sines and cosines are multiplied by.

    They are worked out afresh: a cast of the model rounds its own, and a long sequence may have rescaled them.
    """
    own = model.model.rotary_emb
    with torch.device("cpu"):
        rotary = type(own)(model.config)
    frequencies = (own.inv_freq if own.rope_type in _FIXED_ROTARY else own.original_inv_freq).float().cpu()
    is_rounded = torch.allclose(frequencies, rotary.inv_freq, **_ROUNDED_TO_16_BITS)
    if not is_rounded or own.attention_scaling != rotary.attention_scaling:
        raise UnsupportedError(
            "The model's `rotary_emb` does not follow its config's rope_parameters.", "Pass them to from_pretrained."
        )
    return rotary.inv_freq, float(rotary.attention_scaling)


def checked_length(model: Any, wanted: int | None) -> int:
    config, kind = model.config, model.model.rotary_emb.rope_type
    if kind not in (*_FIXED_ROTARY, *_ROTARY_UP_TO):
        raise UnsupportedError(f"Decoder does not know rope_type={kind!r}.")
    most = (config.to_dict() | config.rope_parameters)[_ROTARY_UP_TO[kind]] if kind in _ROTARY_UP_TO else _LONGEST
    cause = f"rope_type={kind!r}"
    if config.model_type == "llama" and (window := getattr(config, "sliding_window", None)) and window < most:
        most, cause = window, "a sliding_window in a Llama's config"  # its cache has it, and its layers do not
    if wanted is not None and check_count("max_length", wanted) > most:
        raise UnsupportedError(f"With {cause}, max_length is at most {most:,}, and not {wanted:,}.")
    return int(wanted or min(config.max_position_embeddings, most))
