"""Checks the arguments of `Decoder.generate`, all before any work."""

from numbers import Integral
from typing import Any

import torch

from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.decoder.configs import MOST_SEQUENCES
from tilewright.kernels.sampling.plans import checked_number
from tilewright.kernels.sampling.settings import Settings

_SEEDS = 2**62
# The settings of transformers that change which tokens come, and that the kernel lacks; each at the value that is off.
NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "guidance_scale": 1.0,
    "penalty_alpha": 0.0,
    "num_beam_groups": 1,
    "token_healing": False,
    "remove_invalid_values": False,
} | dict.fromkeys(
    (
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "sequence_bias",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "top_h",
        "exponential_decay_length_penalty",
        "stop_strings",
        "watermarking_config",
        "max_time",
        "dola_layers",
        "force_words_ids",
        "constraints",
    )
)


def _is_on(name: str, value: Any) -> bool:
    return value not in (None, [], NEUTRAL[name])


def lacking_settings(generation_config: Any) -> dict[str, Any]:
    """Those that the model's own defaults switch on."""
    values = {name: getattr(generation_config, name, None) for name in NEUTRAL}
    return {name: value for name, value in values.items() if _is_on(name, value)}


def check_other_settings(generation_config: Any, given: dict[str, Any], temperature: float) -> None:
    in_force = ("do_sample", temperature > 0), ("use_cache", True)
    for name, value in (lacking_settings(generation_config) | given).items():
        if (name, value) in in_force:
            continue
        if name not in NEUTRAL:
            hint = "It samples just if temperature is above 0." if name == "do_sample" else ""
            raise UnsupportedError(f"Decoder.generate has no setting {name}={value!r}.", hint)
        if _is_on(name, value):
            whose = "" if name in given else ", which the model's generation_config asks for"
            raise UnsupportedError(
                f"Decoder does not support {name}={value!r}{whose}.", f"Pass {name}={NEUTRAL[name]} to go without."
            )


def check_streamer(streamer: Any) -> None:
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise InvalidTypeError(f"streamer needs the methods put and end, which {type(streamer).__name__} lacks.")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} must be an int, not {value!r}.")
    if int(value) < least:
        raise InvalidValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def sampling_settings(temperature: Any, **filters: Any) -> Settings:
    """A filter that is not given costs no code in the kernel."""
    if tensors := [name for name, value in (filters | {"temperature": temperature}).items() if torch.is_tensor(value)]:
        raise InvalidTypeError(f"{tensors[0]} is one number for all the sequences, and not a tensor.")
    checked = {name: checked_number(name, value) for name, value in filters.items() if value is not None}
    temperature = checked_number("temperature", temperature)
    return Settings(temperature, **(checked if temperature else {}))


def first_seed(seed: Any, settings: Settings) -> int:
    """torch's generator is left alone unless the tokens depend on it."""
    if seed is None:
        return int(torch.randint(_SEEDS, ())) if settings.temperature else 0
    if check_count("seed", seed, 0) >= _SEEDS:
        raise InvalidValueError(f"seed must be under 2**62, and {seed} is not.")
    return int(seed)


def stop_tokens(eos_token_id: Any) -> list[int]:
    given = eos_token_id.tolist() if torch.is_tensor(eos_token_id) else eos_token_id
    tokens = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [check_count("eos_token_id", token, 0) for token in tokens]


def prompts_in(input_ids: Any, attention_mask: Any, padding: int | None, vocabulary: int) -> list[Any]:
    """On the CPU, without their padding. With no mask, that is each `padding` token, as in transformers."""
    if not torch.is_tensor(input_ids) or input_ids.dtype not in (torch.int32, torch.int64):
        raise InvalidTypeError(f"input_ids is a tensor of int64, not {getattr(input_ids, 'dtype', type(input_ids))}.")
    if input_ids.ndim != 2 or not 1 <= len(input_ids) <= MOST_SEQUENCES:
        raise InvalidValueError(
            f"input_ids is [batch, length], with a batch of 1 to {MOST_SEQUENCES}; not {list(input_ids.shape)}."
        )
    tokens = input_ids.cpu().long()
    if attention_mask is None:
        attention_mask = torch.ones_like(tokens) if padding is None else tokens != padding
    mask = torch.as_tensor(attention_mask).cpu()
    if mask.shape != tokens.shape or ((mask != 0) & (mask != 1)).any():
        raise InvalidValueError(f"attention_mask has a 0 or 1 for each of input_ids, so shape {list(tokens.shape)}.")
    prompts = [row[shown.bool()] for row, shown in zip(tokens, mask, strict=True)]
    for number, prompt in enumerate(prompts):
        if not len(prompt):
            raise InvalidValueError(f"Prompt {number} has no tokens, or only padding.")
        if len(unknown := prompt[(prompt < 0) | (prompt >= vocabulary)]):
            raise InvalidValueError(f"Prompt {number} has token {unknown[0]}, and the model has 0 to {vocabulary - 1}.")
    return prompts
