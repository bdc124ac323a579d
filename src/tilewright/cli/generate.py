"""`tilewright generate`."""

import importlib
import importlib.util
import time
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from tilewright.errors import FileError, MissingPackageError
from tilewright.harness.gpu import native_target, torch_with_gpu
from tilewright.runtime.places import simulate as simulated
from tilewright.targets import Feature, as_target

_ANY_SIZE = 2**62


class _Timed:
    """A streamer that notes when each token comes. It is given the prompt first."""

    def __init__(self, printer: Any) -> None:
        self._printer, self.times = printer, list[float]()
        self.end = printer.end

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        self._printer.put(tokens)


def _loaded(kind: Any, name: str, **how: Any) -> Any:
    try:
        return kind.from_pretrained(name, **how)
    except (OSError, ValueError) as error:
        raise FileError(f"{name} cannot be loaded. {error}") from None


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
    from tilewright.models.decoder import decoder, requests, support

    torch = importlib.import_module("torch") if simulate else torch_with_gpu()
    target, transformers = (
        as_target(simulate) if simulate else native_target(torch),
        importlib.import_module("transformers"),
    )
    support.check_family(config := _loaded(transformers.AutoConfig, model))  # before its weights are downloaded
    tokenizer = _loaded(transformers.AutoTokenizer, model)
    is_bfloat16 = config.dtype != torch.float16 and target.has(Feature.BF16)
    loaded = _loaded(transformers.AutoModelForCausalLM, model, dtype=torch.bfloat16 if is_bfloat16 else torch.float16)
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    lacking = requests.lacking_settings(loaded.generation_config)
    for name, value in lacking.items():
        typer.echo(f"Going without the model's {name}={value}, which Decoder lacks.", err=True)
    streamer = _Timed(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    settings |= dict.fromkeys(lacking) | {"attention_mask": inputs.get("attention_mask"), "streamer": streamer}
    with simulated(target, check=False, schedules=1, size_limit=_ANY_SIZE) if simulate else nullcontext():
        ready = decoder.Decoder(loaded, weights="int4" if int4 else None, device="cpu" if simulate else "cuda")
        ready.generate(inputs["input_ids"].long(), max_new_tokens=max_new_tokens, **settings)
    first, *later = streamer.times[1:]
    speed = f", and then {len(later) / (later[-1] - first):,.1f} a second" if later else ""
    typer.echo(f"{1 + len(later):,} tokens: the first after {first - streamer.times[0]:.2f} s{speed}.", err=True)
