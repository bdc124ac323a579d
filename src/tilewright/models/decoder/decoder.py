"""`Decoder`."""

from contextlib import nullcontext
from typing import Any, Literal

import torch

from tilewright.cuda.driver import Device
from tilewright.errors import InvalidValueError, UnsupportedError
from tilewright.kernels.decoder.configs import MOST_SEQUENCES, ROWS, config_for
from tilewright.kernels.sampling.settings import Settings
from tilewright.models.decoder import requests, support
from tilewright.models.decoder.generation import Generation, new_request
from tilewright.models.decoder.prompts import fill_cache
from tilewright.models.decoder.streaming import until_stopped
from tilewright.models.decoder.weights import weights_of
from tilewright.runtime.places import Place, place_for
from tilewright.targets import Feature


class Decoder:
    """Generates with a Llama, Mistral, Qwen2 or Qwen3 of transformers, in one launch for each token.

    `weights="int4"` rounds the layers' matrices to four bits. `device` is by default the model's.
    `max_length` is the most tokens that a sequence may have, with its prompt: by default, the model's own limit.
    With `fused=False` each stage is a launch of its own, as it is where the GPU cannot hold all the `blocks` at once.
    """

    def __init__(
        self,
        model: Any,
        *,
        weights: Literal["int4"] | None = None,
        device: Any = None,
        max_length: int | None = None,
        fused: bool = True,
        blocks: int | None = None,
    ) -> None:
        if weights not in (None, "int4"):
            raise UnsupportedError(f'weights is "int4", or None for the model\'s own 16 bits; not {weights!r}.')
        self._shape, self._windows = support.shape_of(model), support.windows_of(model)
        if weights and self._shape.inner % ROWS:  # a tile of the up matrix must not cross a panel of packed rows
            raise UnsupportedError(
                f"With four bits, intermediate_size is a multiple of {ROWS}; this model has {self._shape.inner}."
            )
        self._device = torch.empty(0, device=model.device if device is None else device).device
        self._max_length, self._is_int4 = support.checked_length(model, max_length), weights == "int4"
        self._fused, self._blocks = fused, None if blocks is None else requests.check_count("blocks", blocks)
        self._generation_config, self._dtype = model.generation_config, model.dtype
        self._frequencies, self._rotary_gain = support.rotary_of(model)
        self._embedded = len(model.model.embed_tokens.weight)
        self._place()
        self._model = weights_of(model, self._device, is_int4=self._is_int4)

    def generate(
        self,
        input_ids: Any,
        *,
        max_new_tokens: int,
        attention_mask: Any = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        eos_token_id: Any = ...,
        pad_token_id: int | None = None,
        streamer: Any = None,
        return_logits: bool = False,
        **others: Any,
    ) -> Any:
        """The prompts followed by the new tokens, as `model.generate` gives them. Temperature 0 takes the likeliest.

        It ends when every sequence has drawn a token of `eos_token_id`, which is by default the model's.
        With `return_logits` it also gives the new tokens' logits, as float32 `[batch, new tokens, vocabulary]`.
        """
        defaults, steps = self._generation_config, requests.check_count("max_new_tokens", max_new_tokens)
        settings = requests.sampling_settings(temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        requests.check_other_settings(defaults, others, temperature)
        requests.check_streamer(streamer)
        stops = requests.stop_tokens(defaults.eos_token_id if eos_token_id is ... else eos_token_id)
        pad = defaults.pad_token_id if pad_token_id is None else requests.check_count("pad_token_id", pad_token_id, 0)
        hidden = None if pad in (*stops, *requests.stop_tokens(defaults.eos_token_id)) else pad
        prompts = requests.prompts_in(input_ids, attention_mask, hidden, self._embedded)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), self._on_device():
            generation = self._start(prompts, steps, settings, requests.first_seed(seed, settings))
            request, logits = generation.request, list[Any]()

            def run(number: int) -> None:
                generation.run(number)
                logits.extend([request.logits.clone()] if return_logits else [])

            if streamer is not None:
                streamer.put(input_ids.cpu())
            rows = request.tokens[:, : len(prompts)]
            new = until_stopped(run, rows, stops, stops[0] if stops and pad is None else pad, streamer)
        tokens = torch.cat([input_ids, new.T.to(input_ids)], 1)
        return (tokens, torch.stack(logits[: len(new)], 1)) if return_logits else tokens

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _place(self) -> Place:
        place = place_for({"model": self._device.index if self._device.type == "cuda" else None})
        place.target.require(Feature.MMA_TURING, "the tensor cores that Decoder needs")
        if self._dtype == torch.bfloat16 and not place.target.has(Feature.BF16):
            raise UnsupportedError(f"{place.target} has no bfloat16.", "Load the model with dtype=torch.float16.")
        return place

    def _start(self, prompts: list[Any], steps: int, settings: Settings, seed: int) -> Generation:
        """Takes in all of each prompt but its last token, which the first step is given."""
        longest, place, device = max(map(len, prompts)), self._place(), self._device
        if longest + steps > self._max_length:
            raise InvalidValueError(
                f"A prompt of {longest:,} tokens and max_new_tokens={steps:,} are past this Decoder's max_length, "
                f"which is {self._max_length:,}."
            )
        blocks, unused = self._blocks or place.sms, [0] * (MOST_SEQUENCES - len(prompts))
        memory_rate = place.machine.memory_rate if isinstance(place.machine, Device) else None
        config = config_for(place.target, blocks, self._shape, is_int4=self._is_int4, memory_rate=memory_rate)
        angles = torch.arange(longest + steps, device=device)[:, None] * self._frequencies.to(device)
        tokens = torch.zeros((steps + 1, MOST_SEQUENCES), dtype=torch.int64, device=device)
        tokens[0] = torch.tensor([int(prompt[-1]) for prompt in prompts] + unused)
        given = {
            "tokens": tokens,
            "starts": torch.tensor([len(prompt) - 1 for prompt in prompts] + unused, dtype=torch.int32, device=device),
            "seeds": torch.arange(MOST_SEQUENCES, device=device) + seed,
            "settings": settings,
            "cos": angles.cos() * self._rotary_gain,
            "sin": angles.sin() * self._rotary_gain,
        }
        request = new_request(self._model, self._shape, config, len(prompts), given)
        fill_cache(self._model, self._shape, self._windows, request, [prompt[:-1] for prompt in prompts])
        return Generation(self._model, request, self._shape, config, blocks, fused=self._fused)
