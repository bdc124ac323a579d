"""`tilewright generate`."""

import importlib
import importlib.util
import time
import unicodedata
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.errors import FileError, InvalidValueError, MissingPackageError, UnsupportedError
from tilewright.harness.gpu import first_gpu, native_target, torch_with_gpu
from tilewright.runtime.places import simulate as simulated
from tilewright.targets import Feature, as_target

_ANY_SIZE = 2**62


class _Timed:
    """A streamer that notes when each new token comes."""

    def __init__(self, printer: Any) -> None:
        self._printer, self.times = printer, list[float]()
        self.end = printer.end

    def put(self, tokens: Any) -> None:
        if tokens.ndim == 1:  # the prompts have two axes
            self.times.append(time.perf_counter())
        self._printer.put(tokens)


def _loaded(kind: Any, name: str, **how: Any) -> Any:
    try:
        return kind.from_pretrained(name, **how)
    except (OSError, ValueError, importlib.import_module("safetensors").SafetensorError) as error:
        raise FileError(f"{name} cannot be loaded. {error}") from None


def _config_of(name: str) -> Any:
    """Refuses what it can before the weights are downloaded."""
    from tilewright.models.decoder.support import check_family

    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise FileError(f"There is no folder {name}.")
    check_family(config := _loaded(importlib.import_module("transformers").AutoConfig, name))
    if getattr(config, "quantization_config", None):
        raise UnsupportedError(f"{name} is quantised.", "Name the 16-bit model, and pass --int4 for four bits.")
    return config


def _tokenized(tokenizer: Any, prompt: str, chat: bool) -> Any:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one
        raise FileError(f"{tokenizer.name_or_path} lacks its tokenizer's files.")
    return tokenizer(prompt, return_tensors="pt")


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=0, help="Draw among so many of the likeliest.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Draw among that much of the probability.")] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    int4: Annotated[bool, typer.Option("--int4", help="Round the layers' weights to four bits.")] = False,
    chat: Annotated[bool, typer.Option(help="Put the prompt in the model's chat template, if it has one.")] = True,
    simulate: Annotated[
        str | None, typer.Option(metavar="TARGET", help="Run in the simulator, which suits only a tiny model.")
    ] = None,
) -> None:
    """Stream a Llama, Mistral or Qwen model's answer, with one kernel for each token, and show its speed."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise MissingPackageError(
            "generate needs torch and transformers.", "Run: pip install 'tilewright[transformers]'"
        )
    from tilewright.models.decoder import decoder, requests

    if any(unicodedata.category(character) == "Cs" for character in prompt):  # as Python passes undecodable bytes
        raise InvalidValueError("The prompt is not UTF-8.")
    if not temperature and (top_k, top_p, seed) != (None, None, None):
        raise InvalidValueError("--top-k, --top-p and --seed are for sampling.", "Pass --temperature too, such as 0.7.")
    if not simulate:
        first_gpu("Without a GPU, pass --simulate sm_90.")
    torch = importlib.import_module("torch") if simulate else torch_with_gpu()
    target, config = as_target(simulate) if simulate else native_target(torch), _config_of(model)
    transformers = importlib.import_module("transformers")
    tokenizer = _loaded(transformers.AutoTokenizer, model)
    inputs = _tokenized(tokenizer, prompt, chat)
    dtype = torch.bfloat16 if config.dtype != torch.float16 and target.has(Feature.BF16) else torch.float16
    if config.dtype not in (None, dtype):
        typer.echo(f"Casting the model from {config.dtype} to {dtype}.", err=True)
    loaded = _loaded(transformers.AutoModelForCausalLM, model, dtype=dtype)
    lacking = requests.lacking_settings(loaded.generation_config)
    for name, value in lacking.items():
        typer.echo(f"Going without the model's {name}={value}, which Decoder lacks.", err=True)
    streamer = _Timed(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    settings |= dict.fromkeys(lacking) | {"attention_mask": inputs.get("attention_mask"), "streamer": streamer}
    with simulated(target, check=False, schedules=1, size_limit=_ANY_SIZE) if simulate else nullcontext():
        ready = decoder.Decoder(loaded, weights="int4" if int4 else None, device="cpu" if simulate else "cuda")
        start = time.perf_counter()
        ready.generate(inputs["input_ids"].long(), max_new_tokens=max_new_tokens, **settings)
    first, *later = streamer.times
    speed = f", and then {len(later) / (later[-1] - first):,.1f} a second" if later else ""
    typer.echo(f"{1 + len(later):,} tokens: the first after {first - start:.2f} s{speed}.", err=True)
